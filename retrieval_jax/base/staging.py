"""Temporary directories for unfinished outputs, and removal of those that killed commands left."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".partial-"
_LOCK_FILE = ".owner.lock"


@contextmanager
def create_staging_directory(parent: Path, output_name: str) -> Iterator[Path]:
    """Yields a temporary directory in `parent`, after removing the abandoned ones there.

    The directory holds a file lock, which the operating system releases when its process dies.
    """
    for candidate in parent.glob(_PREFIX + "?" * 8):
        with suppress(OSError):  # It is locked, belongs to another user, or was just removed.
            _remove_if_abandoned(candidate, output_name)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as directory:
        unnamed_lock = Path(directory, f"{_LOCK_FILE}.new")
        with unnamed_lock.open("w") as lock:
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                # The lock file gets its name only now, so no other process sees it unlocked.
                unnamed_lock.rename(Path(directory, _LOCK_FILE))
            yield Path(directory)


def _remove_if_abandoned(directory: Path, output_name: str) -> None:
    """Removes `directory` if its lock is free.

    A directory without a lock is removed only if it holds nothing but `output_name`.

    Raises:
      BlockingIOError: a live process holds the lock.
    """
    lock_path = directory / _LOCK_FILE
    if lock_path.exists():
        with lock_path.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    elif os.listdir(directory) != [output_name]:
        return
    shutil.rmtree(directory)
