import hashlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from retrieval_jax.verification.clusters import cluster_edges
from retrieval_jax.verification.descriptors import decode_descriptors, encode_descriptors
from retrieval_jax.verification.features import LocalFeatures, extract_features
from retrieval_jax.verification.geometry import align_features
from retrieval_jax.verification.graph import Edge
from retrieval_jax.verification.verifier import verify_pair
from tests.examples import encode_image
from tests.scenes import make_scene, photograph_scene

LARGE_SIZE = (512, 384)


def compute_features(image, **options):
    return LocalFeatures.from_blob(extract_features(encode_image(image, **options)))


def verify_images(query, item):
    return verify_pair(compute_features(query), compute_features(item))


@pytest.mark.parametrize("seed", range(3))
def test_a_photo_verifies_against_its_own_scene_only(seed):
    photo = photograph_scene(make_scene(seed), seed)
    assert verify_images(photo, make_scene(seed)).support > 15
    assert verify_images(photo, make_scene(seed + 10)) is None


def test_the_region_is_in_pixels_of_the_upright_full_size_image():
    scene = make_scene(0, LARGE_SIZE)
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = scene.resize((2048, 1536)).transpose(Image.ROTATE_90)
    item = compute_features(stored, image_format="JPEG", exif=exif)
    region = verify_pair(compute_features(scene.crop((300, 100, 500, 250))), item).region
    assert region == pytest.approx((1200, 400, 800, 600), abs=110)


@pytest.mark.parametrize("overlay_size", [(120, 90), (400, 30)])
def test_a_shared_logo_or_banner_aligns_but_does_not_verify(overlay_size):
    images = [make_scene(seed, LARGE_SIZE) for seed in (1, 2)]
    for image in images:
        image.paste(make_scene(9, overlay_size), (20, 20))
    query, item = map(compute_features, images)
    assert len(align_features(query, item).errors) > 10
    assert verify_pair(query, item) is None


def test_a_tiled_watermark_aligns_but_does_not_verify():
    images = [make_scene(seed, LARGE_SIZE) for seed in (1, 2)]
    for image in images:
        for tile in range(9):
            image.paste(
                make_scene(20 + tile, (60, 50)), (40 + tile % 3 * 180, 30 + tile // 3 * 130)
            )
    query, item = map(compute_features, images)
    assert len(align_features(query, item).errors) > 15
    assert verify_pair(query, item) is None


def test_a_watermark_on_plain_products_does_not_verify_but_a_copy_does():
    images = [Image.new("RGB", LARGE_SIZE, "white") for _ in range(2)]
    ImageDraw.Draw(images[0]).ellipse((130, 60, 380, 320), "red")
    ImageDraw.Draw(images[1]).rectangle((150, 40, 360, 340), "navy")
    for image in images:
        ImageDraw.Draw(image).text((60, 345), "www.myshop.example", "black", font_size=36)
    query, item = map(compute_features, images)
    assert len(align_features(query, item).errors) > 0.5 * len(query.points)
    assert verify_pair(query, item) is None
    assert verify_pair(query, compute_features(images[0], image_format="JPEG", quality=50))


def test_a_small_object_on_a_plain_background_verifies():
    image = Image.new("RGB", LARGE_SIZE, "white")
    image.paste(make_scene(0, (120, 120)), (200, 130))
    assert verify_images(photograph_scene(image, 0), image).support > 10


@pytest.mark.parametrize("collapse", [lambda p: 0 * p + 50, lambda p: p.real + 0.02j * p.imag])
def test_a_transformation_that_collapses_the_image_does_not_verify(collapse):
    query = compute_features(make_scene(0))
    assert verify_pair(query, query._replace(points=collapse(query.points))) is None


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (64, 64)])
def test_an_image_without_keypoints_verifies_against_nothing(size):
    blank = Image.new("RGB", size, "white")
    assert verify_images(blank, blank) is None
    assert verify_images(make_scene(0), blank) is None


def test_two_images_features_fit_in_a_page_of_sqlite():
    blob = extract_features(encode_image(make_scene(0, LARGE_SIZE)))
    assert 16_000 < len(blob) < 2**14 - 100


def test_the_stored_descriptor_codes_do_not_change():
    descriptors = (np.arange(4 * 128).reshape(4, 128) ** 2 % 251).astype(np.uint8)
    codes = encode_descriptors(descriptors)
    assert hashlib.sha256(codes.tobytes()).hexdigest()[:16] == "2b45de24b301ba0d"
    first_pair = decode_descriptors(np.full((1, 24), 0xF0, np.uint8))[0, :2]
    np.testing.assert_allclose(first_pair, [48**-0.5, -(48**-0.5)], rtol=1e-6)


def test_a_weak_pair_does_not_chain_two_large_clusters():
    chains = [Edge(row, row + 1, 20) for row in [*range(19), *range(20, 39)]]
    clusters = cluster_edges([Edge(19, 20, 5), *chains], 41, max_size=30)
    assert clusters.tolist() == [0] * 20 + [1] * 20 + [-1]
