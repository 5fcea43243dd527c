"""An exclusive lock between processes, and a read-write lock between threads."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import is_bucket_path, list_directory

HEARTBEAT_INTERVAL_SECONDS = 5.0
_MAX_MISSED_HEARTBEATS = 4
_RELEASED_MARKER = "released"  # Stored in a lease object, where other releases read it.


@contextmanager
def acquire_exclusive_lock(lock_path: Path, error_message: str) -> Iterator[Callable[[], None]]:
    """Holds an inter-process lock. A process that died does not block the next one.

    Yields:
      A function that raises UserError(`error_message`) if the lock has been lost, which can happen
      only in a bucket.

    Raises:
      UserError: with `error_message`, if another process holds the lock.
    """
    if is_bucket_path(lock_path):
        with _acquire_lease(lock_path, error_message) as check_lease:
            yield check_lease
        return
    try:
        # The operating system releases this lock when the process dies.
        acquired_lock = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(error_message) from None
    with acquired_lock:
        yield lambda: None


@contextmanager
def _acquire_lease(directory: Path, error_message: str) -> Iterator[Callable[[], None]]:
    """Emulates a lock in a bucket, which has no file locks.

    The objects in `directory` are named by generation number, and the holder rewrites the highest
    one as a heartbeat. A process that sees no heartbeat creates the next generation, which succeeds
    for only one process. The protocol does not compare the clocks of different machines.
    """
    import fsspec

    generation = _get_latest_generation(directory) + 1
    if generation > 1 and _is_lease_active(directory / str(generation - 1)):
        raise UserError(error_message)
    lease_path = directory / str(generation)
    try:
        fsspec.filesystem("gcs").pipe_file(str(lease_path), b"taken", mode="create")
    except FileExistsError:
        raise UserError(error_message) from None

    def check_lease() -> None:
        if _get_latest_generation(directory) != generation:
            raise UserError(error_message)

    stop_event = threading.Event()
    heartbeat_thread = threading.Thread(
        target=_send_heartbeats, args=(lease_path, stop_event), daemon=True
    )
    heartbeat_thread.start()
    try:
        yield check_lease
    finally:
        stop_event.set()
        heartbeat_thread.join()
        lease_path.write_text(_RELEASED_MARKER)


def _get_latest_generation(directory: Path) -> int:
    return max((int(path.name) for path in list_directory(directory)), default=0)


def _send_heartbeats(lease_path: Path, stop_event: threading.Event) -> None:
    while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
        with suppress(Exception):  # If failed writes lose the lease, `check_lease` reports it.
            lease_path.write_text(uuid.uuid4().hex)


def _is_lease_active(lease_path: Path) -> bool:
    """Polls a lease until it changes, is released, or has missed too many heartbeats."""
    initial_content = lease_path.read_text()
    if initial_content == _RELEASED_MARKER:
        return False
    for _ in range(_MAX_MISSED_HEARTBEATS):
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)
        content = lease_path.read_text()
        if content != initial_content:
            return content != _RELEASED_MARKER
    return False


class ReadWriteLock:
    """Admits any number of reader threads, or one writer. A waiting writer blocks new readers.

    `with lock:` acquires it for reading, and `with lock.acquire_write_lock():` for writing.
    """

    def __init__(self) -> None:
        self._writer_lock = threading.Lock()
        self._reader_condition = threading.Condition()
        self._reader_count = 0

    def __enter__(self) -> None:
        with self._writer_lock, self._reader_condition:
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._reader_condition:
            self._reader_count -= 1
            self._reader_condition.notify()

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        with self._writer_lock:
            with self._reader_condition:
                self._reader_condition.wait_for(lambda: self._reader_count == 0)
            yield
