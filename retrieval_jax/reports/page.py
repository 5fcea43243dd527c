"""Writes the training report: a self-contained HTML page about one or more workdirs."""

import io
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import RESULTS, WORKDIR
from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.base.paths import (
    PathLike,
    check_overwritable,
    has_json_format,
    list_directory,
    read_json,
    to_path,
    write_atomically,
)
from retrieval_jax.base.workdirs import DESCRIPTION_FILE, SAMPLES_FILE, list_stage_directories
from retrieval_jax.reports import charts
from retrieval_jax.reports.neighbors import GALLERY_SAMPLE_SIZE, search_example_queries
from retrieval_jax.reports.templates import is_generated_page, render_template, to_data_uri
from retrieval_jax.training.logs import read_metrics, stage_table

_logger = logging.getLogger(__name__)


def report(
    workdirs: PathLike | Sequence[PathLike], out: PathLike, simulations: Sequence[PathLike] = ()
) -> None:
    """Writes an HTML report with each run's curves, alerts, augmentations and example searches.

    Args:
      workdirs: One workdir, or several to compare.
      out: The path of the page.
      simulations: Files from `retrieval-jax refresh simulate --json`, whose curves are added.
        Such files directly inside a workdir are always included.

    Raises:
      UserError: If a path is not a workdir, if a file of `simulations` has no refresh curves, or
        if `out` exists and is not a page that retrieval-jax wrote.
    """
    output_path = check_overwritable(to_path(out), is_generated_page, "a report")
    if isinstance(workdirs, str | os.PathLike):
        workdirs = [workdirs]
    workdir_paths = [to_path(workdir) for workdir in workdirs]
    simulation_paths = []
    for workdir in workdir_paths:
        if not (workdir / DESCRIPTION_FILE).exists():
            raise UserError(
                f"{workdir} is not a workdir, as it has no {DESCRIPTION_FILE}; name a directory "
                "that a trainer wrote."
            )
        simulation_paths += [path for path in list_directory(workdir) if _is_simulation(path)]
    simulation_paths += [to_path(path) for path in simulations]

    refreshes = [_build_refresh_section(path) for path in simulation_paths]
    runs = [_build_run_section(workdir) for workdir in workdir_paths]
    page = render_template(
        "page.html",
        to_image_uri=_to_image_uri,
        runs=runs,
        curves=charts.plot_training_curves([(run["name"], run["log_rows"]) for run in runs]),
        refreshes=refreshes,
        gallery_sample_size=GALLERY_SAMPLE_SIZE,
    )
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(page)


def _build_run_section(workdir: Path) -> dict[str, Any]:
    """Returns the template's values for one run."""
    description = read_json(workdir / DESCRIPTION_FILE, WORKDIR)
    log_rows = read_metrics(workdir)
    stage_rows = stage_table(workdir)
    example_searches = []
    search_error = None
    try:
        example_searches = search_example_queries(workdir, description["locations"])
    except UserError as error:  # The images may be on another machine. The rest is still useful.
        search_error = str(error)
        _logger.warning("No neighbors are shown for %s: %s", workdir, search_error)
    return {
        "name": str(workdir),
        "trainer": description["trainer"],
        "config": flatten_dict(description["config"]),
        "log_rows": log_rows,
        "alerts": [row["alert"] for row in log_rows if "alert" in row],
        "stage_rows": stage_rows,
        "stage_columns": list(dict.fromkeys(name for row in stage_rows for name in row)),
        "gradients": charts.plot_gradient_heatmap(log_rows),
        "samples": _read_augmentation_samples(workdir),
        "example_searches": example_searches,
        "search_error": search_error,
    }


def _read_augmentation_samples(workdir: Path) -> bytes | None:
    """Returns the JPEG of augmented images from the last stage that has one, or from the run."""
    for directory in reversed([workdir, *list_stage_directories(workdir)]):
        if (directory / SAMPLES_FILE).exists():
            return (directory / SAMPLES_FILE).read_bytes()
    return None


def _is_simulation(path: Path) -> bool:
    is_results_file = path.suffix == ".json" and has_json_format(path, RESULTS)
    return is_results_file and "curves" in read_json(path, RESULTS)


def _build_refresh_section(path: Path) -> dict[str, Any]:
    """Returns the template's values for one simulated refresh."""
    results = read_json(path, RESULTS)
    if "curves" not in results:
        raise UserError(f"{path} has no refresh curves; name a file from refresh simulate --json.")
    return results | {"name": path.name, "chart": charts.plot_refresh_curves(results)}


def _to_image_uri(image: Figure | Image.Image | bytes) -> str:
    """Returns a data URI for a chart, an image, or the bytes of a JPEG file."""
    if isinstance(image, bytes):
        return to_data_uri(image)
    buffer = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(buffer, format="png", dpi=130)
        return to_data_uri(buffer.getvalue(), "png")
    image.save(buffer, "JPEG", quality=90)
    return to_data_uri(buffer.getvalue())
