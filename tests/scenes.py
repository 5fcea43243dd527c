"""Synthetic objects with many keypoints, and photos of them from different viewpoints."""

import numpy as np
from PIL import Image, ImageDraw

from tests.examples import encode_image

SCENE_SIZE = (256, 192)


def make_scene(seed, size=SCENE_SIZE):
    """Returns an image of random triangles."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", size, "gray")
    draw = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 100):
        corners = rng.uniform(0, size) + rng.normal(0, 7, (3, 2))
        draw.polygon(corners.ravel().tolist(), tuple(rng.integers(0, 256, 3).tolist()))
    return image


def photograph_scene(scene, seed):
    """Returns `scene` rotated, enlarged and tilted, with noise."""
    rng = np.random.default_rng(seed)
    tilt = [0.9, 0.05, 5, 0, 0.85, 10, *rng.uniform(-3e-4, 3e-4, 2)]
    tilted = scene.transform(scene.size, Image.PERSPECTIVE, tilt, Image.BICUBIC)
    pixels = np.asarray(tilted.rotate(rng.uniform(-25, 25), Image.BICUBIC))
    return Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8))


def encode_photo(scene_seed, photo_seed=0):
    return encode_image(photograph_scene(make_scene(scene_seed), [scene_seed, photo_seed]))


def write_photos(directory, scene_count, photo_seeds, labeled=True):
    """Writes SCENE/PHOTO.png or, without labels, SCENE-PHOTO.png."""
    for scene_seed in range(scene_count):
        for photo_seed in photo_seeds:
            path = directory / f"{scene_seed}{'/' if labeled else '-'}{photo_seed}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_photo(scene_seed, photo_seed))
    return directory
