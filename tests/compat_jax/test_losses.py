import functools

import jax
import numpy as np
import pytest

from compat_jax.losses import compute_contrastive_loss, compute_lce_loss, compute_ract_loss
from compat_jax.settings import SplitSettings
from compat_jax.splits import split_images
from retrieval_jax.base.mesh import create_global_mesh, make_batch_sharding

RNG = np.random.default_rng(0)
NEW, OLD = RNG.standard_normal((2, 16, 8), np.float32)
LABELS = RNG.integers(5, size=16)


@functools.cache
def compile_loss_and_gradient(compute_loss, **options):
    """Jits the loss as a whole, as eager execution compiles each operation separately."""
    return jax.jit(jax.value_and_grad(functools.partial(compute_loss, **options)))


def test_losses_and_gradients_match_the_reference_implementation(shared_directory):
    reference = np.load(shared_directory / "reference" / "compatible_losses.npz")
    cases = [name.removesuffix("_loss") for name in reference if name.endswith("_loss")]
    assert len(cases) >= 5
    for case in cases:
        compute_loss = compute_contrastive_loss if "contrastive" in case else compute_ract_loss
        options = {}
        if "through" in case:
            options["gradient_through_negatives"] = True
        if "top10" in case:
            options["hard_negative_count"] = 10
        temperature = 0.2 if "top10" in case else 0.05
        loss, gradient = compile_loss_and_gradient(compute_loss, **options)(
            reference["new"], reference["old"], reference["labels"], temperature
        )
        assert loss == pytest.approx(reference[f"{case}_loss"], rel=1e-5), case
        np.testing.assert_allclose(gradient, reference[f"{case}_gradient"], atol=1e-6, err_msg=case)


@pytest.mark.parametrize("compute_loss", [compute_contrastive_loss, compute_ract_loss])
@pytest.mark.parametrize("options", [{}, {"hard_negative_count": 3}], ids=["all", "hardest"])
def test_a_sharded_batch_gives_the_same_loss_and_gradient(compute_loss, options):
    compute_loss_and_gradient = compile_loss_and_gradient(compute_loss, **options)
    expected_loss, expected_gradient = compute_loss_and_gradient(NEW, OLD, LABELS, 0.05)
    sharding = make_batch_sharding(create_global_mesh())
    new, old, labels = jax.device_put((NEW, OLD, LABELS), sharding)
    loss, gradient = compute_loss_and_gradient(new, old, labels, 0.05)
    assert len(gradient.devices()) == 8
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-6)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)


def test_ract_exceeds_the_contrastive_loss():
    ract_loss, _ = compile_loss_and_gradient(compute_ract_loss)(NEW, OLD, LABELS, 0.2)
    contrastive_loss, _ = compile_loss_and_gradient(compute_contrastive_loss)(NEW, OLD, LABELS, 0.2)
    assert float(ract_loss) > float(contrastive_loss)


def test_a_hard_negative_count_above_the_batch_size_keeps_all_negatives():
    expected_loss, _ = compile_loss_and_gradient(compute_ract_loss)(NEW, OLD, LABELS, 0.2)
    compute_loss = jax.jit(functools.partial(compute_ract_loss, hard_negative_count=99))
    assert float(compute_loss(NEW, OLD, LABELS, 0.2)) == pytest.approx(float(expected_loss))


def test_a_batch_of_one_class_has_zero_loss_and_gradient():
    labels = np.zeros_like(LABELS)
    loss, gradient = compile_loss_and_gradient(compute_ract_loss)(NEW, OLD, labels, 0.05)
    assert float(loss) == pytest.approx(0, abs=1e-5)
    np.testing.assert_allclose(gradient, 0, atol=1e-5)


def test_ract_of_orthogonal_embeddings_has_its_closed_form():
    embeddings = np.eye(2, dtype=np.float32)
    loss = jax.jit(compute_ract_loss)(embeddings, embeddings, np.arange(2), 1.0)
    assert float(loss) == pytest.approx(np.log1p(2 / np.e))


def test_lce_penalizes_misaligned_centers_and_images_outside_their_boundary():
    loss = jax.jit(compute_lce_loss)(
        new_centers=np.array([[[5, 0]], [[2, 0]], [[7, 7]]], np.float32),
        old_centers=np.array([[[1, 0]], [[0, 1]], [[0, 0]]], np.float32),
        cosines=np.array([0.9, 0.2]),
        boundaries=np.array([0.5, 0.5]),
    )
    assert float(loss) == pytest.approx(50 + 0.15)


@pytest.mark.parametrize(
    ("kind", "expected_new_counts"),
    [("expansion", [1, 3, 10, 20]), ("open_data", [1, 2, 7, 14])],
)
def test_a_split_by_image_gives_the_old_model_30_percent_of_each_class(kind, expected_new_counts):
    classes = np.repeat(np.arange(4), [1, 3, 10, 20])
    old_mask, new_mask = split_images(classes, SplitSettings(kind))
    assert np.bincount(classes[old_mask]).tolist() == [1, 1, 3, 6]
    assert np.bincount(classes[new_mask]).tolist() == expected_new_counts


def test_the_open_class_split_has_the_published_class_counts():
    old_mask, new_mask = split_images(np.arange(81_313), SplitSettings("open_class"))
    assert old_mask.sum() == 24_393
    assert new_mask.sum() == 56_920
    assert not (old_mask & new_mask).any()
