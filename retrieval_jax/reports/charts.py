"""The charts of the training report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

LogRows = Sequence[Mapping[str, Any]]
_MAX_GRADIENT_PREFIX = "max_gradient."
_PLOTTED_METRICS = (
    "loss",
    "eval/map@100",
    "eval/knn_accuracy",
    "monitor/knn_accuracy",
    "match_accuracy",
    "feature_spread",
    "accuracy",
    "compatibility_loss",
    "validation/loss",
    "validation/accuracy",
    "validation/top1",
    "held_out/map@100",
    "learning_rate",
    "images_per_second",
    "peak_share",
)
_COLUMN_COUNT = 3
# Name prefixes, from the input to the heads. All other layers precede these.
_LAYER_ORDER = ("blocks", "layer", "conv_head", "bn2", "norm", "projector", "predictor")


def plot_training_curves(runs: Sequence[tuple[str, LogRows]]) -> Figure | None:
    """Plots one panel per logged metric, with a line for each (name, log rows) of `runs`."""
    logged_keys = {key for _, log_rows in runs for row in log_rows for key in row}
    metric_names = [name for name in _PLOTTED_METRICS if name in logged_keys]
    if not metric_names:
        return None
    row_count = math.ceil(len(metric_names) / _COLUMN_COUNT)
    figure = Figure(figsize=(11, 2.4 * row_count + 0.4), layout="constrained")
    legend_lines = {}
    for panel_number, metric_name in enumerate(metric_names, start=1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, panel_number, title=metric_name)
        axes.spines[["top", "right"]].set_visible(False)
        for run_index, (_, log_rows) in enumerate(runs):
            color = f"C{run_index}"
            steps, values = _extract_series(log_rows, metric_name)
            style = ".-" if len(steps) < 30 else "-"
            (legend_lines[run_index],) = axes.plot(steps, values, style, color=color)
            if metric_name == "loss":
                steps, values = _extract_series(log_rows, "chance_loss")
                axes.plot(steps, values, ":", color=color)
    labels = [name.replace("$", r"\$") for name, _ in runs]  # "$" would start a formula.
    figure.legend(
        legend_lines.values(), labels, loc="outside upper left", ncols=_COLUMN_COUNT, frameon=False
    )
    return figure


def plot_gradient_heatmap(log_rows: LogRows) -> Figure | None:
    """Plots each layer's largest gradient relative to its median, so that spikes stand out."""
    rows = [row for row in log_rows if any(key.startswith(_MAX_GRADIENT_PREFIX) for key in row)]
    if not rows:
        return None
    keys = [key for key in rows[0] if key.startswith(_MAX_GRADIENT_PREFIX)]
    keys = [key for key in keys if any(row[key] for row in rows)]  # A frozen layer's are all 0.
    if not keys:
        return None
    keys.sort(key=_get_layer_sort_key)
    gradients = np.array([[row[key] for row in rows] for key in keys])
    ratios = gradients / np.maximum(np.median(gradients, axis=1, keepdims=True), 1e-30)
    step_edges = [0, *(row["step"] for row in rows)]

    figure = Figure(figsize=(11, 1 + 0.2 * len(keys)), layout="constrained")
    axes = figure.subplots()
    heatmap = axes.pcolormesh(
        step_edges, range(len(keys) + 1), ratios.clip(1), norm=LogNorm(1, 30), cmap="Reds"
    )
    layer_names = [key.removeprefix(_MAX_GRADIENT_PREFIX) for key in keys]
    axes.set_yticks(np.arange(len(keys)) + 0.5, layer_names)
    axes.set_xlabel("Step")
    figure.colorbar(heatmap, label="Ratio to the median")
    return figure


def plot_refresh_curves(results: Mapping[str, Any]) -> Figure:
    """Plots mAP and NFR along a simulated refresh. Successive upgrades run from left to right."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    upgrades = [results, *results.get("later", [])]
    for axes, metric_name in zip(figure.subplots(1, 2), ("map@100", "nfr@1"), strict=True):
        for upgrade_index, upgrade in enumerate(upgrades):
            _plot_upgrade(axes, upgrade, upgrade_index, metric_name)
        axes.set(xlabel="Fraction of the gallery refreshed", ylabel=metric_name)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right upper", frameon=False)
    return figure


def _plot_upgrade(
    axes: Axes, upgrade: Mapping[str, Any], upgrade_index: int, metric_name: str
) -> None:
    """Plots the hot refresh in each order, a cold refresh and no refresh."""

    def plot_line(label: str, fractions: list[float], values: list[float], style: str) -> None:
        positions = [upgrade_index + fraction for fraction in fractions]
        legend_label = label if upgrade_index == 0 else None
        axes.plot(positions, values, style, markersize=3, label=legend_label)

    axes.set_prop_cycle(None)  # Each order has the same color in every upgrade.
    for order, curve in upgrade["curves"].items():
        fractions = [point["fraction"] for point in curve]
        plot_line(f"hot, {order}", fractions, [point[metric_name] for point in curve], "o-")
    old_value = upgrade["old_to_old"].get(metric_name, 0)
    new_value = upgrade["new_to_new"][metric_name]
    plot_line("cold refresh", [0, 1, 1], [old_value, old_value, new_value], "k--")
    plot_line("no refresh", [0, 1], [old_value, old_value], "k:")


def _extract_series(log_rows: LogRows, metric_name: str) -> tuple[list[int], list[float]]:
    """Returns a metric's steps and values. Steps are cumulative over the stages."""
    steps = []
    values = []
    step_offset = 0
    previous_row = None
    for row in log_rows:
        if previous_row is not None and previous_row.get("stage") != row.get("stage"):
            step_offset += previous_row["step"]
        if metric_name in row:
            steps.append(step_offset + row["step"])
            values.append(row[metric_name])
        previous_row = row
    return steps, values


def _get_layer_sort_key(key: str) -> tuple[int, list[int]]:
    """Orders layers from the input to the heads, with blocks.2 before blocks.10."""
    name = key.removeprefix(_MAX_GRADIENT_PREFIX)
    group = next((i for i, prefix in enumerate(_LAYER_ORDER) if name.startswith(prefix)), -1)
    components = name.removeprefix("layer").split(".")
    return group, [int(component) for component in components if component.isdecimal()]
