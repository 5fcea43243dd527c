import dataclasses
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.models.architectures import BACKBONES, make_vit_architecture
from tests.examples import make_test_image
from tests.retrieval_jax.encoders.reference_models import make_seeded_encoder
from tests.retrieval_jax.encoders.timm_reference import REFERENCE_PATH, SEEDED_IMAGE_SIZES

ARCHITECTURES = BACKBONES | {
    "vit_tiny_patch16_224": make_vit_architecture(192, 12, 3, 16, "patches")
}


@pytest.mark.parametrize(("name", "image_size"), SEEDED_IMAGE_SIZES.items())
def test_timm_export_has_timms_tensor_shapes_and_round_trips(name, image_size, tmp_path):
    architecture = ARCHITECTURES[name] | {"embedding": 1000, "swish": False}
    encoder = make_seeded_encoder(architecture, image_size)
    rj.export_timm(encoder, tmp_path / "export")
    timm_shapes = json.loads(np.load(REFERENCE_PATH)["shapes"].item())[name]
    expected = {
        key: shape for key, shape in timm_shapes.items() if not key.endswith("num_batches_tracked")
    }
    tensors = load_file(tmp_path / "export/model.safetensors")
    assert {key: list(tensor.shape) for key, tensor in tensors.items()} == expected
    assert rj.load_encoder(tmp_path / "export").identity == encoder.identity


def test_timm_export_rejects_an_unsupported_option(tmp_path):
    architecture = make_vit_architecture(8, 1, 1, 4, "patches") | {"pooling": "gem"}
    with pytest.raises(rj.UserError, match=r"pooling gem.*--format=jax"):
        rj.export_timm(make_seeded_encoder(architecture, 8), tmp_path)


def test_timm_export_rejects_a_resnet_of_nonstandard_depth(tmp_path):
    architecture = {"family": "resnet", "stages": [1], "bottleneck": False}
    with pytest.raises(rj.UserError, match=r"timm has no model with .*--format=jax"):
        rj.export_timm(make_seeded_encoder(architecture, 8), tmp_path)


@pytest.mark.parametrize("crop_fraction", [0.875, None])
def test_exported_function_embeds_images_of_any_size(trained_workdir, tmp_path, crop_fraction):
    preprocessing = Preprocessing(16, crop_fraction)
    encoder = dataclasses.replace(rj.load_encoder(trained_workdir), preprocessing=preprocessing)
    rj.export_function(encoder, tmp_path / "encoder.jaxfn")
    function = jax.export.deserialize(bytearray((tmp_path / "encoder.jaxfn").read_bytes()))
    for batch_size, image in [(1, make_test_image(96, 64)), (2, make_test_image(21, 50))]:
        image.save(tmp_path / "image.png")
        expected = rj.embed(tmp_path / "image.png", encoder, precision="float32").vectors
        actual = function.call(np.array([image] * batch_size))
        np.testing.assert_allclose(actual[-1:], expected, atol=0.01)


def test_function_export_overwrites_only_an_earlier_export(trained_workdir, tmp_path):
    output_path = tmp_path / "encoder.jaxfn"
    command = ["export", f"--model={trained_workdir}", "--format=jax", f"--out={output_path}"]
    main(command)
    main(command)
    output_path.write_text("unrelated content")
    with pytest.raises(SystemExit, match="choose another name"):
        main(command)
