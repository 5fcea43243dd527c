import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import retrieval_jax as rj
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.cli.main import main
from retrieval_jax.ops.numerics import Numerics
from tests.examples import make_test_image
from tests.retrieval_jax.encoders.pretrained_reference import HUB_MODELS, write_jpeg
from tests.retrieval_jax.encoders.reference_models import (
    CASES,
    REFERENCE_FEATURES,
    compute_reference_vectors,
    compute_relative_error,
    make_feature_function,
    requires_hub,
    save_reference_model,
)
from tests.retrieval_jax.encoders.timm_reference import make_input_batch


@pytest.fixture(scope="module")
def jpeg_path(tmp_path_factory):
    return write_jpeg(tmp_path_factory.mktemp("image") / "image.jpg")


def assert_matches_library(encoder, name, jpeg_path, platform):
    """Compares the features of fixed pixels, and the embedding of a JPEG, with the library's."""
    expected_features, expected_jpeg_features = REFERENCE_FEATURES[name]
    compute_features = make_feature_function(encoder, platform)
    features = compute_features(make_input_batch(encoder.preprocessing.size))
    assert compute_relative_error(features, expected_features) < 1e-4

    def embed_pixels(pixels):  # This reuses the compiled function.
        return l2_normalize(compute_features(encoder.preprocessing.normalize_pixels(pixels)))

    (vector,) = rj.Embedder(encoder, networks=[embed_pixels])(jpeg_path).vectors
    assert vector @ expected_jpeg_features / np.linalg.norm(expected_jpeg_features) > 0.99


@pytest.mark.parametrize("case", CASES)
def test_each_family_matches_its_library(case, tmp_path, jpeg_path):
    encoder = rj.load_encoder(save_reference_model(tmp_path, case))
    assert_matches_library(encoder, case, jpeg_path, "tpu")


@requires_hub
@pytest.mark.parametrize("name", HUB_MODELS)
def test_pretrained_weights_match_their_library(name, jpeg_path, xla_optimizations):
    assert_matches_library(rj.load_encoder(f"hf:{name}"), name, jpeg_path, "cpu")


def test_bfloat16_shards_are_loaded(tmp_path):
    weights_path = save_reference_model(tmp_path, "dinov2") / "model.safetensors"
    expected = rj.load_encoder(weights_path).weights
    tensors = load_file(weights_path)
    weight_map = {name: f"shard{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard_name in set(weight_map.values()):
        shard = {
            name: tensor.astype(jnp.bfloat16)
            for name, tensor in tensors.items()
            if weight_map[name] == shard_name
        }
        save_file(shard, tmp_path / shard_name)
    weights_path.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for name, array in rj.load_encoder(tmp_path).weights.items():
        np.testing.assert_allclose(array, expected[name], atol=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "swin", "architectures": ["SwinModel"]}, "SwinModel is not"),
        ({"hidden_act": "relu"}, "Dinov2Model with hidden_act relu"),
        ({"model_type": "convnext"}, "not those of .*Dinov2Model"),
    ],
)
def test_error_for_an_unsupported_model_suggests_onnx(tmp_path, changes, message):
    with pytest.raises(rj.UserError, match=f"{message}.*ONNX"):
        rj.load_encoder(save_reference_model(tmp_path, "dinov2", **changes))


def test_a_missing_preprocessor_config_is_an_error(tmp_path):
    (save_reference_model(tmp_path, "dinov2") / "preprocessor_config.json").unlink()
    with pytest.raises(rj.UserError, match=r"preprocessor_config\.json was not found"):
        rj.load_encoder(tmp_path)


@pytest.mark.parametrize("case", ["siglip", "dinov3", "convnext"])
def test_keep_aspect_gives_the_same_vectors_in_a_mixed_batch_and_alone(case, tmp_path, monkeypatch):
    # With one batch size, each shape compiles once.
    monkeypatch.setattr(rj.Embedder, "choose_batch_size", lambda *_: 2)
    encoder = rj.load_encoder(save_reference_model(tmp_path / "model", case))
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    sizes = [(90, 50), (60, 60), (50, 90), (90, 50), (60, 60), (90, 50)]
    paths = [image_directory / f"{index}.png" for index in range(len(sizes))]
    for index, (width, height) in enumerate(sizes):
        make_test_image(width, height, seed=index).save(paths[index])
    embedder = rj.Embedder(rj.keep_aspect(encoder), "float32")
    expected = [embedder(path).vectors[0] for path in paths]
    np.testing.assert_allclose(embedder(image_directory).vectors, expected, atol=1e-5)
    assert embedder.identity.can_search(encoder.identity)
    assert not encoder.identity.can_search(embedder.identity)


def test_keep_aspect_selects_the_nearest_shape_of_about_equal_area(tmp_path):
    encoder = rj.load_encoder(save_reference_model(tmp_path, "dinov2"))
    preprocessing = rj.keep_aspect(rj.multi_scale(encoder, [4])).members[0].preprocessing
    assert preprocessing.shapes == [(168, 96), (144, 112), (128, 128), (112, 144), (96, 168)]
    assert preprocessing.select_shape(4000, 3000) == (112, 144)
    assert preprocessing.select_shape(10, 3000) == (168, 96)


def test_a_keep_aspect_gallery_applies_it_to_queries(tmp_path, shapes_directory):
    model_path = save_reference_model(tmp_path / "model", "dinov2")
    flags = [f"--model={model_path}", "--keep-aspect", f"--data={shapes_directory}"]
    main(["index", *flags, f"--out={tmp_path / 'gallery'}"])
    ((match,),) = rj.Gallery(tmp_path / "gallery").search(shapes_directory / "red/03.png", k=1)
    assert match.id == "red/03.png"
    assert match.score == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("case", ["dinov2", "dinov3 gated", "siglip", "clip", "convnext"])
def test_optimized_bfloat16_on_this_cpu_is_close_to_float32(case, tmp_path, request):
    encoder = rj.load_encoder(save_reference_model(tmp_path, case))
    pixels, expected = compute_reference_vectors(encoder)
    request.getfixturevalue("xla_optimizations")  # Only now, as they slow down compilation.
    embed_pixels = encoder.get_jitted_function(Numerics.from_precision("bfloat16", "cpu"))
    assert np.vecdot(embed_pixels(encoder.weights, pixels), expected).min() > 0.995


def save_timm_clip(directory, name, class_count):
    """Writes a small CLIP model as timm's `ARCHITECTURE.TAG`, with `class_count` outputs."""
    architecture, tag = name.split(".")
    case = "vit_base_patch32_clip_quickgelu_224"
    pretrained_config = json.loads(CASES[case]["files"]["config.json"])["pretrained_cfg"]
    save_reference_model(
        directory,
        case,
        architecture=architecture,
        num_classes=class_count,
        pretrained_cfg=pretrained_config | {"tag": tag, "num_classes": class_count},
    )
    tensors = load_file(directory / "model.safetensors")
    head = {key: tensors[key][:class_count] for key in ("head.weight", "head.bias")}
    save_file(tensors | head, directory / "model.safetensors")
    return directory


@pytest.mark.parametrize(
    ("name", "class_count", "activation", "projection"),
    [
        ("vit_base_patch32_clip_224.openai", 512, "quick_gelu", 512),
        ("vit_base_patch32_clip_224.metaclip_2pt5b", 512, "quick_gelu", 512),
        ("vit_large_patch14_clip_224.dfn2b", 512, "quick_gelu", 512),
        ("vit_large_patch14_clip_224.dfn2b_s39b", 512, None, 512),
        ("vit_base_patch32_clip_224.laion2b", 512, None, 512),
        ("vit_base_patch32_clip_224.openai_ft_in1k", 512, None, None),
        ("vit_base_patch32_clip_224.openai", 10, None, None),  # A user fine-tuned it in timm.
    ],
)
def test_timm_clip_activation_and_projection_follow_the_tag(
    tmp_path, name, class_count, activation, projection
):
    architecture = rj.load_encoder(save_timm_clip(tmp_path, name, class_count)).architecture
    assert architecture.get("activation") == activation
    assert architecture.get("projection") == projection


def test_nested_processor_config_takes_precedence_over_the_separate_file(tmp_path):
    save_reference_model(tmp_path, "dinov2")
    separate_config = json.loads((tmp_path / "preprocessor_config.json").read_text())
    nested_config = separate_config | {"image_mean": [0.1] * 3}
    processor_path = tmp_path / "processor_config.json"
    processor_path.write_text(json.dumps({"image_processor": nested_config}))
    assert rj.load_encoder(tmp_path).preprocessing.mean == (0.1, 0.1, 0.1)
    processor_path.write_text(json.dumps({"processor_class": "CLIPProcessor"}))
    assert rj.load_encoder(tmp_path).preprocessing.mean == tuple(separate_config["image_mean"])
