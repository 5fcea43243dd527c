"""Writes pretrained_reference.npz. Run it with `python -m`, with timm and transformers installed.

For each family, the file has a small model's config files and tensor shapes, and two features that
the library computes with seeded tensors: of fixed pixels, and of a JPEG through its own processor.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.retrieval_jax.encoders.timm_reference import make_input_batch, make_seeded_tensor

REFERENCE_PATH = Path(__file__).with_suffix(".npz")
HUB_MODELS = (
    "facebook/dinov2-small",
    "google/siglip-base-patch16-224",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",  # The only case with bottleneck blocks.
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/convnext_tiny.fb_in1k",
)
_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_VISION = _VIT | {"image_size": 32, "intermediate_size": 48}
_TEXT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
_DUAL_ENCODER = {"vision_config": _VISION, "text_config": _TEXT | {"intermediate_size": 8}}
_CONVNEXT = {"depths": [1, 2, 1, 1], "hidden_sizes": [8, 16, 32, 64]}
_RESNET = {"depths": [1, 2, 1, 1], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
_GATED = {"use_gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 2}
_NO_BIAS = {"query_bias": False, "value_bias": False}
_CROP = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
_RESIZE = {"size": {"height": 32, "width": 32}}
_SHORTEST_EDGE = {"size": {"shortest_edge": 64}}
_TRANSFORMERS_CASES = {  # (model class, config, processor type, processor settings)
    "vit": ("ViTModel", _VISION, "ViT", _RESIZE),
    "vit classifier": ("ViTForImageClassification", _VISION | {"qkv_bias": False}, "ViT", _RESIZE),
    "dinov2": ("Dinov2Model", _VIT | {"image_size": 72}, "Bit", _CROP),
    "dinov2 gated": (
        "Dinov2Model",
        _VIT | {"image_size": 24, "use_swiglu_ffn": True},
        "Bit",
        _CROP,
    ),
    "dinov2 registers": ("Dinov2WithRegistersModel", _VIT | {"image_size": 72}, "Bit", _CROP),
    "dinov3": ("DINOv3ViTModel", _VISION | {"num_register_tokens": 4}, "DINOv3ViT", _RESIZE),
    "dinov3 gated": ("DINOv3ViTModel", _VISION | _GATED | _NO_BIAS, "DINOv3ViT", _RESIZE),
    "siglip": ("SiglipModel", _DUAL_ENCODER, "Siglip", _RESIZE),
    "siglip tower": ("SiglipVisionModel", _VISION, "Siglip", _RESIZE | {"resample": 2}),
    "clip": ("CLIPModel", _DUAL_ENCODER | {"projection_dim": 24}, "CLIP", _CROP),
    "clip tower": ("CLIPVisionModel", _VISION | {"hidden_act": "gelu"}, "CLIP", _CROP),
    "convnext": ("ConvNextModel", _CONVNEXT, "ConvNext", _SHORTEST_EDGE),
    "convnext dinov3": ("DINOv3ConvNextModel", _CONVNEXT, "DINOv3ViT", _RESIZE),
    "resnet": ("ResNetModel", _RESNET, "ConvNext", _SHORTEST_EDGE),
}
_TIMM_VIT = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 64}
_TIMM_CASES = {
    "vit_small_patch14_reg4_dinov2": _TIMM_VIT | {"img_size": 56},
    "vit_giant_patch14_dinov2": _TIMM_VIT | {"img_size": 56},
    "vit_small_patch16_dinov3": _TIMM_VIT,
    "vit_small_plus_patch16_dinov3_qkvb": _TIMM_VIT | {"global_pool": "token"},
    "vit_base_patch16_siglip_224": _TIMM_VIT,
    "vit_so400m_patch16_siglip_256": _TIMM_VIT,
    "vit_base_patch32_clip_quickgelu_224": _TIMM_VIT,
    "convnext_tiny": {"depths": [1, 2, 1, 1], "dims": [8, 16, 32, 64]},
}


def write_jpeg(path):
    """Writes a 400 x 300 image with smooth gradients and one sharp edge."""
    y, x = np.indices((300, 400))
    edge = np.where(x + 2 * y > 500, 1, 0)
    channels = [
        np.sin(x / (23 + 9 * channel)) + np.cos(y / 31 + channel) + edge for channel in range(3)
    ]
    Image.fromarray((110 + 45 * np.dstack(channels)).astype("u1")).save(path, "JPEG", quality=95)
    return path


def write_seeded_tensors(directory, shapes):
    tensors = {name: make_seeded_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def _reseed_model(directory):
    """Replaces a saved model's tensors by seeded ones, and returns what recreates that model."""
    tensors = load_file(directory / "model.safetensors")
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    write_seeded_tensors(directory, shapes)
    config_files = {path.name: path.read_text() for path in directory.glob("*.json")}
    return {"shapes": shapes, "files": config_files}


def _compute_references(compute_features, preprocessed_image):
    """Returns the features of the fixed pixels and of the image, [2, D]."""
    import torch

    fixed_pixels = torch.tensor(make_input_batch(preprocessed_image.shape[-1])).permute(0, 3, 1, 2)
    with torch.no_grad():
        return np.concatenate(
            [compute_features(fixed_pixels), compute_features(preprocessed_image)]
        )


def compute_transformers_references(location, image, class_name="AutoModel"):
    import transformers

    model = getattr(transformers, class_name).from_pretrained(location)
    processor = transformers.AutoImageProcessor.from_pretrained(location)

    def compute_features(pixels):
        if hasattr(model, "get_image_features"):
            return model.get_image_features(pixels).pooler_output
        if model.config.model_type == "vit":
            return getattr(model, "vit", model)(pixels).last_hidden_state[:, 0]
        return model(pixels).pooler_output.flatten(1)

    preprocessed_image = processor(image, return_tensors="pt")["pixel_values"]
    return _compute_references(compute_features, preprocessed_image)


def compute_timm_references(location, image):
    import timm

    model = timm.create_model(location, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def compute_features(pixels):
        return model.forward_head(model.forward_features(pixels), pre_logits="clip" not in location)

    return _compute_references(compute_features, transform(image)[None])


def write_references(work_directory):
    import timm
    import transformers

    image = Image.open(write_jpeg(work_directory / "image.jpg"))
    cases = {}
    features = {}
    for name, (class_name, config, processor_type, settings) in _TRANSFORMERS_CASES.items():
        directory = work_directory / name
        model_class = getattr(transformers, class_name)
        model_class(model_class.config_class(**config)).save_pretrained(directory)
        processor_class = getattr(transformers, f"{processor_type}ImageProcessor")
        processor_class(**settings).save_pretrained(directory)
        cases[name] = _reseed_model(directory)
        features[name] = compute_transformers_references(directory, image, class_name)
    for name, arguments in _TIMM_CASES.items():
        directory = work_directory / name
        model = timm.create_model(name, **arguments)
        image_size = arguments.get("img_size", 72)
        model.pretrained_cfg["input_size"] = (3, image_size, image_size)
        timm.models.save_for_hf(model, directory, None, arguments, safe_serialization=True)
        cases[name] = _reseed_model(directory)
        features[name] = compute_timm_references(f"local-dir:{directory}", image)
    for name in HUB_MODELS:
        if name.startswith("timm/"):
            features[name] = compute_timm_references(f"hf-hub:{name}", image)
        else:
            features[name] = compute_transformers_references(name, image)
    np.savez_compressed(REFERENCE_PATH, cases=np.bytes_(json.dumps(cases)), **features)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_references(Path(temporary_directory))
