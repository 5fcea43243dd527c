import itertools
import mmap
import shutil
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.data import workers
from retrieval_jax.data.stream import iterate_training_batches
from tests.examples import make_traceable_example, start_python


class StreamSample(NamedTuple):
    batches: list
    ids: np.ndarray  # [steps, batch size]
    random_values: np.ndarray  # [steps, batch size]
    corrupt_ids: set


def read_stream(directory, step_count, batch_size=10, seed=0, **options):
    source = rj.open_source(directory)
    stream = iterate_training_batches(source, make_traceable_example, batch_size, seed, **options)
    with closing(stream):
        batches, decode_errors = zip(*itertools.islice(stream, step_count), strict=True)
    return StreamSample(
        batches=list(batches),
        ids=np.array([batch["id"] for batch in batches]),
        random_values=np.array([batch["draw"] for batch in batches]),
        corrupt_ids=set().union(*decode_errors),
    )


def test_each_epoch_is_a_new_permutation_without_its_partial_batch(shapes_directory):
    sample = read_stream(shapes_directory, step_count=12)
    epochs = sample.ids.reshape(3, 40)
    assert [len(set(epoch)) for epoch in epochs] == [40, 40, 40]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert len(np.unique(sample.random_values)) == 120
    other_seed_sample = read_stream(shapes_directory, step_count=4, seed=1)
    assert (other_seed_sample.ids != sample.ids[:4]).mean() > 0.8


@pytest.mark.parametrize("worker_count", [0, 2])
def test_resuming_is_exact_even_with_corrupt_images(shapes_directory, tmp_path, worker_count):
    directory = shutil.copytree(shapes_directory, tmp_path / "images")
    (directory / "red/03.png").write_bytes(b"corrupt")
    sample = read_stream(directory, step_count=12)
    assert sample.corrupt_ids == {"red/03.png"}
    assert "red/03.png" not in sample.ids
    # The corrupt image is replaced once per epoch, and no other position changes.
    assert (sample.ids != read_stream(shapes_directory, step_count=12).ids).sum() <= 3

    resumed = read_stream(directory, step_count=7, first_step=5, worker_count=worker_count)
    np.testing.assert_array_equal(resumed.ids, sample.ids[5:])
    np.testing.assert_array_equal(resumed.random_values, sample.random_values[5:])
    if worker_count:
        # Worker processes write into shared memory, which the batch references without a copy.
        assert isinstance(resumed.batches[0]["draw"].base.base.obj, mmap.mmap)


def test_workers_exit_when_the_trainer_is_killed(shapes_directory):
    code = f"""
import time
import retrieval_jax as rj
from retrieval_jax.data.stream import iterate_training_batches
source = rj.open_source("{shapes_directory}")
stream = iterate_training_batches(source, None, batch_size=8, seed=0, worker_count=1)
next(stream)
print("running", flush=True)
time.sleep(100)
"""
    with start_python("-c", code) as process:
        assert "running\n" in process.stdout
        process.kill()
        process.communicate(timeout=20)  # The pipe stays open for as long as a worker is alive.


@pytest.mark.parametrize(("memory_bytes", "expected_count"), [(5e8, 0), (8e9, 10), (1e12, 222)])
def test_the_worker_count_is_limited_by_cores_and_memory(monkeypatch, memory_bytes, expected_count):
    monkeypatch.setattr(workers, "get_usable_core_count", lambda: 224)
    monkeypatch.setattr(workers, "get_total_memory_bytes", lambda: memory_bytes)
    assert workers.estimate_worker_count(example_bytes=2 * 224 * 224 * 3) == expected_count


def test_a_source_of_only_corrupt_images_raises(tmp_path):
    for index in range(4):
        (tmp_path / f"{index}.jpg").touch()
    with pytest.raises(rj.UserError, match=r"200 consecutive random images .* cannot be read"):
        read_stream(tmp_path, step_count=1, batch_size=2)
