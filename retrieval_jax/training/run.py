"""The specification of a training run, which is resolved and validated before compilation."""

import dataclasses
import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.user_code import UserClass, is_user_class_reference
from retrieval_jax.base.workdirs import find_latest_checkpoint
from retrieval_jax.checkpoints.reader import read_meta
from retrieval_jax.config.settings import BACKBONE_FILE_INPUT, SOURCE_INPUT, TrainSettings
from retrieval_jax.data.legacy import try_open_literal_source
from retrieval_jax.data.readers.literal import LITERAL_PREFIX
from retrieval_jax.data.records import Source
from retrieval_jax.data.sources import open_source, resolve_source_location
from retrieval_jax.data.stream import Batch, iterate_training_batches
from retrieval_jax.data.workers import estimate_worker_count
from retrieval_jax.training.evaluators import Evaluator
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.task import Task

DetectAlerts = Callable[
    [Mapping[int, Mapping[str, float]], Sequence[Any]], Iterable[tuple[int, str]]
]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """The arguments of `run_training`.

    Attributes:
      description: the result of `describe_run`. Checkpoints store it, and a resume must match it.
      detect_alerts: maps the latest steps' metrics by step number, and all logged rows, to
        (step, message) pairs.
    """

    settings: TrainSettings
    workdir: Path
    source: Source
    devices: Devices
    schedule: Schedule
    task: Task
    evaluators: Sequence[Evaluator]
    description: dict[str, Any]
    detect_alerts: DetectAlerts = lambda *_: ()

    @property
    def worker_count(self) -> int:
        """The number of input processes. Threads suffice for a CPU, but not for an accelerator."""
        if self.settings.data.workers is not None:
            return self.settings.data.workers
        if self.devices.platform == "cpu":
            return 0
        return estimate_worker_count(self.task.example_bytes)

    def iterate_batches(self, completed_steps: int) -> Generator[Batch, None, None]:
        """Yields this host's shard of each remaining batch."""
        return iterate_training_batches(
            self.source,
            self.task.make_example,
            batch_size=self.schedule.batch_size,
            seed=self.settings.seed,
            first_step=completed_steps,
            worker_count=self.worker_count,
            columns=self.task.columns,
            shard=(hosts.get_host_index(), hosts.get_host_count()),
            repeats=self.task.repeats,
        )


def open_training_data(settings: TrainSettings, workdir: Path | None = None) -> Source:
    """Opens `data.source`, as a literal directory if the run in `workdir` was started on one.

    Raises:
      UserError: `data.source` is not set, or cannot be opened.
    """
    if not settings.data.source:
        raise UserError("data.source is not set; pass the images as --config.data.source=SOURCE.")
    source = open_source(settings.data.source)
    if source.has_slow_random_access:
        _log.warning("%s is slow to read in random order; pack it with prepare.", source.name)
    checkpoint = find_latest_checkpoint(workdir) if workdir else None
    if not checkpoint:
        return source

    # `acquire_workdir` reports a missing or different fingerprint.
    stored_fingerprint = read_meta(checkpoint)["inputs"].get(SOURCE_INPUT)
    if stored_fingerprint and stored_fingerprint != source.fingerprint:
        literal_source = try_open_literal_source(settings.data.source)
        if literal_source and literal_source.fingerprint == stored_fingerprint:
            _log.warning("Resuming with %s%s, as the run was started.", LITERAL_PREFIX, source.name)
            return literal_source
    return source


def describe_run(
    settings: TrainSettings, source: Source, inputs: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Returns the JSON description that run.json and each checkpoint store.

    Args:
      settings: the validated config.
      source: the training images.
      inputs: the fingerprint of each further input that must not change on resume.

    Raises:
      ValueError: a key of `inputs` is not in the `INPUT_KEYS` of `settings`.
    """
    fingerprints = {SOURCE_INPUT: source.fingerprint}
    if is_user_class_reference(settings.model.name):
        fingerprints[BACKBONE_FILE_INPUT] = UserClass.from_reference(settings.model.name).digest
    for key, fingerprint in (inputs or {}).items():
        if key not in settings.INPUT_KEYS:
            raise ValueError(f"The input {key!r} is not in {type(settings).__name__}.INPUT_KEYS.")
        fingerprints[key] = fingerprint
    return {
        "trainer": settings.trainer,
        "config": dataclasses.asdict(settings),
        "inputs": fingerprints,
        "locations": {
            "source": resolve_source_location(settings.data.source),
            "gallery": resolve_source_location(settings.eval.gallery),
            "queries": resolve_source_location(settings.eval.queries),
        },
    }
