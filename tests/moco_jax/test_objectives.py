"""The losses and the EMA against closed-form values, and user-defined objectives and backbones."""

import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import moco_jax
import retrieval_jax as rj
from moco_jax.momentum import compute_ema, compute_momentum
from moco_jax.objectives import losses
from moco_jax.objectives.builtin import make_objective
from moco_jax.settings import ObjectiveSettings
from retrieval_jax.encoders.encoder import get_feature_dimension
from retrieval_jax.models.factory import build_network
from retrieval_jax.ops import compiler
from tests.examples import make_clustered_vectors

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "my_method.py"
JITTED_CTR_LOSS = jax.jit(losses.compute_ctr_loss)


@pytest.mark.parametrize(
    ("tau", "collapsed_loss", "orthogonal_loss"), [(0.2, 6.654, 2.68), (1.0, 33.27, 29.27)]
)
def test_moco_loss_at_batch_4096_has_its_known_bounds(tau, collapsed_loss, orthogonal_loss):
    identical_rows = np.ones((4096, 4), np.float32)
    loss = JITTED_CTR_LOSS(identical_rows, identical_rows, tau)
    assert 2 * float(loss) == pytest.approx(collapsed_loss, abs=0.005)
    orthogonal_rows = np.eye(4096, dtype=np.float32)
    loss = JITTED_CTR_LOSS(orthogonal_rows, orthogonal_rows, tau)
    assert 2 * float(loss) == pytest.approx(orthogonal_loss, abs=0.005)


def test_nt_xent_uses_the_other_images_of_both_views_as_negatives():
    expected = math.log(math.exp(1 / 0.5) + 2 * 4 - 2) - 1 / 0.5
    assert jax.jit(losses.compute_nt_xent)(np.eye(4), np.eye(4), 0.5) == pytest.approx(expected)


def test_byol_loss_is_the_squared_distance_of_normalized_vectors():
    q = make_clustered_vectors(8)
    k = make_clustered_vectors(8, seed=1)
    expected = np.square(q - k).sum(axis=1).mean()
    assert jax.jit(losses.compute_byol_loss)(3 * q, k) == pytest.approx(expected)


def test_sinkhorn_balances_a_batch_that_favors_one_prototype():
    scores = np.random.default_rng(0).normal(0, 0.03, (64, 4)) + np.array([0.5, 0, 0, 0])
    codes = np.asarray(jax.jit(losses.compute_sinkhorn_codes)(scores))
    np.testing.assert_allclose(codes.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(codes.sum(axis=0), 16, rtol=0.01)


@pytest.mark.parametrize("name", ["moco", "simclr", "swav"])
def test_chance_level_is_the_loss_of_identical_outputs(name):
    objective = make_objective(ObjectiveSettings(objective=name), is_vit=True)
    outputs = np.ones((16, 3000), np.float32)
    loss = jax.jit(objective.loss)(outputs, outputs)
    assert loss == pytest.approx(objective.chance(16), rel=1e-5)


def test_ema_weights_the_key_params_by_the_momentum():
    assert compute_ema({"w": 10.0}, {"w": 20.0}, m=0.9) == {"w": pytest.approx(11)}


def test_momentum_rises_from_its_base_value_to_one():
    momentum = compute_momentum(0.9, progress=np.array([0, 0.5, 1]))
    np.testing.assert_allclose(momentum, [0.9, 0.95, 1], atol=1e-6)


def test_user_defined_backbone_and_objective_train_and_load_without_their_file(
    shapes_directory, tmp_path
):
    config_path = Path(shutil.copy(EXAMPLE_PATH, tmp_path))
    workdir = tmp_path / "run"
    overrides = {
        "data.source": str(shapes_directory),
        "total_steps": 20,
        "optimizer.warmup_steps": 1,
        "model.image_size": 8,
        "moco.hidden_width": 32,
        "moco.output_width": 8,
        "monitor.enabled": False,
    }
    moco_jax.train(rj.load_config(config_path, overrides), workdir)
    logged_losses = [row["loss"] for row in rj.read_metrics(workdir) if "loss" in row]
    assert logged_losses[-1] < logged_losses[0]
    config_path.unlink()
    assert rj.evaluate(shapes_directory, shapes_directory, workdir)["recall@1"] > 0.9


def test_code_in_a_checkpoint_runs_only_if_it_is_trusted(monkeypatch):
    untrusted_code = EXAMPLE_PATH.read_text() + "#"
    architecture = {"family": "custom", "code": ["x.py", "PatchMlp", untrusted_code]}
    with pytest.raises(rj.UserError, match="RETRIEVAL_JAX_TRUST_CODE"):
        build_network(architecture)
    monkeypatch.setenv("RETRIEVAL_JAX_TRUST_CODE", "1")
    assert type(build_network(architecture)).__name__ == "PatchMlp"


def test_loading_a_user_defined_backbone_disables_the_onednn_pass(monkeypatch):
    monkeypatch.setattr(compiler, "has_onednn", lambda: True)
    assert compiler.get_compiler_options("cpu")["xla_cpu_experimental_onednn_custom_call"]
    monkeypatch.setenv("RETRIEVAL_JAX_TRUST_CODE", "1")
    architecture = {"family": "custom", "code": ["y.py", "PatchMlp", EXAMPLE_PATH.read_text()]}
    get_feature_dimension(architecture, 8)
    assert compiler.get_compiler_options("cpu") == {}
