"""Training steps and inference. They need only JAX, Flax and Optax."""

import jax
import numpy as np
from flax import traverse_util

from benchmarks.constants import (
    LANDMARK_DIMENSION,
    LANDMARK_LEARNING_RATE,
    MOCO_MODELS,
    STEPS_PER_ROUND,
)
from compat_jax.losses import compute_ract_loss
from landmark_jax.settings import HeadSettings, LandmarkSettings
from landmark_jax.step import AuxiliaryLoss, make_landmark_model
from moco_jax.settings import MocoSettings, ObjectiveSettings
from moco_jax.step import make_moco
from retrieval_jax.base.accelerators import get_peak_teraflops
from retrieval_jax.base.mesh import Devices, make_batch_sharding
from retrieval_jax.base.process import tune_process
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.models.architectures import BACKBONES, make_vit_architecture
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import Mode
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.training.flops import count_flops
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import infer_shardings, jit_step

_RNG = np.random.default_rng(0)
tune_process()  # The trainers and commands also call it before JAX first computes.


def make_moco_round(model, batch_size, chunk_size=None):
    sizes = MOCO_MODELS[model]
    objective = ObjectiveSettings(hidden_width=sizes.hidden_width, output_width=sizes.output_width)
    if sizes.patch_size:
        architecture = make_vit_architecture(
            sizes.width, sizes.depth, sizes.heads, sizes.patch_size, stem="patches"
        )
    else:
        architecture = BACKBONES[model]
    moco = make_moco(
        MocoSettings(moco=objective),
        architecture,
        Preprocessing(sizes.image_size, 1.0),
        Schedule(batch_size, total_steps=1000, warmup_steps=0, peak_learning_rate=1e-4),
        Devices.from_runtime(),
        chunk_size,
    )
    views = _make_random_pixels(batch_size, 2, sizes.image_size, sizes.image_size)
    return _make_training_round(moco, views, batch_size)


def make_landmark_round(model, image_size, class_count, batch_size, compatible=False):
    settings = LandmarkSettings(head=HeadSettings(width=LANDMARK_DIMENSION))
    architecture = BACKBONES[model] | settings.head.architecture
    preprocessing = Preprocessing(image_size, None)
    schedule = Schedule(
        batch_size, total_steps=1000, warmup_steps=0, peak_learning_rate=LANDMARK_LEARNING_RATE
    )
    landmark_model = make_landmark_model(
        settings,
        architecture,
        preprocessing,
        class_count,
        schedule,
        Devices.from_runtime(),
        auxiliary_loss=_make_ract_loss(architecture, preprocessing) if compatible else None,
    )
    batch = {
        "pixels": _make_random_pixels(batch_size, image_size, image_size),
        "label": _RNG.integers(class_count, size=batch_size, dtype=np.int32),
        "weight": np.ones(batch_size, np.float32),
        "margin": np.zeros(batch_size, np.float32),
    }
    return _make_training_round(landmark_model, batch, batch_size)


def make_inference_round(model, image_size, batch_size):
    encoder = _make_random_encoder(BACKBONES[model], Preprocessing(image_size, None))
    embed = encoder.get_jitted_function(_get_default_numerics())
    pixels = _make_random_pixels(batch_size, image_size, image_size)
    pixels = jax.device_put(pixels, make_batch_sharding(Devices.from_runtime().mesh))
    extras = _describe_flops(embed.trace(encoder.weights, pixels), batch_size)

    def run_round():
        jax.block_until_ready([embed(encoder.weights, pixels) for _ in range(STEPS_PER_ROUND)])
        return STEPS_PER_ROUND * batch_size, extras

    return run_round


def _make_ract_loss(architecture, preprocessing):
    old_encoder = _make_random_encoder(architecture, preprocessing)
    embed_old = old_encoder.get_embed_function(_get_default_numerics())

    def compute_terms(old_weights, _, new_embeddings, batch):
        old_embeddings = embed_old(old_weights, batch["pixels"])
        return {"ract": compute_ract_loss(new_embeddings, old_embeddings, batch["label"], 0.05)}

    return AuxiliaryLoss(compute_terms, old_encoder.weights)


def _make_random_encoder(architecture, preprocessing):
    images = np.zeros((1, preprocessing.size, preprocessing.size, 3), np.float32)
    init = jax.jit(build_network(architecture).init, static_argnums=2)
    weights = traverse_util.flatten_dict(init(jax.random.key(0), images, Mode()), sep="/")
    return Encoder(architecture, preprocessing, weights)


def _get_default_numerics():
    return Numerics.from_precision("auto", jax.default_backend())


def _make_training_round(model, batch, batch_size):
    devices = Devices.from_runtime()
    state = jax.jit(model.init_state)(jax.random.key(0), {})
    state = jax.device_put(state, infer_shardings(state, devices))
    batch = jax.device_put(batch, make_batch_sharding(devices.mesh))
    train_step = jit_step(lambda state, batch: model.train_step(state, batch)[:2], state, devices)
    extras = _describe_flops(train_step.trace(state, batch), batch_size)

    def run_round():
        nonlocal state
        for _ in range(STEPS_PER_ROUND):
            state, metrics = train_step(state, batch)
        if not np.isfinite(metrics["loss"]):  # This also waits for the device.
            raise SystemExit(f"The loss is {metrics['loss']}.")
        return STEPS_PER_ROUND * batch_size, extras

    return run_round


def _describe_flops(traced, batch_size):
    device_teraflops = get_peak_teraflops(jax.devices()[0].device_kind)
    return {
        "flops_per_item": count_flops(traced.jaxpr) / batch_size,
        "peak_teraflops": device_teraflops * jax.device_count() if device_teraflops else None,
    }


def _make_random_pixels(*shape):
    return _RNG.integers(256, size=(*shape, 3), dtype=np.uint8)
