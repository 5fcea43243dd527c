import itertools
import threading

import pytest

from retrieval_jax.base.threads import map_with_prefetch


def test_results_are_in_input_order_even_if_a_later_one_finishes_first():
    later_item_finished = threading.Event()

    def compute_square(number):
        if number == 0:
            assert later_item_finished.wait(60)
        later_item_finished.set()
        return number * number

    results = map_with_prefetch(compute_square, range(6), thread_count=2, prefetch_count=3)
    assert list(results) == [0, 1, 4, 9, 16, 25]


def test_prefetching_is_bounded_and_closing_the_generator_joins_its_threads():
    numbers = itertools.count()
    initial_threads = set(threading.enumerate())
    results = map_with_prefetch(str, numbers, thread_count=2, prefetch_count=5)
    assert next(results) == "0"
    results.close()
    assert next(numbers) == 6
    assert set(threading.enumerate()) <= initial_threads


def test_an_exception_is_raised_after_the_preceding_results():
    results = map_with_prefetch(int, "12x4", thread_count=2, prefetch_count=4)
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        next(results)
