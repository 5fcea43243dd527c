import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from landmark_jax.classifier import (
    CosineClassifier,
    apply_arcface_margin,
    compute_class_margins,
    compute_fixed_adacos_scale,
)
from landmark_jax.settings import ClassifierSettings, HeadSettings, LandmarkSettings
from landmark_jax.step import make_landmark_model
from retrieval_jax.base.mesh import Devices, create_global_mesh, make_batch_sharding
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.models.architectures import BACKBONES
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import jit_step

VARIANTS = {
    "fixed_adacos": ClassifierSettings(),
    "dynamic_adacos": ClassifierSettings(dynamic_scale=True),
    "cosface": ClassifierSettings(scale=30, margin=0.3, margin_kind="cosface"),
    "subcenter_arcface": ClassifierSettings(scale=30, margin=0.3, centres=3),
}


def normalize_vectors(vectors):
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def compute_reference_loss(centers, embeddings, labels, settings):
    """Evaluates the papers' formulas on one device, without padding."""
    cosines = jnp.einsum("bd,ckd->bck", normalize_vectors(embeddings), normalize_vectors(centers))
    cosines = cosines.max(axis=-1)
    is_target = np.eye(len(centers), dtype=bool)[labels]
    scale = settings.scale or math.sqrt(2) * math.log(len(centers) - 1)
    if settings.dynamic_scale:
        b_avg = jnp.where(is_target, 0, jnp.exp(scale * cosines)).sum(axis=1).mean()
        angle = jnp.minimum(math.pi / 4, jnp.median(jnp.arccos(cosines[is_target])))
        scale = jax.lax.stop_gradient(jnp.log(b_avg) / jnp.cos(angle))
    if settings.margin_kind == "arcface":
        margin_cosines = jnp.cos(jnp.arccos(cosines) + settings.margin)
    else:
        margin_cosines = cosines - settings.margin
    logits = scale * jnp.where(is_target, margin_cosines, cosines)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def compute_loss_and_gradients(classifier, centers, embeddings, labels):
    """Returns the mean loss, and its gradients with respect to the centers and the embeddings."""

    def compute_loss(centers, embeddings):
        margins = jnp.full(len(labels), classifier.settings.margin)
        return classifier(centers, embeddings, labels, margins).losses.mean()

    padding = np.ones((classifier.centers_shape[0] - len(centers), *centers.shape[1:]), np.float32)
    sharding = make_batch_sharding(classifier.mesh)
    centers = jax.device_put(np.vstack([centers, padding]), sharding)
    embeddings = jax.device_put(embeddings, sharding)
    return jax.jit(jax.value_and_grad(compute_loss, argnums=(0, 1)))(centers, embeddings)


@pytest.mark.parametrize(("class_count", "expected_scale"), [(81_313, 15.989), (203_094, 17.284)])
def test_fixed_adacos_scale_matches_the_paper(class_count, expected_scale):
    assert compute_fixed_adacos_scale(class_count) == pytest.approx(expected_scale, abs=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_sharded_classifier_matches_the_reference_loss_and_gradients(variant):
    settings = VARIANTS[variant]
    rng = np.random.default_rng(0)
    labels = rng.integers(101, size=16)
    centers = rng.standard_normal((101, settings.centres, 24), np.float32)
    embeddings = centers[labels, 0] + rng.standard_normal((16, 24), np.float32)
    classifier = CosineClassifier(
        settings, class_count=101, dimension=24, mesh=create_global_mesh()
    )
    loss, (center_gradients, embedding_gradients) = compute_loss_and_gradients(
        classifier, centers, embeddings, labels
    )
    reference = functools.partial(compute_reference_loss, labels=labels, settings=settings)
    expected_loss, expected_gradients = jax.jit(jax.value_and_grad(reference, argnums=(0, 1)))(
        centers, embeddings
    )
    assert center_gradients.addressable_shards[0].data.shape == (13, settings.centres, 24)
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
    np.testing.assert_allclose(np.asarray(center_gradients)[:101], expected_gradients[0], atol=2e-6)
    np.testing.assert_allclose(embedding_gradients, expected_gradients[1], atol=2e-6)
    assert not np.asarray(center_gradients)[101:].any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients_are_finite_and_nonzero_with_two_classes_and_extreme_cosines(variant):
    settings = VARIANTS[variant]
    centers = np.eye(2, 4, dtype=np.float32)[:, None].repeat(settings.centres, axis=1)
    embeddings = np.array([[1, 0, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, 0]], np.float32)
    mesh = Mesh(jax.devices()[:1], "batch")
    classifier = CosineClassifier(settings, class_count=2, dimension=4, mesh=mesh)
    _, gradients = compute_loss_and_gradients(classifier, centers, embeddings, np.zeros(4, int))
    center_gradients, embedding_gradients = jax.device_get(gradients)
    assert np.isfinite(center_gradients).all()
    assert np.isfinite(embedding_gradients).all()
    assert embedding_gradients[3, 0] < -0.1


def test_arcface_logit_increases_monotonically_with_the_cosine():
    logits = jax.jit(apply_arcface_margin)(np.linspace(-1, 1, 201), np.float32(0.5))
    assert (np.diff(logits) > 0).all()


def test_margins_decrease_with_class_size_and_are_the_midpoint_for_equal_sizes():
    settings = ClassifierSettings(margin=0.5, min_margin=0.05)
    margins = compute_class_margins(np.array([1, 16, 256]), settings)
    assert margins == pytest.approx([0.5, 0.2, 0.05])
    assert compute_class_margins(np.array([7, 7]), settings) == pytest.approx([0.275, 0.275])


def test_centers_their_momentum_and_the_logits_are_sharded_by_class():
    settings = LandmarkSettings(head=HeadSettings(width=16))
    devices = Devices.from_runtime()
    model = make_landmark_model(
        settings,
        architecture=BACKBONES["convnet"] | settings.head.architecture,
        preprocessing=Preprocessing(8, None),
        class_count=203_094,
        schedule=Schedule(batch_size=16, total_steps=9, warmup_steps=0, peak_learning_rate=0.1),
        devices=devices,
    )
    state = jax.eval_shape(model.init_state, jax.random.key(0), {})
    batch = {
        "pixels": np.zeros((16, 8, 8, 3), np.uint8),
        "label": np.zeros(16, np.int32),
        "weight": np.ones(16, np.float32),
        "margin": np.zeros(16, np.float32),
    }
    hlo = jit_step(model.train_step, state, devices).lower(state, batch).compile().as_text()
    hlo = re.sub(r"u8\[\d+\]", "", hlo)  # oneDNN's scratch buffers.
    shapes = re.findall(r"\w\[([\d,]+)\]", hlo)
    assert max(int(size) for shape in shapes for size in shape.split(",")) == 203_096 // 8
