"""Tracks training progress: the progress bar, throughput, and aggregated step metrics."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from retrieval_jax.base.accelerators import get_peak_teraflops
from retrieval_jax.training.run import Run
from retrieval_jax.training.state import Metrics

_MAX_STEPS_IN_FLIGHT = 2
_log = logging.getLogger(__name__)


class ProgressReport(NamedTuple):
    """The metrics of a range of steps: aggregated with their throughput, and for each step."""

    metrics: dict[str, float]
    metrics_by_step: dict[int, dict[str, float]]


class ProgressTracker:
    """Buffers each step's metrics on the devices until they are logged."""

    def __init__(self, run: Run, completed_steps: int, flops_per_step: float):
        self._schedule = run.schedule
        self._device_count = run.devices.mesh.size
        self._flops_per_step = flops_per_step
        self._peak_teraflops = get_peak_teraflops(jax.local_devices()[0].device_kind)
        self._progress_bar = tqdm(
            initial=completed_steps,
            total=run.schedule.total_steps,
            disable=None,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}",
        )
        self._buffered_metrics: list[Metrics] = []
        self._start_time = time.perf_counter()
        self._previous_input_wait_seconds = 0.0
        self._previous_save_wait_seconds = 0.0

    def record_step(self, metrics: Metrics) -> None:
        """Records a step that was just dispatched, without any transfer to the host."""
        self._buffered_metrics.append(metrics)
        if len(self._buffered_metrics) > _MAX_STEPS_IN_FLIGHT:
            # The devices still have steps queued. Running further ahead would only accumulate
            # batches in their memory.
            self._buffered_metrics[-1 - _MAX_STEPS_IN_FLIGHT]["loss"].block_until_ready()
        self._progress_bar.update()

    def flush_steps(
        self, step: int, input_wait_seconds: float, save_wait_seconds: float
    ) -> ProgressReport:
        """Waits for the steps since the last call, and displays and returns their metrics.

        Args:
          step: the number of the last recorded step.
          input_wait_seconds: the cumulative time spent waiting for input.
          save_wait_seconds: the cumulative time spent waiting for checkpoint saves.
        """
        step_metrics = jax.device_get(self._buffered_metrics)
        self._buffered_metrics = []
        end_time = time.perf_counter()
        seconds = end_time - self._start_time
        step_count = len(step_metrics)
        input_wait = input_wait_seconds - self._previous_input_wait_seconds
        save_wait = save_wait_seconds - self._previous_save_wait_seconds
        self._start_time = end_time
        self._previous_input_wait_seconds = input_wait_seconds
        self._previous_save_wait_seconds = save_wait_seconds

        metrics = _aggregate_metrics(step_metrics)
        metrics["images_per_second"] = step_count * self._schedule.batch_size / seconds
        metrics["teraflops"] = step_count * self._flops_per_step / seconds / 1e12
        metrics["input_wait_share"] = input_wait / seconds
        metrics["save_wait_share"] = save_wait / seconds
        if self._peak_teraflops:
            total_peak_teraflops = self._peak_teraflops * self._device_count
            metrics["peak_share"] = metrics["teraflops"] / total_peak_teraflops
        self._display_metrics(step, metrics, seconds_per_step=seconds / step_count)
        return ProgressReport(metrics, dict(enumerate(step_metrics, start=step + 1 - step_count)))

    def reset_timer(self) -> None:
        """Excludes the time since the last `flush_steps` from the throughput."""
        self._start_time = time.perf_counter()

    def close(self) -> None:
        self._progress_bar.close()

    def _display_metrics(
        self, step: int, metrics: Mapping[str, float], seconds_per_step: float
    ) -> None:
        summary = f"{metrics['images_per_second']:,.1f} images/s, loss {metrics['loss']:.4f}"
        if "chance_loss" in metrics:
            summary += f" (chance {metrics['chance_loss']:.4f})"
        if "peak_share" in metrics:
            summary += f", {metrics['peak_share']:.0%} of peak"
        self._progress_bar.set_postfix_str(summary)
        if self._progress_bar.disable:  # The output is not a terminal, so log lines instead.
            total_steps = self._schedule.total_steps
            remaining_time = tqdm.format_interval((total_steps - step) * seconds_per_step)
            _log.info("Step %d/%d, %s left, %s", step, total_steps, remaining_time, summary)


def _aggregate_metrics(step_metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns each metric's mean over the steps, or its maximum if its name starts with "max_"."""
    aggregated = {}
    for name in step_metrics[0]:
        values = np.array([metrics[name] for metrics in step_metrics])
        aggregated[name] = float(values.max() if name.startswith("max_") else values.mean())
    return aggregated
