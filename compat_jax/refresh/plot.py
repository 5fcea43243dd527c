"""Plots the curves of a simulation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import PathLike, check_overwritable, to_path, write_atomically
from retrieval_jax.reports import charts

# Stored in each plot's metadata. Only a file that has it may be overwritten.
_PLOT_SIGNATURE = "A refresh simulation by retrieval-jax"


def validate_plot_path(path: PathLike) -> Path:
    """Returns `path`, or raises UserError if a plot may not be written there."""
    file = to_path(path)
    if file.suffix.lower() not in (".png", ".svg"):
        raise UserError(f"{file} must end in .png or .svg; choose another name.")
    signature = _PLOT_SIGNATURE.encode()
    return check_overwritable(file, lambda _: signature in file.read_bytes(), "a plot")


def plot_refresh(results: Mapping[str, Any], path: PathLike | None = None) -> Figure:
    """Plots accuracy and negative flips along a simulated refresh.

    Args:
      results: the return value of `simulate`.
      path: a .png or .svg file to save the plot in.

    Returns:
      The Matplotlib figure.

    Raises:
      UserError: if `path` has another extension, or is an existing file other than such a plot.
    """
    figure = charts.plot_refresh_curves(results)
    if path is not None:
        with write_atomically(validate_plot_path(path)) as temporary_path:
            figure.savefig(temporary_path, dpi=120, metadata={"Description": _PLOT_SIGNATURE})
    return figure
