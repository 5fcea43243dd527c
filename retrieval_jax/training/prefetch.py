"""Transfers batches to the devices ahead of the step that needs them."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import jax

_PREFETCH_COUNT = 2
_POLL_INTERVAL_SECONDS = 0.005


class Prefetcher[Metadata]:
    """Reads (arrays, metadata) pairs on the host, and returns them with the arrays on devices.

    With several hosts, each provides its shard of the batch and receives global arrays.

    Attributes:
      wait_seconds: the total time for which the devices have been idle, waiting for input.
    """

    def __init__(self, batches: Iterator[tuple[Any, Metadata]], sharding: jax.sharding.Sharding):
        self._batches = batches
        self._sharding = sharding
        self._executor = futures.ThreadPoolExecutor(max_workers=1)
        self._transfers = deque(
            self._executor.submit(self._transfer_batch) for _ in range(_PREFETCH_COUNT)
        )
        self.wait_seconds = 0.0

    def get_batch(self, previous_output: Any) -> tuple[Any, Metadata]:
        """Returns the next batch.

        Args:
          previous_output: an output of the previous step. Until it is ready the devices are busy,
            and waiting does not count toward `wait_seconds`.
        """
        transfer = self._transfers.popleft()
        self._transfers.append(self._executor.submit(self._transfer_batch))
        while not transfer.done() and not previous_output.is_ready():
            futures.wait([transfer], _POLL_INTERVAL_SECONDS)
        start_time = time.perf_counter()
        batch = transfer.result()
        self.wait_seconds += time.perf_counter() - start_time
        return batch

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _transfer_batch(self) -> tuple[Any, Metadata]:
        arrays, metadata = next(self._batches)
        return jax.make_array_from_process_local_data(self._sharding, arrays), metadata
