"""Loads a gallery's new encoders in the background, so that no search waits for one."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from retrieval_jax.base.errors import UserError
from retrieval_jax.gallery.encoder_cache import EncoderCache

_POLL_INTERVAL_SECONDS = 0.5


def start_preloading_thread(encoders: EncoderCache) -> None:
    """Polls for new encoders until `encoders` is garbage-collected."""
    threading.Thread(target=_poll_encoders, args=(weakref.ref(encoders),), daemon=True).start()


def _poll_encoders(reference: weakref.ref[EncoderCache]) -> None:
    # Python waits for an executor's thread at exit, so JAX is never stopped in a compilation.
    with ThreadPoolExecutor(1, "preload") as executor:
        while reference() is not None:
            time.sleep(_POLL_INTERVAL_SECONDS)
            try:
                future = executor.submit(_load_new_encoders, reference)
            except RuntimeError:  # The interpreter is shutting down.
                return
            future.exception()  # This waits for the result.


def _load_new_encoders(reference: weakref.ref[EncoderCache]) -> None:
    with suppress(UserError, OSError):  # The next search reports the error.
        if encoders := reference():
            encoders.preload_stored_encoders()
