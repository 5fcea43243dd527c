"""The train step of MoCo v3 (the paper's Algorithm 1), and of other objectives on two views."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

from moco_jax.chunks import BatchChunker
from moco_jax.momentum import compute_ema, compute_momentum
from moco_jax.objectives.base import Objective
from moco_jax.objectives.builtin import make_objective
from moco_jax.settings import MocoSettings
from retrieval_jax.base.mesh import Devices
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.models.architectures import Architecture
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import Mode
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.training.optimizers import Mask, make_optimizer, stop_frozen_gradients
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import Metrics, TrainState, replace_arrays


class EncodedViews(NamedTuple):
    """The result of f_q or f_k on both views.

    Attributes:
      outputs: [B, 2, C], the queries or the keys.
      features: [B, 2, D], the backbone's outputs.
      batch_stats: The updated batch norm statistics of each module.
    """

    outputs: Array
    features: Array
    batch_stats: Any


class StepOutputs(NamedTuple):
    """Intermediate values of a train step, for the stability monitor. Arrays are [B, 2, ...]."""

    features: Array
    queries: Array
    keys: Array
    gradients: Any


@dataclass(frozen=True)
class Moco:
    """The paper's online encoder f_q and momentum encoder f_k, and their update.

    f_q is backbone + projector + predictor, with its variables in `TrainState.params` and
    `TrainState.batch_stats`. f_k is backbone + projector, with its variables in `TrainState.extra`.

    Attributes:
      modules: "encoder" (the backbone), "projector" and optionally "predictor", in that order.
      objective: Provides the heads and the loss.
      schedule: The learning rate and the length of the run.
      optimizer: Updates f_q.
      frozen_mask: Marks the parameters that get neither gradients nor weight decay.
      mode: The training mode of all modules.
      image_size: The side of a view, in pixels.
      normalize_pixels: Maps uint8 pixels to the backbone's input.
      chunker: Splits the batch for the backbone.
    """

    modules: Mapping[str, nn.Module]
    objective: Objective
    schedule: Schedule
    optimizer: optax.GradientTransformation
    frozen_mask: Mask
    mode: Mode
    image_size: int
    normalize_pixels: Callable[[Array], Array]
    chunker: BatchChunker

    def train_step(
        self, state: TrainState, views: Array
    ) -> tuple[TrainState, Metrics, StepOutputs]:
        """Performs one update on `views` [B, 2, H, W, 3], the paper's x1 and x2."""
        metrics = {"learning_rate": self.schedule.compute_learning_rate(state.step)}

        # f_k = m * f_k + (1 - m) * f_q;  k1, k2 = f_k(x1), f_k(x2)
        # The EMA precedes the forward pass, as in the official code.
        keys = None
        extra = state.extra
        if self.objective.uses_momentum:
            m = self._get_momentum(state.step)
            key_params = compute_ema(extra["params"], _drop_predictor(state.params), m)
            # f_k runs in training mode, with separate batch statistics.
            keys, _, key_batch_stats = self.encode_views(key_params, extra["batch_stats"], views)
            extra = extra | {"params": key_params, "batch_stats": key_batch_stats}
            metrics["momentum"] = m

        # q1, q2 = f_q(x1), f_q(x2);  loss = ctr(q1, k2) + ctr(q2, k1);  loss.backward()
        compute_gradients = jax.value_and_grad(self.compute_loss, has_aux=True)
        (loss, online), gradients = compute_gradients(state.params, state, views, keys)
        metrics["loss"] = loss

        # update(f_q)
        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)

        new_state = TrainState(state.step + 1, params, online.batch_stats, optimizer_state, extra)
        outputs = StepOutputs(
            features=online.features,
            queries=online.outputs,
            keys=online.outputs if keys is None else keys,
            gradients=gradients,
        )
        return new_state, metrics, outputs

    def compute_loss(
        self, params: Any, state: TrainState, views: Array, keys: Array | None
    ) -> tuple[Array, EncodedViews]:
        """Computes the symmetrized loss. Without `keys` [B, 2, C], the queries are the keys."""
        params = self.objective.held(params, state.step / self.schedule.total_steps)
        params = stop_frozen_gradients(params, self.frozen_mask)
        online = self.encode_views(params, state.batch_stats, views)
        q = online.outputs
        k = q if keys is None else keys
        loss = self.objective.loss(q[:, 0], k[:, 1]) + self.objective.loss(q[:, 1], k[:, 0])
        return loss, online

    def encode_views(self, params: Any, batch_stats: Any, views: Array) -> EncodedViews:
        """Applies f_q, or f_k if `params` has no predictor, to both views in one pass.

        Only the backbone is chunked, so the batch norm of the heads covers the whole batch.
        """

        def apply_module(name: str, x: Array) -> tuple[Array, Any]:
            variables = {"params": params[name], "batch_stats": batch_stats[name]}
            rows = x.reshape(-1, *x.shape[2:])
            result: Any = self.modules[name].apply(
                variables, rows, self.mode, mutable="batch_stats"
            )
            outputs, new_variables = result
            return outputs.reshape(len(x), 2, -1), new_variables.get("batch_stats", {})

        def apply_backbone(pixels: Array) -> tuple[Array, Any]:
            return apply_module("encoder", self.normalize_pixels(pixels))

        new_batch_stats = {}
        features, new_batch_stats["encoder"] = self.chunker.map_batch(apply_backbone, views)
        outputs, new_batch_stats["projector"] = apply_module("projector", features)
        if "predictor" in params:
            outputs, new_batch_stats["predictor"] = apply_module("predictor", outputs)
        return EncodedViews(outputs, features, new_batch_stats)

    def init_state(self, key: Array, pretrained_arrays: Mapping[str, Any]) -> TrainState:
        """Initializes f_q at random or from `pretrained_arrays`, and f_k as a copy of it."""
        x: Any = jnp.zeros((1, self.image_size, self.image_size, 3))
        variables: Any = {"params": {}, "batch_stats": {}}
        for index, (name, module) in enumerate(self.modules.items()):
            x, module_variables = module.init_with_output(jax.random.fold_in(key, index), x, Mode())
            for collection in variables:
                variables[collection][name] = module_variables.get(collection, {})
        variables = replace_arrays(variables, pretrained_arrays)

        key_variables = {}
        if self.objective.uses_momentum:
            key_variables = {name: _drop_predictor(tree) for name, tree in variables.items()}
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=variables["params"],
            batch_stats=variables["batch_stats"],
            optimizer=self.optimizer.init(variables["params"]),
            extra=key_variables,
        )

    def _get_momentum(self, step: Array) -> Array:
        settings = self.objective.settings
        progress = step / self.schedule.total_steps
        if settings.constant_momentum:
            progress = jnp.zeros_like(progress)
        return compute_momentum(settings.momentum, progress)


def make_moco(
    settings: MocoSettings,
    architecture: Architecture,
    preprocessing: Preprocessing,
    schedule: Schedule,
    devices: Devices,
    chunk_size: int | None = None,
) -> Moco:
    """Builds the modules and the optimizer that `settings` describe."""
    objective = make_objective(settings.moco, is_vit=architecture["family"] == "vit")
    modules = {"encoder": build_network(architecture), "projector": objective.projector()}
    predictor = objective.predictor()
    if predictor is not None:
        modules["predictor"] = predictor

    frozen_layers = set()
    if architecture.get("positions") != "learned":
        frozen_layers.add("pos_embed")
    if settings.moco.freeze_patches and architecture.get("stem") == "patches":
        frozen_layers.add("patch_embed")

    def compute_frozen_mask(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: path[1].key in frozen_layers, params)

    numerics = Numerics.from_devices(settings.precision, devices)
    return Moco(
        modules=modules,
        objective=objective,
        schedule=schedule,
        optimizer=make_optimizer(
            settings.optimizer, schedule.compute_learning_rate, compute_frozen_mask
        ),
        frozen_mask=compute_frozen_mask,
        mode=Mode(numerics, train=True, views=2, remat=settings.model.remat),
        image_size=preprocessing.size,
        normalize_pixels=preprocessing.normalize_pixels,
        chunker=BatchChunker(chunk_size, devices.mesh),
    )


def _drop_predictor(tree: dict[str, Any]) -> dict[str, Any]:
    return {name: subtree for name, subtree in tree.items() if name != "predictor"}
