import jax
import numpy as np
import pytest

from retrieval_jax.config.settings import OptimizerSettings, TrainSettings
from retrieval_jax.training.optimizers import make_optimizer
from retrieval_jax.training.schedules import Schedule

LEARNING_RATE = 0.5
PARAMS = {"matrix": np.array([[3.0, 4.0]]), "bias": np.array([2.0]), "frozen": np.ones((1, 1))}
GRADIENTS = {"matrix": np.array([[1.0, -2.0]]), "bias": np.array([0.5]), "frozen": np.zeros((1, 1))}


def compute_first_update(optimizer_name, clip_norm=None):
    optimizer = make_optimizer(
        OptimizerSettings(optimizer_name, weight_decay=0.1, clip_norm=clip_norm),
        learning_rate=lambda _: LEARNING_RATE,
        frozen_mask=lambda params: {key: key == "frozen" for key in params},
    )

    @jax.jit
    def compute_update(params, gradients):
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return updates

    return jax.device_get(compute_update(PARAMS, GRADIENTS))


def normalize_vector(vector):
    return np.array(vector) / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("optimizer_name", "matrix_direction", "bias_direction"),
    [
        ("adamw", np.array([1.3, -0.6]), 1.2),
        ("lamb", 5 * normalize_vector([1.3, -0.6]), 1.0),
        ("lars", 0.005 * normalize_vector([1.3, -1.6]), 0.5),
    ],
)
def test_first_update_matches_the_formula_and_skips_frozen_params(
    optimizer_name, matrix_direction, bias_direction
):
    update = compute_first_update(optimizer_name)
    assert update["matrix"][0] == pytest.approx(-LEARNING_RATE * matrix_direction, rel=1e-4)
    assert update["bias"][0] == pytest.approx(-LEARNING_RATE * bias_direction, rel=1e-4)
    assert not update["frozen"].any()


def test_clipping_uses_the_global_gradient_norm():
    update = compute_first_update("lars", clip_norm=1.0)
    assert update["bias"] == pytest.approx(-LEARNING_RATE * 0.5 / np.sqrt(5.25), rel=1e-5)


def test_default_schedule_on_imagenet_matches_the_paper():
    schedule = Schedule.from_settings(TrainSettings(), image_count=1_281_167)
    assert (schedule.total_steps, schedule.warmup_steps) == (300 * 312, 40 * 312)
    rates = [schedule.compute_learning_rate(312 * epoch) for epoch in (0, 20, 40, 170, 300)]
    assert rates == pytest.approx([0, 1.2e-3, 2.4e-3, 1.2e-3, 0], abs=1e-8)


def test_total_steps_preserves_the_warmup_fraction():
    schedule = Schedule.from_settings(TrainSettings(total_steps=30), image_count=5000)
    assert (schedule.total_steps, schedule.warmup_steps) == (30, 4)


@pytest.mark.parametrize(("image_count", "expected_batch_size"), [(5, 5), (205, 200)])
def test_shrink_batch_to_data_limits_the_batch_size(image_count, expected_batch_size):
    settings = TrainSettings(shrink_batch_to_data=True)
    assert Schedule.from_settings(settings, image_count).batch_size == expected_batch_size
