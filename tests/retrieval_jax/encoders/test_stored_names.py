"""Pins the names and hashes that checkpoints, galleries and exported files store.

A failure here means that existing files would no longer load, or no longer match their encoders.
Do not update an expected value without a migration.
"""

import dataclasses
import hashlib
import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retrieval_jax as rj
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.composite import pack_model, unpack_model
from retrieval_jax.encoders.embedding_files import write_embeddings
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.models.architectures import BACKBONES
from retrieval_jax.models.factory import build_network
from tests.retrieval_jax.encoders.reference_models import CASES, save_reference_model

VIT = {"family": "vit", "width": 4, "depth": 1, "heads": 1, "patch_size": 4, "stem": "patches"}
ARCHITECTURES = {
    "vit": VIT,
    "vit with a conv stem": VIT | {"stem": "conv", "mlp_norm": "batch", "embedding": 2},
    "vit with options": VIT
    | {"registers": 1, "first_norm": True, "layer_scale": True, "projection": 2},
    "vit with attention pooling": VIT | {"class_token": False, "activation": "swiglu"},
    "resnet": {"family": "resnet", "stages": [1, 1], "bottleneck": True},
    "convnet": {"family": "convnet", "channels": [4, 8], "strides": [2, 1]},
    "convnext": {"family": "convnext", "stages": [1, 1], "width": 4},
    "efficientnet": BACKBONES["efficientnet_b0"] | {"depth_factor": 0.25},
}
CONVNET = {"family": "convnet", "channels": [2], "strides": [1]}
PREPROCESSING_JSON = {
    "size": 8,
    "crop_fraction": 0.5,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "interpolation": "bilinear",
    "shape_step": 0,
}


def make_encoder(architecture):
    """Returns an encoder whose weights are the same on every platform."""
    weights = {
        name: np.arange(spec.size, dtype=np.float32).reshape(spec.shape)
        for name, spec in get_weight_shapes(architecture, 8).items()
    }
    return rj.Encoder(architecture, Preprocessing(8, 0.5), weights)


def compute_json_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def test_named_architectures_are_unchanged():
    assert compute_json_digest(BACKBONES) == "11439ab59a19428d"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "vit_small",
            "width depth heads patch_size stem positions class_token registers first_norm "
            "last_norm mlp_norm epsilon mlp_width activation layer_scale projection",
        ),
        ("resnet18", "stages bottleneck"),
        ("convnet", "channels strides"),
        ("convnext_tiny", "stages width epsilon"),
        ("efficientnet_b0", "width_factor depth_factor tf_weights"),
    ],
)
def test_architecture_keys_are_unchanged(name, expected):
    keys = {field.name for field in dataclasses.fields(build_network(BACKBONES[name]))}
    assert keys - {"parent", "name"} == {"pooling", "embedding", "swish", *expected.split()}


def test_vit_parameter_names_are_unchanged():
    assert sorted(get_weight_shapes(VIT, 8)) == [
        "params/blocks.0/attn/proj/bias",
        "params/blocks.0/attn/proj/kernel",
        "params/blocks.0/attn/qkv/bias",
        "params/blocks.0/attn/qkv/kernel",
        "params/blocks.0/mlp.fc1/bias",
        "params/blocks.0/mlp.fc1/kernel",
        "params/blocks.0/mlp.fc2/bias",
        "params/blocks.0/mlp.fc2/kernel",
        "params/blocks.0/norm1/bias",
        "params/blocks.0/norm1/scale",
        "params/blocks.0/norm2/bias",
        "params/blocks.0/norm2/scale",
        "params/cls_token",
        "params/norm/bias",
        "params/norm/scale",
        "params/patch_embed/proj/bias",
        "params/patch_embed/proj/kernel",
        "params/pos_embed",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit", "3bbc75d8d4a5e130"),
        ("vit with a conv stem", "e2e7934b153043dd"),
        ("vit with options", "9548cee7647bc30f"),
        ("vit with attention pooling", "345736c60d307104"),
        ("resnet", "d72d83b5f6b64aef"),
        ("convnet", "9d12a37f4e924807"),
        ("convnext", "1c50496c2a79317d"),
        ("efficientnet", "390148509531f6b5"),
    ],
)
def test_parameter_names_and_shapes_are_unchanged(name, expected):
    specs = get_weight_shapes(ARCHITECTURES[name], 8)
    tree = {key: (spec.shape, spec.dtype.name) for key, spec in specs.items()}
    assert compute_json_digest(tree) == expected, tree


def test_pretrained_architectures_and_preprocessing_are_unchanged(tmp_path):
    settings = {}
    for case in CASES:
        encoder = rj.load_encoder(save_reference_model(tmp_path / case, case))
        settings[case] = [encoder.architecture, encoder.preprocessing.to_json()]
    assert compute_json_digest(settings) == "f059a67c403ac75d", settings


def test_fingerprints_are_unchanged():
    vit = make_encoder(VIT)
    convnet = make_encoder(CONVNET)
    assert vit.identity.fingerprint == "d02a81391fcb1598"
    assert convnet.identity.fingerprint == "f5b15ceeb1d7285a"
    assert rj.Ensemble([vit, convnet], [1, 0.5]).identity.fingerprint == "8e595afdacdb9e6a"
    assert rj.multi_scale(convnet, [1.5, 1]).identity.fingerprint == "db315b8b4d5050ad"
    assert rj.keep_aspect(vit).identity.fingerprint == "016e6dbd11680027"
    assert rj.keep_aspect(convnet).identity.fingerprint == "33d0a15e8cd83523"
    assert rj.Embeddings(None, None, [[1]]).encoder.fingerprint == "external"
    assert rj.Embeddings(None, None, [[1]], "clip").encoder.fingerprint == "external:clip"


def save_identity_model(directory, size):
    """Writes an ONNX model with a sidecar file. Its bytes do not depend on the ONNX release."""
    model = onnx.ModelProto(ir_version=8)
    model.graph.node.add(op_type="Identity", input=["x"], output=["y"])
    model.graph.input.add(name="x")
    model.graph.output.add(name="y")
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    settings = {"size": size, "crop_fraction": 1, "interpolation": "bicubic", "layout": "NCHW"}
    settings |= {"mean": [0, 0.5, 1], "std": [1, 0.5, 1], "output": "y"}
    (directory / "model.onnx.json").write_text(json.dumps(settings))
    return directory / "model.onnx"


@pytest.mark.parametrize(
    ("size", "expected"), [(8, "ed96a9e532b212d9"), ([8, 4], "e51e811c0365fa1b")]
)
def test_onnx_fingerprint_is_unchanged(size, expected, tmp_path):
    assert rj.load_encoder(save_identity_model(tmp_path, size)).identity.fingerprint == expected


def test_a_new_preprocessing_field_affects_the_fingerprint_only_when_it_is_set():
    @dataclasses.dataclass(frozen=True)
    class ExtendedPreprocessing(Preprocessing):
        grayscale: bool = False

    def compute_fingerprint(preprocessing):
        encoder = rj.Encoder({"family": "x"}, preprocessing, {"w": np.ones(2, np.float32)})
        return encoder.identity.fingerprint

    version_1_input = (
        b'[{"family": "x"}, {"crop_fraction": 0.5, "interpolation": "bilinear", "mean": '
        b'[0.485, 0.456, 0.406], "size": 8, "std": [0.229, 0.224, 0.225]}]w'
    )
    expected = hashlib.sha256(version_1_input + np.ones(2, np.float32).tobytes()).hexdigest()[:16]
    assert compute_fingerprint(Preprocessing(8, 0.5)) == expected
    assert compute_fingerprint(ExtendedPreprocessing(8, 0.5)) == expected
    assert compute_fingerprint(ExtendedPreprocessing(8, 0.5, grayscale=True)) != expected


def test_packed_model_keys_are_unchanged():
    preprocessing = Preprocessing(8, 0.5, fixed_shape=(8, 4))
    encoder = rj.Encoder(CONVNET, preprocessing, {"w": np.ones(2, np.float32)}, ("other",))
    model = rj.Ensemble([rj.multi_scale(encoder, [1])], [2])
    packed_encoder = {
        "kind": "encoder",
        "architecture": CONVNET,
        "preprocessing": PREPROCESSING_JSON | {"fixed_shape": [8, 4]},
        "compatible_with": ["other"],
        "weights": {"w": "0"},
    }
    expected = {
        "kind": "ensemble",
        "members": [{"kind": "scales", "members": [packed_encoder], "base": packed_encoder}],
        "weights": [2.0],
    }
    arrays = {}
    assert json.loads(json.dumps(pack_model(model, arrays))) == expected
    assert list(arrays) == ["0"]
    assert unpack_model(expected, arrays).identity == model.identity


def test_parquet_columns_and_header_keys_are_unchanged(tmp_path):
    path = tmp_path / "embeddings.parquet"
    embeddings = rj.Embeddings(["a"], ["x"], [[1, 2]], "clip", broken={"b": "empty file"})
    write_embeddings(path, [embeddings], fields=pa.table({"price": [3]}))
    assert pq.read_table(path).to_pylist() == [
        {"id": "a", "label": "x", "embedding": [1, 2], "digest": None, "price": 3}
    ]
    assert json.loads(pq.read_metadata(path).metadata[b"retrieval_jax"]) == {
        "format": "retrieval_jax.embeddings",
        "version": 1,
        "encoder": {"fingerprint": "external:clip", "compatible_with": []},
        "broken": {"b": "empty file"},
        "ids_given": True,
        "applies_icc_profile": True,
        "whole_images": False,
        "fields": ["price"],
    }


def test_onnx_export_names_and_metadata_keys_are_unchanged(tmp_path):
    path = tmp_path / "model.onnx"
    rj.export_onnx(make_encoder(CONVNET), path)
    (entry,) = onnx.load(path).metadata_props
    assert entry.key == "retrieval_jax"
    assert json.loads(entry.value) == {
        "format": "retrieval_jax.onnx",
        "version": 1,
        "preprocessing": PREPROCESSING_JSON,
        "compatible_with": ["f5b15ceeb1d7285a"],
    }
    encoder = rj.load_encoder(path)
    assert encoder.architecture == {"family": "onnx", "layout": "pixels", "output": "vectors"}
    assert list(encoder.weights) == ["graph"]


def test_timm_export_metadata_keys_are_unchanged(tmp_path):
    rj.export_timm(make_encoder(VIT), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["retrieval_jax"] == {
        "format": "retrieval_jax.timm",
        "version": 1,
        "architecture": VIT,
        "preprocessing": PREPROCESSING_JSON,
    }
