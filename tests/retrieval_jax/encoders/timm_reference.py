"""Writes timm_reference.npz. Run it in an environment with timm, such as benchmarks/.peer."""

import json
import zlib
from pathlib import Path

import numpy as np

REFERENCE_PATH = Path(__file__).with_suffix(".npz")
HUB_MODELS = ("tf_efficientnet_b0.ns_jft_in1k", "efficientnet_b0.ra_in1k", "resnet18.a1_in1k")
HUB_IMAGE_SIZES = (96, 101)
SEEDED_IMAGE_SIZES = {"vit_tiny_patch16_224": 32, "tf_efficientnet_b0": 40, "resnet18": 33}
LARGER_EFFICIENTNETS = [f"tf_efficientnet_b{number}" for number in range(1, 8)]


def make_input_batch(size):
    """Returns one normalized image of sinusoids, [1, size, size, 3]."""
    y, x, channel = np.indices((size, size, 3))
    return (np.sin(x / (3 + channel)) + np.cos(y * x / 300 + channel))[None].astype(np.float32)


def make_seeded_tensor(name, shape):
    """Returns a random tensor that is seeded by its name, so that no weights need to be stored."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return (noise / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    mean = 1 if name.endswith(("weight", "running_var")) else 0
    return np.asarray(0.1 * noise + mean, np.float32)


def compute_timm_features(model, image_size):
    import torch

    images = torch.tensor(make_input_batch(image_size)).permute(0, 3, 1, 2)
    with torch.no_grad():
        return model.forward_head(model.eval().forward_features(images), pre_logits=True).numpy()


def get_tensor_shapes(model):
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def main():
    import timm
    import torch

    features = {}
    shapes = {}
    for name in HUB_MODELS:
        model = timm.create_model(name, pretrained=True)
        for image_size in HUB_IMAGE_SIZES:
            features[f"{name}/{image_size}"] = compute_timm_features(model, image_size)
    for name, image_size in SEEDED_IMAGE_SIZES.items():
        arguments = {"img_size": image_size} if "vit" in name else {}
        model = timm.create_model(name, **arguments)
        shapes[name] = get_tensor_shapes(model)
        state_dict = {
            key: torch.tensor(make_seeded_tensor(key, shape)) for key, shape in shapes[name].items()
        }
        model.load_state_dict(state_dict)
        features[name] = compute_timm_features(model, image_size)
    with torch.device("meta"):
        for name in LARGER_EFFICIENTNETS:
            shapes[name] = get_tensor_shapes(timm.create_model(name))
    np.savez_compressed(REFERENCE_PATH, shapes=np.bytes_(json.dumps(shapes)), **features)


if __name__ == "__main__":
    main()
