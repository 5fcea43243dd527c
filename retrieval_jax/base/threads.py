"""A parallel, order-preserving map for functions that release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREAD_COUNT = 16  # More threads would only contend for the GIL.


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int
) -> Generator[R, None, None]:
    """Yields `function(item)` for each item in order, computing results in a thread pool.

    At most max(`prefetch_count`, `thread_count`) items are submitted beyond the one being yielded,
    so `items` may be infinite. Closing the generator cancels the pending items.
    """
    thread_count = max(1, min(thread_count, _MAX_THREAD_COUNT))
    max_pending_count = max(prefetch_count, thread_count)
    pending: deque[Future[R]] = deque()
    executor = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > max_pending_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
