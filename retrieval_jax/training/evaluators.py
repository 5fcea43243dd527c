"""Schedules the evaluations between training steps, and early stopping."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from retrieval_jax.base import hosts
from retrieval_jax.training.logs import MetricsLog
from retrieval_jax.training.state import TrainState

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    """An evaluation that runs when training ends, and optionally before that.

    Attributes:
      name: the prefix of its metrics, which are logged as "name/metric".
      compute_metrics: evaluates a state.
      every_steps: the interval at which it also runs during training.
      at_start: whether it also runs before the first step.
      quiet: whether its console message is at level DEBUG instead of INFO.
      should_stop: the early-stopping rule, given the metrics of all its evaluations so far.
    """

    name: str
    compute_metrics: Callable[[TrainState], Mapping[str, float]]
    every_steps: int | None = None
    at_start: bool = False
    quiet: bool = False
    should_stop: Callable[[Sequence[Mapping[str, float]]], bool] = lambda _: False

    def is_due(self, step: int) -> bool:
        if step == 0:
            return self.at_start
        return bool(self.every_steps and step % self.every_steps == 0)


class EvaluationScheduler:
    """Runs each evaluator when it is due.

    The metrics log is its only persistent state, so a resumed run makes the same decisions as an
    uninterrupted one.
    """

    def __init__(self, evaluators: Sequence[Evaluator], total_steps: int, metrics_log: MetricsLog):
        self._evaluators = evaluators
        self._total_steps = total_steps
        self._metrics_log = metrics_log
        self._histories = {
            evaluator.name: _extract_history(evaluator.name, metrics_log.rows)
            for evaluator in evaluators
        }

    def is_training_finished(self, step: int) -> bool:
        """Returns whether `step` is the last step, or an evaluator stops training early."""
        return step >= self._total_steps or any(
            evaluator.should_stop(list(self._histories[evaluator.name].values()))
            for evaluator in self._evaluators
        )

    def list_pending(self, step: int) -> list[Evaluator]:
        """Returns the evaluators that are due at `step` and have not yet run at it."""
        is_finished = self.is_training_finished(step)
        return [
            evaluator
            for evaluator in self._evaluators
            if (is_finished or evaluator.is_due(step))
            and step not in self._histories[evaluator.name]
        ]

    def run_pending(self, step: int, state: TrainState) -> None:
        # An evaluator that stops training makes all the others due.
        while pending := self.list_pending(step):
            self._run_evaluator(pending[0], step, state)

    def _run_evaluator(self, evaluator: Evaluator, step: int, state: TrainState) -> None:
        # Hosts may round differently. All use the primary host's values, to stop at the same step.
        metrics = hosts.gather_json(evaluator.compute_metrics(state))[0]
        self._histories[evaluator.name][step] = metrics
        if metrics:
            row = {f"{evaluator.name}/{name}": value for name, value in metrics.items()}
            self._metrics_log.write_metrics(step, row)
        summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        level = logging.DEBUG if evaluator.quiet else logging.INFO
        _log.log(level, "Step %d, %s: %s", step, evaluator.name, summary)


def _extract_history(
    evaluator_name: str, rows: Sequence[Mapping[str, Any]]
) -> dict[int, Mapping[str, float]]:
    """Returns one evaluator's logged metrics by step."""
    prefix = f"{evaluator_name}/"
    history: dict[int, Mapping[str, float]] = {}
    for row in rows:
        metrics = {
            key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)
        }
        if metrics:
            history[row["step"]] = metrics
    return history
