import os
import pickle
import zipfile

import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.encoders.external import moco_checkpoint
from retrieval_jax.encoders.external.pytorch import read_torch_file
from tests.retrieval_jax.encoders.moco_reference import CHECKPOINT_PATH
from tests.retrieval_jax.encoders.reference_models import make_feature_function
from tests.retrieval_jax.encoders.timm_reference import make_input_batch


@pytest.mark.parametrize(
    ("prefix", "encoder_name"), [("", "base_encoder"), ("momentum:", "momentum_encoder")]
)
def test_both_encoders_match_pytorch_with_twelve_heads(prefix, encoder_name):
    encoder = rj.load_encoder(f"{prefix}{CHECKPOINT_PATH}")
    features = make_feature_function(encoder, "tpu")(make_input_batch(8))
    expected = read_torch_file(CHECKPOINT_PATH)["features"][encoder_name]
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert rj.load_encoder(encoder.location).identity == encoder.identity


def test_a_checkpoint_that_references_a_function_is_rejected_without_calling_it(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with zipfile.ZipFile(tmp_path / "model.pth.tar", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(DirectoryCreator()))
    with pytest.raises(rj.UserError, match=r"it would run \w+\.mkdir"):
        rj.load_encoder(tmp_path / "model.pth.tar")
    assert not (tmp_path / "created").exists()


def test_a_truncated_checkpoint_is_rejected(tmp_path):
    (tmp_path / "model.pth.tar").write_bytes(CHECKPOINT_PATH.read_bytes()[:9000])
    with pytest.raises(rj.UserError, match="download it again"):
        rj.load_encoder(tmp_path / "model.pth.tar")


@pytest.mark.parametrize("prefix", ["", "_orig_mod.module."])
def test_wrapper_prefixes_do_not_change_the_encoder(prefix, monkeypatch):
    expected = rj.load_encoder(CHECKPOINT_PATH).identity
    checkpoint = read_torch_file(CHECKPOINT_PATH)
    checkpoint["state_dict"] = {
        prefix + name.removeprefix("module."): tensor
        for name, tensor in checkpoint["state_dict"].items()
    }
    monkeypatch.setattr(moco_checkpoint, "read_torch_file", lambda _: checkpoint)
    assert rj.load_encoder(CHECKPOINT_PATH).identity == expected
