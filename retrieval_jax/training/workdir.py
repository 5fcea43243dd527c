"""Locks a workdir, and checks that it belongs to the run that is starting."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import WORKDIR
from retrieval_jax.base.locks import acquire_exclusive_lock
from retrieval_jax.base.paths import has_json_format, read_json, to_absolute_path, write_json
from retrieval_jax.base.workdirs import DESCRIPTION_FILE, WORKDIR_NAMES, find_latest_checkpoint
from retrieval_jax.checkpoints.reader import read_meta
from retrieval_jax.config.resume import find_run_changes
from retrieval_jax.config.settings import TrainSettings

_LOCK_FILE = ".lock"


class WorkdirLease:
    """Exclusive write access to a workdir. The primary host holds the lock for all hosts.

    Attributes:
      checkpoint_meta: the `meta` of the latest checkpoint, or None for a new run.
    """

    def __init__(self, checkpoint_meta: dict[str, Any] | None, check_held: Callable[[], None]):
        self.checkpoint_meta = checkpoint_meta
        self._check_held = check_held

    @property
    def completed_steps(self) -> int:
        return self.checkpoint_meta["step"] if self.checkpoint_meta else 0

    def check_lock(self) -> None:
        """Raises a `UserError` on every host if the lock was lost."""
        hosts.run_on_primary_host(self._check_held)


@contextmanager
def acquire_workdir(
    workdir: Path, description: dict[str, Any], settings_class: type[TrainSettings]
) -> Iterator[WorkdirLease]:
    """Locks `workdir`, and writes `description` to its run.json.

    Raises:
      UserError: the workdir is in use, contains another program's files or a different run, or is
        not shared by all hosts.
    """
    lock_checks: list[Callable[[], None]] = []  # Stays empty on all but the primary host.

    def acquire_lock() -> None:
        _validate_workdir(workdir)
        workdir.mkdir(parents=True, exist_ok=True)
        message = f"A live run is using {workdir}; stop it, or choose another --workdir."
        lock = acquire_exclusive_lock(workdir / _LOCK_FILE, message)
        lock_checks.append(stack.enter_context(lock))

    with ExitStack() as stack:
        hosts.run_on_primary_host(acquire_lock)
        if hosts.get_host_count() > 1:
            _check_workdir_shared(workdir)
            _check_hosts_agree(description, settings_class)
        meta = _read_resumable_meta(workdir, description, settings_class)
        description_path = workdir / DESCRIPTION_FILE
        hosts.run_on_primary_host(lambda: write_json(description_path, WORKDIR, description))
        yield WorkdirLease(meta, check_held=lambda: lock_checks[0]())


def _validate_workdir(workdir: Path) -> None:
    absolute_path = to_absolute_path(workdir)
    if "\\" in str(absolute_path):  # Orbax would write arrays to a path that it cannot read back.
        raise UserError(f"A workdir's path cannot hold a backslash, got {absolute_path}.")
    if has_json_format(workdir / DESCRIPTION_FILE, WORKDIR):
        read_json(workdir / DESCRIPTION_FILE, WORKDIR)  # Raises if the version is too new.
        return
    existing_names = [name for name in WORKDIR_NAMES if (workdir / name).exists()]
    if existing_names and not find_latest_checkpoint(workdir):
        raise UserError(
            f"{workdir} holds another program's {existing_names[0]}; choose another --workdir."
        )


def _read_resumable_meta(
    workdir: Path, description: dict[str, Any], settings_class: type[TrainSettings]
) -> dict[str, Any] | None:
    """Returns the latest checkpoint's `meta`, if there is one, after checking that it matches."""
    checkpoint = find_latest_checkpoint(workdir)
    if not checkpoint:
        return None
    meta = read_meta(checkpoint)
    changes = find_run_changes(meta, description, settings_class, checkpoint)
    if changes:
        raise UserError(
            f"{workdir} holds a different run: {'; '.join(changes)}. Revert that to resume it, "
            f"or choose another --workdir; --config.init={workdir} starts from its encoder."
        )
    return meta


def _check_workdir_shared(workdir: Path) -> None:
    def create_marker_file() -> str:
        name = f".host-{uuid.uuid4().hex}"
        (workdir / name).write_text("")
        return name

    marker_path = workdir / hosts.run_on_primary_host(create_marker_file)
    is_visible_by_host = hosts.gather_json(marker_path.exists())
    hosts.run_on_primary_host(marker_path.unlink)
    if not all(is_visible_by_host):
        raise UserError(
            f"Host {is_visible_by_host.index(False)} does not see the files that host 0 writes in "
            "its workdir; set --workdir to a bucket (gs://...) or a shared file system."
        )


def _check_hosts_agree(description: dict[str, Any], settings_class: type[TrainSettings]) -> None:
    descriptions = hosts.gather_json(description)
    # Trainers come first: `settings_class` can only validate a config of this host's trainer.
    for host_index, host_description in enumerate(descriptions):
        if host_description["trainer"] != descriptions[0]["trainer"]:
            raise UserError(
                f"Hosts 0 and {host_index} were started with different trainers: "
                f"{descriptions[0]['trainer']} and {host_description['trainer']}."
            )
    for host_index, host_description in enumerate(descriptions):
        changes = find_run_changes(descriptions[0], host_description, settings_class, "host 0")
        if changes:
            raise UserError(
                f"Hosts 0 and {host_index} were started with different runs: {'; '.join(changes)}."
            )
