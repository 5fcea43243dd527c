import json
import sqlite3
from contextlib import closing

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser
from PIL import Image

import compat_jax
import landmark_jax
import retrieval_jax as rj
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.cli.main import main
from retrieval_jax.models.architectures import BACKBONES, make_vit_architecture
from tests.examples import make_compat_config, make_landmark_config
from tests.retrieval_jax.encoders.reference_models import (
    compute_reference_vectors,
    make_seeded_encoder,
    save_reference_model,
)

# This depth leaves one block per stage, and a second one with a residual connection in one stage.
SMALL_EFFICIENTNET = BACKBONES["tf_efficientnet_b0"] | {"depth_factor": 0.3, "width_factor": 0.25}
ARCHITECTURES = {
    "efficientnet": SMALL_EFFICIENTNET | {"embedding": 8, "swish": True},
    "convnet": BACKBONES["convnet"] | {"pooling": "gem"},
    "conv stem": make_vit_architecture(16, 2, 2, 4, "conv") | {"mlp_norm": "batch"},
}
PRETRAINED_CASES = ["dinov2 registers", "dinov3 gated", "siglip", "clip", "convnext", "resnet"]
SIDECAR = {
    "size": 8,
    "crop_fraction": None,
    "interpolation": "bilinear",
    "layout": "NCHW",
    "mean": [0.5, 0, 0],
    "std": [0.5, 1, 0.5],
    "output": "color",
}
OMITTED = object()


def save_mean_color_model(directory, batch_size="n", **sidecar_changes):
    """Writes a model whose outputs are each image's mean color and its unchanged pixels."""
    image_type = f"float[{batch_size}, 3, 8, 8]"
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g ({image_type} x) => (float[{batch_size}, 3] color, {image_type} map) {{
            color = ReduceMean <axes = [2, 3], keepdims = 0> (x)
            map = Identity(x)
        }}""")
    onnx.save(model, directory / "model.onnx")
    settings = SIDECAR | sidecar_changes
    settings = {key: value for key, value in settings.items() if value is not OMITTED}
    (directory / "model.onnx.json").write_text(json.dumps(settings))
    return directory / "model.onnx"


def save_flattening_model(directory, input_type, **sidecar_changes):
    """Writes a model that flattens its input of the shape [4, 2, 3]."""
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        g ({input_type}[n, 4, 2, 3] x) => (float[n, 24] pixels) {{
            flat = Flatten(x)
            pixels = Cast <to = 1> (flat)
        }}""")
    onnx.save(model, directory / "model.onnx")
    settings = {
        "size": [4, 2],
        "crop_fraction": 1,
        "interpolation": "bilinear",
        "layout": "NHWC",
        "output": "pixels",
    }
    (directory / "model.onnx.json").write_text(json.dumps(settings | sidecar_changes))
    return directory / "model.onnx"


@pytest.mark.parametrize("case", [*ARCHITECTURES, *PRETRAINED_CASES])
def test_exported_model_matches_jax_at_any_batch_size(case, tmp_path):
    if case in ARCHITECTURES:
        encoder = make_seeded_encoder(ARCHITECTURES[case], 32)
    else:
        encoder = rj.load_encoder(save_reference_model(tmp_path, case))
    path = tmp_path / "encoder.onnx"
    rj.export_onnx(encoder, path)
    onnx.checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Further threads would spin while they wait.
    session = onnxruntime.InferenceSession(path, options)
    pixels, expected = compute_reference_vectors(encoder)
    for batch_size in (1, 3):
        (vectors,) = session.run(["vectors"], {"pixels": pixels[:batch_size]})
        np.testing.assert_allclose(vectors, expected[:batch_size], atol=1e-5)


def test_exported_model_can_be_overwritten_and_can_search_the_original_gallery(
    trained_workdir, shapes_directory, tmp_path
):
    path = tmp_path / "model.onnx"
    for _ in range(2):
        main(["export", f"--model={trained_workdir}", "--format=onnx", f"--out={path}"])
    gallery = rj.index(shapes_directory, tmp_path / "gallery", trained_workdir, precision="float32")
    ((match,),) = gallery.search(shapes_directory / "red/03.png", path, k=1)
    assert match.id == "red/03.png"
    assert match.score == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("changes", [{}, {"batch_size": 5}, {"output": "map", "pooling": "mean"}])
def test_external_model_follows_its_sidecar_and_is_stored_in_the_gallery(
    changes, shapes_directory, tmp_path
):
    path = save_mean_color_model(tmp_path, **changes)
    items = rj.index(shapes_directory, tmp_path / "gallery", path).embeddings()
    colors = [np.mean(Image.open(shapes_directory / item_id), (0, 1)) for item_id in items.ids]
    expected = l2_normalize((np.array(colors) / 255 - SIDECAR["mean"]) / SIDECAR["std"])
    np.testing.assert_allclose(items.vectors, expected, atol=0.01)
    path.unlink()
    matches = rj.Gallery(tmp_path / "gallery").search(shapes_directory / "red/03.png")
    assert matches[0][0].id == "red/03.png"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mean": OMITTED}, "mean: Field required.*outputs are color, map"),
        ({"output": "logits"}, "no output 'logits'"),
        ({"mean": [124, 116, 104]}, "less than or equal to 1"),
        ({"output": "map"}, "64 vectors for each image"),
        ({"layout": "NHWC"}, "check size and layout"),
    ],
)
def test_an_incomplete_or_wrong_sidecar_is_rejected(changes, message, shapes_directory, tmp_path):
    with pytest.raises(rj.UserError, match=message):
        rj.embed(shapes_directory, save_mean_color_model(tmp_path, **changes))


def test_external_model_can_be_an_ensemble_member(shapes_directory, trained_workdir, tmp_path):
    ensemble = f"ensemble:{save_mean_color_model(tmp_path)},{trained_workdir}"
    assert rj.embed(shapes_directory, ensemble, precision="float32").vectors.shape == (48, 3 + 16)


def test_external_model_can_be_the_old_model_of_compatible_training(shapes_directory, tmp_path):
    path = str(save_mean_color_model(tmp_path))
    overrides = {"old_model": path, "compat.loss": "ract", "head.width": 3}
    encoder = compat_jax.train(make_compat_config(shapes_directory, overrides), tmp_path / "run")
    assert encoder.identity.can_search(rj.load_encoder(path).identity)


def test_external_model_cannot_be_trained(shapes_directory, tmp_path):
    config = make_landmark_config(shapes_directory, {"init": str(save_mean_color_model(tmp_path))})
    with pytest.raises(rj.UserError, match="cannot be trained"):
        landmark_jax.train(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("input_type", "settings"), [("float", {"mean": [0] * 3, "std": [1] * 3}), ("uint8", {})]
)
def test_a_rectangular_input_gets_a_center_crop_of_its_shape(input_type, settings, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    image_path = tmp_path / "image.png"
    Image.fromarray(pixels).save(image_path)
    model_path = save_flattening_model(tmp_path, input_type, **settings)
    rj.index(rj.embed(image_path, model_path), tmp_path / "gallery", model_path)
    query = rj.Gallery(tmp_path / "gallery").nearest(image_path).queries
    expected = l2_normalize(pixels[:, 2:4].reshape(1, -1).astype(float))
    np.testing.assert_allclose(query.vectors, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size": 4}, r"shape \[4, 2, 3\].*\[HEIGHT, WIDTH\]"), ({"std": [0.5] * 3}, "remove mean")],
)
def test_settings_that_contradict_the_input_are_rejected_on_loading(settings, message, tmp_path):
    with pytest.raises(rj.UserError, match=message):
        rj.load_encoder(save_flattening_model(tmp_path, "uint8", **settings))


def test_a_model_larger_than_a_database_value_is_stored_in_chunks(
    shapes_directory, make_gallery_uri, tmp_path, monkeypatch
):
    monkeypatch.setattr("retrieval_jax.gallery.storage.queries.arrays._MAX_BLOB_BYTES", 16)
    uri = make_gallery_uri("gallery")
    rj.index(shapes_directory, uri, save_mean_color_model(tmp_path))
    copy = rj.copy(uri, tmp_path / "copy")
    assert copy.search(shapes_directory / "red/03.png")[0][0].id == "red/03.png"
    with closing(sqlite3.connect(tmp_path / "copy/gallery.sqlite")) as connection:
        assert connection.execute("SELECT max(length(npy)) FROM arrays").fetchone() == (16,)
