import os

import jax
import numpy as np
import pytest

from retrieval_jax.base import trace_cache
from retrieval_jax.base.trace_cache import cache_trace, get_or_compute


@pytest.fixture(autouse=True)
def cache_directory(tmp_path):
    previous_directory = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "traces"
    jax.config.update("jax_compilation_cache_dir", previous_directory)


def test_a_function_is_traced_once_per_shape_across_separate_jit_calls():
    traced_shapes = []

    def scale_inputs(weights, inputs):
        traced_shapes.append(inputs.shape)
        return weights["gain"] * inputs

    for size in (2, 3, 2, 3):
        jitted_function = jax.jit(cache_trace("scale", scale_inputs))
        outputs = jitted_function({"gain": np.float32(size)}, np.ones(size))
        assert outputs.tolist() == [size] * size
    assert traced_shapes == [(2,), (3,)]


def test_a_different_key_jax_option_or_code_version_is_a_cache_miss(monkeypatch):
    assert get_or_compute("a", lambda: b"1") == b"1"
    assert get_or_compute("a", lambda: b"2") == b"1"
    assert get_or_compute("b", lambda: b"2") == b"2"
    with jax.default_matmul_precision("highest"):
        assert get_or_compute("a", lambda: b"3") == b"3"
    monkeypatch.setattr(trace_cache, "_get_code_version", lambda: "another release")
    assert get_or_compute("a", lambda: b"4") == b"4"


def test_a_corrupt_entry_is_recomputed_and_replaced(cache_directory):
    get_or_compute("a", lambda: b"original")
    (entry_path,) = cache_directory.iterdir()
    entry_path.write_bytes(entry_path.read_bytes()[:-1])
    assert get_or_compute("a", lambda: b"recomputed") == b"recomputed"
    assert get_or_compute("a", lambda: b"") == b"recomputed"


def test_an_unwritable_cache_is_not_an_error(cache_directory):
    cache_directory.touch()
    assert get_or_compute("a", lambda: b"1") == b"1"
    assert get_or_compute("a", lambda: b"2") == b"2"


def test_a_full_cache_evicts_the_oldest_entry(cache_directory, monkeypatch):
    monkeypatch.setattr(trace_cache, "_MAX_ENTRY_COUNT", 2)
    get_or_compute("oldest", lambda: b"1")
    os.utime(next(cache_directory.iterdir()), (0, 0))
    for key in ("a", "b"):
        get_or_compute(key, lambda: b"1")
    assert [get_or_compute(key, lambda: b"2") for key in ("a", "b", "oldest")] == [b"1", b"1", b"2"]


@pytest.mark.parametrize("timing", ["before_the_call", "during_the_call"])
def test_nothing_is_cached_after_the_source_files_change(cache_directory, monkeypatch, timing):
    def simulate_upgrade():
        monkeypatch.setattr(trace_cache, "IMPORTED_AT", 0)
        return b"1"

    if timing == "before_the_call":
        simulate_upgrade()
    assert get_or_compute("a", simulate_upgrade) == b"1"
    assert not cache_directory.exists()
