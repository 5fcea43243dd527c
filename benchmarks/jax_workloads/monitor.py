"""The trainer's whole MoCo step, with or without the stability monitor."""

import functools
import timeit

import jax
import numpy as np

import retrieval_jax as rj
from moco_jax.monitor import bank
from retrieval_jax.base.mesh import Devices
from retrieval_jax.planning.plan import build_planned_steps
from retrieval_jax.training.task import initialize_state


def make_step_round(preset, image_count, monitor_enabled):
    """The kNN evaluation is too infrequent to show in a round, so a note reports its time."""
    overrides = {"plan.images": image_count, "monitor.enabled": monitor_enabled}
    config = rj.load_config(preset, overrides)
    rj.tune_process()
    (planned,) = build_planned_steps(config, Devices.from_runtime())
    train_step = planned.step
    state = initialize_state(planned.task, 0, planned.devices)
    rng = np.random.default_rng(0)
    batch = {
        name: rng.integers(256, size=array.shape).astype(array.dtype)
        for name, array in planned.abstract_arguments[1].items()
    }
    batch["names"][:, 0] = np.arange(config.batch_size)
    extras = {}

    def run_round():
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, batch))
        if monitor_enabled and not extras:  # In the warm-up round.
            seconds = min(
                timeit.repeat(functools.partial(bank.evaluate_knn, state), number=1, repeat=4)
            )
            extras["note"] = f"and {seconds:.2f} s every {config.monitor.every_steps} steps"
        return config.batch_size, extras

    return run_round
