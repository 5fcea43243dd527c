"""Detects gradient spikes, accuracy dips and collapse. Its only state is the metrics log."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moco_jax.monitor.step_metrics import MATCH_SAMPLE_SIZE, MAX_GRADIENT_PREFIX
from retrieval_jax.training.schedules import Schedule

_KNN_ACCURACY = "monitor/knn_accuracy"
_BASELINE_ROW_COUNT = 8
_MIN_ROW_COUNT = 3
_SPIKE_RATIO = 10  # Of a layer's largest gradient to its median over the baseline rows.
_MIN_DIP_FRACTION = 0.1
_MIN_DIP_STANDARD_ERRORS = 4
# Backbone features share a large mean even in a stable run, so their threshold is lower.
_MIN_SPREADS = {"feature": 0.02, "output": 0.1}
_MAX_CHANCE_LOSS_FRACTION = 0.995
_MIN_STEPS_BEFORE_LOSS_CHECK = 50
LogRows = Sequence[Mapping[str, Any]]
MetricsByStep = Mapping[int, Mapping[str, float]]


class Alert(NamedTuple):
    step: int
    message: str


def detect_alerts(
    metrics_by_step: MetricsByStep, log_rows: LogRows, schedule: Schedule
) -> list[Alert]:
    """Returns the alerts that begin in the latest logging interval.

    Args:
      metrics_by_step: The metrics of each step in that interval.
      log_rows: The metrics log, up to the row that aggregates those steps.
      schedule: The run's schedule.
    """
    train_rows = [row for row in log_rows if "loss" in row]
    knn_rows = [row for row in log_rows if _KNN_ACCURACY in row]
    interval_start = train_rows[-2]["step"] if len(train_rows) > 1 else 0
    alerts = [
        _detect_spike(metrics_by_step, train_rows[:-1]),
        _detect_collapse(train_rows, schedule.warmup_steps),
    ]
    if not knn_rows:
        query_count = min(schedule.batch_size, MATCH_SAMPLE_SIZE)
        alerts.append(
            _detect_dip(train_rows, "match_accuracy", "positive-match accuracy", query_count)
        )
    elif knn_rows[-1]["step"] >= interval_start:
        query_count = knn_rows[-1]["monitor/queries"]
        alerts.append(_detect_dip(knn_rows, _KNN_ACCURACY, "kNN accuracy", query_count))
    return [alert for alert in alerts if alert is not None]


def _detect_spike(metrics_by_step: MetricsByStep, previous_rows: LogRows) -> Alert | None:
    """Reports the first step at which a layer's largest gradient far exceeds its median."""
    if len(previous_rows) < _MIN_ROW_COUNT:
        return None
    baseline_rows = previous_rows[-_BASELINE_ROW_COUNT:]
    medians = {
        key: statistics.median(row[key] for row in baseline_rows)
        for key in previous_rows[-1]
        if key.startswith(MAX_GRADIENT_PREFIX)
    }
    for step, metrics in metrics_by_step.items():
        ratio, key = max((metrics[key] / median, key) for key, median in medians.items() if median)
        if ratio > _SPIKE_RATIO:
            return Alert(
                step,
                f"Gradient spike at step {step} in {key.removeprefix(MAX_GRADIENT_PREFIX)}: "
                f"{ratio:.0f} times the median of its largest gradient. Spikes reduce accuracy; "
                "lower the learning rate, or set moco.freeze_patches.",
            )
    return None


def _detect_dip(rows: LogRows, key: str, metric_name: str, query_count: int) -> Alert | None:
    """Reports a drop of the accuracy `key` if it begins in the last row."""
    baseline = _find_dip_baseline(rows, key, query_count)
    if not baseline or _find_dip_baseline(rows[:-1], key, query_count):
        return None
    step = rows[-1]["step"]
    return Alert(
        step,
        f"Dip at step {step}: {metric_name} fell from {baseline:.3f} to {rows[-1][key]:.3f}. The "
        "run may recover and still end with a lower accuracy; lower the learning rate.",
    )


def _find_dip_baseline(rows: LogRows, key: str, query_count: int) -> float | None:
    """Returns the recent accuracy if the last row is below it by more than sampling noise."""
    previous_values = [row[key] for row in rows[-1 - _BASELINE_ROW_COUNT : -1]]
    if len(previous_values) < _MIN_ROW_COUNT:
        return None
    baseline = statistics.mean(sorted(previous_values)[-_MIN_ROW_COUNT:])
    standard_error = math.sqrt(baseline * (1 - baseline) / query_count)
    min_drop = max(_MIN_DIP_FRACTION * baseline, _MIN_DIP_STANDARD_ERRORS * standard_error)
    return baseline if baseline - rows[-1][key] > min_drop else None


def _detect_collapse(rows: LogRows, warmup_steps: float) -> Alert | None:
    """Reports a collapse once, when it has lasted for `_MIN_ROW_COUNT` rows."""
    if not _has_collapsed(rows, warmup_steps) or _has_collapsed(rows[:-1], warmup_steps):
        return None
    step = rows[-1]["step"]
    return Alert(
        step,
        f"Collapse by step {step}: {_describe_collapse(rows[-1], warmup_steps)}. Restart with a "
        "lower learning rate, or with the predictor and the momentum encoder.",
    )


def _has_collapsed(rows: LogRows, warmup_steps: float) -> bool:
    if len(rows) <= _MIN_ROW_COUNT:
        return False
    return all(_describe_collapse(row, warmup_steps) for row in rows[-_MIN_ROW_COUNT:])


def _describe_collapse(row: Mapping[str, Any], warmup_steps: float) -> str | None:
    """Returns the symptom of collapse that `row` shows, if any."""
    for vector_name, min_spread in _MIN_SPREADS.items():
        spread = row[f"{vector_name}_spread"]
        if spread < min_spread:
            return f"all images have nearly identical {vector_name}s (spread {spread:.4f})"
    is_past_warmup = row["step"] > max(warmup_steps, _MIN_STEPS_BEFORE_LOSS_CHECK)
    max_loss = _MAX_CHANCE_LOSS_FRACTION * row.get("chance_loss", math.inf)
    if is_past_warmup and row["loss"] > max_loss:
        return f"the loss is at its chance level ({row['loss']:.3f})"
    return None
