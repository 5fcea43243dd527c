"""Detects SIGTERM, at the same training step on every host."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jax.experimental import multihost_utils

from retrieval_jax.base import hosts

PREEMPTED_EXIT_STATUS = 128 + signal.SIGTERM  # As if the signal had terminated the process.
# JAX needs consecutive numbers, whereas the step jumps at a resume and resets between stages.
_SYNC_POINT_COUNTER = itertools.count(1)


@contextmanager
def handle_preemption() -> Iterator[Callable[[], bool]]:
    """Yields a function to call after every step, which returns whether to save and exit now."""
    if hosts.get_host_count() > 1:
        # jax.distributed installs its own handler, and agrees on a call that no host has yet made.
        yield lambda: multihost_utils.reached_preemption_sync_point(next(_SYNC_POINT_COUNTER))
        return
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False  # Only the main thread can install a signal handler.
        return

    received_signals: list[int] = []
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, _: received_signals.append(signal_number)
    )
    try:
        yield lambda: bool(received_signals)
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    if received_signals:
        raise SystemExit(PREEMPTED_EXIT_STATUS)
