"""Writes a run's metrics as JSON lines and TensorBoard events, and reads them back."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from retrieval_jax.base.paths import PathLike, copy_file, is_bucket_path, to_path, write_atomically
from retrieval_jax.base.workdirs import METRICS_FILE, TENSORBOARD_DIRECTORY, list_stage_directories

START_STAGE = "start"  # Stored: the `stage` of the rows that evaluate a staged run's `init`.
_UPLOAD_INTERVAL_SECONDS = 60


class MetricsLog:
    """The metrics of one workdir. Every host keeps `rows`; only the primary host stores them.

    Objects in a bucket cannot be appended to, so there the files are written to a temporary
    directory and uploaded periodically.

    Attributes:
      rows: all rows so far, including those from before a resume.
      directory: the local directory in which the files are written.
    """

    def __init__(
        self, workdir: Path, rows: list[dict[str, Any]], first_step: int, is_primary_host: bool
    ):
        from tensorboardX import SummaryWriter  # `read_metrics` does not need it.

        # A killed run may have logged steps after its last checkpoint. Those will be repeated.
        self.rows = [row for row in rows if row["step"] < first_step]
        self._workdir = workdir
        self._temporary_directory = tempfile.TemporaryDirectory()
        if is_primary_host and not is_bucket_path(workdir):
            self.directory = workdir
        else:
            self.directory = Path(self._temporary_directory.name)
        self._should_upload = is_primary_host and is_bucket_path(workdir)
        self._last_upload_time = 0.0
        self._uploaded_sizes: dict[Path, int] = {}
        with write_atomically(self.directory / METRICS_FILE) as temporary_path:
            temporary_path.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self._summary_writer = SummaryWriter(
            str(self.directory / TENSORBOARD_DIRECTORY), purge_step=first_step
        )

    def write_metrics(self, step: int, metrics: Mapping[str, float | str]) -> None:
        """Appends one row."""
        row = {"step": step, **metrics}
        self.rows.append(row)
        with (self.directory / METRICS_FILE).open("a") as file:
            file.write(json.dumps(row) + "\n")
        for name, value in metrics.items():
            if isinstance(value, str):
                self._summary_writer.add_text(name, value, step)
            else:
                self._summary_writer.add_scalar(name, value, step)
        if time.monotonic() - self._last_upload_time > _UPLOAD_INTERVAL_SECONDS:
            self.upload_files()

    def upload_files(self) -> None:
        """Copies the files that changed to the workdir, if that is in a bucket."""
        if not self._should_upload:
            return
        self._summary_writer.flush()
        for path in filter(Path.is_file, self.directory.rglob("*")):
            size = path.stat().st_size
            if self._uploaded_sizes.get(path) != size:
                copy_file(path, self._workdir / path.relative_to(self.directory))
                self._uploaded_sizes[path] = size
        self._last_upload_time = time.monotonic()

    def close(self) -> None:
        self.upload_files()
        self._summary_writer.close()
        self._temporary_directory.cleanup()


def read_metrics(workdir: PathLike) -> list[dict[str, Any]]:
    """Reads the metrics that a training run has logged.

    Args:
      workdir: the run's workdir. The run may be in progress.

    Returns:
      One dict per logged row, in order, or an empty list if there are none. Each has the key
      `step` and, in a staged run, `stage`.
    """
    directory = to_path(workdir)
    path = directory / METRICS_FILE
    rows = []
    if path.exists():
        # The text after the last newline is empty, or a row that a kill truncated.
        complete_lines = path.read_text().split("\n")[:-1]
        rows = [json.loads(line) for line in complete_lines]
    for stage_directory in list_stage_directories(directory):
        rows += [{"stage": stage_directory.name} | row for row in read_metrics(stage_directory)]
    return rows


def stage_table(workdir: PathLike) -> list[dict[str, Any]]:
    """Summarizes each stage of a staged training run.

    Args:
      workdir: the workdir of a `landmark_jax` or `compat_jax` run.

    Returns:
      One dict per stage, in order: its `stage` name, its last `step`, and the last value of each
      evaluation metric, such as `held_out/map@100`. The stage "start" is the initial model.
    """
    summaries: dict[str, dict[str, Any]] = {}
    for row in read_metrics(workdir):
        if "stage" not in row:
            continue
        summary = summaries.setdefault(row["stage"], {})
        for key, value in row.items():
            if key in ("stage", "step") or is_evaluation_metric(key):
                summary[key] = value
    return list(summaries.values())


def is_evaluation_metric(key: str) -> bool:
    """Returns whether a logged key has the form "evaluator/metric"."""
    return "/" in key
