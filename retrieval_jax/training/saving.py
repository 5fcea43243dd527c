"""Decides when to save a checkpoint, and validates the state before saving it."""

import time
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp

from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.checkpoints.writer import CheckpointWriter
from retrieval_jax.encoders.checkpoints import describe_encoder
from retrieval_jax.training.logs import MetricsLog
from retrieval_jax.training.run import Run
from retrieval_jax.training.state import TrainState, split_state
from retrieval_jax.training.workdir import WorkdirLease


class CheckpointSaver:
    """Saves the train state of one run.

    Attributes:
      wait_seconds: the total time for which saving has blocked training.
    """

    def __init__(self, run: Run, lease: WorkdirLease, metrics_log: MetricsLog):
        self._run = run
        self._lease = lease
        self._metrics_log = metrics_log
        self._writer = CheckpointWriter(
            run.workdir, run.settings.keep_checkpoints, run.task.classes
        )
        self._last_saved_step = lease.completed_steps
        self._last_save_time = time.monotonic()
        self.wait_seconds = 0.0

    def is_due(self, step: int) -> bool:
        """Returns whether the step interval or the time interval has elapsed, on every host."""
        settings = self._run.settings
        if step % settings.checkpoint_every_steps == 0 or step == self._run.schedule.total_steps:
            return True
        if hosts.get_host_count() > 1 and step % settings.log_every_steps != 0:
            return False  # Reading the primary host's clock takes a collective operation.
        elapsed_seconds = time.monotonic() - self._last_save_time
        is_overdue = elapsed_seconds > 60 * settings.checkpoint_every_minutes
        return bool(hosts.gather_json(is_overdue)[0])

    def save_state(self, step: int, state: TrainState, decode_errors: Mapping[str, str]) -> None:
        """Starts saving `state`, unless `step` is already saved.

        Raises:
          UserError: the state is not finite, the workdir's lock was lost, or writing failed.
        """
        if step == self._last_saved_step:
            return
        run = self._run
        start_time = time.monotonic()
        # The weights can overflow while the loss is still finite, and must not be saved then.
        if not _is_state_finite(state):
            raise make_divergence_error(step, run.workdir)
        self._lease.check_lock()
        self._metrics_log.upload_files()
        meta = {
            **describe_encoder(run.task.extract_encoder(state)),
            **run.description,
            "examples": step * run.schedule.batch_size,
            "broken_images": dict(decode_errors),
        }
        self._writer.save_checkpoint(step, split_state(state), meta)
        self._last_saved_step = step
        self._last_save_time = time.monotonic()
        self.wait_seconds += self._last_save_time - start_time

    def close(self) -> None:
        self._writer.close()


def make_divergence_error(step: int, workdir: Path) -> UserError:
    """Returns the error for a loss or weights that are NaN or infinite at `step`."""
    return UserError(
        f"The loss or the weights stopped being finite by step {step}; any checkpoint in "
        f"{workdir} is from before that. Lower the learning rate, or set optimizer.clip_norm."
    )


@jax.jit
def _is_state_finite(state: TrainState) -> jax.Array:
    # NaN and infinity propagate through a sum, which compiles much faster than elementwise tests.
    sums = [array.sum(dtype=jnp.float32) for array in jax.tree.leaves(state)]
    return jnp.isfinite(jnp.array(sums)).all()
