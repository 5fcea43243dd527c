"""Kills a refresh repeatedly, sometimes during an adapter fit, while the gallery is searched."""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import compat_jax
import retrieval_jax as rj
from compat_jax.refresh.plan import RefreshPlan
from retrieval_jax.gallery.storage.backends import open_database


class RefreshProgress(NamedTuple):
    refreshed_count: int
    is_fitting: bool


def read_progress(database):
    """Reads the progress of the refresh. A fit that is due is taken to be running."""
    with database.begin_read() as transaction:
        refresh = transaction.state.refresh
        if not refresh:
            return RefreshProgress(0, is_fitting=False)
        refreshed_count = transaction.state.size - refresh.pending_count
        plan = RefreshPlan.from_arrays(refresh.strategy, transaction.read_plan_arrays())
    fit_position = plan.get_next_fit_position(refresh.last_fit_position, refresh.switched)
    is_fitting = fit_position is not None and refreshed_count >= fit_position
    return RefreshProgress(refreshed_count, is_fitting)


def search_until_stopped(gallery, query, expected_ids, stop_event):
    """Checks that every search returns each item once, and returns the number of searches."""
    search_count = 0
    while not stop_event.wait(0.2):
        assert sorted(gallery.nearest(query, k=10_000).ids[0]) == expected_ids
        search_count += 1
    return search_count


def start_and_kill(command, database, rng):
    """Kills `command` after it has made progress. Returns whether a fit was running."""
    initial_count = read_progress(database).refreshed_count
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while read_progress(database).refreshed_count == initial_count:
            assert process.poll() is None, "The refresh ended before the kill."
            time.sleep(0.02)
        deadline = time.monotonic() + rng.uniform(0, 1.2)
        while time.monotonic() < deadline and not read_progress(database).is_fitting:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
    progress = read_progress(database)
    assert progress.refreshed_count > initial_count, "The kill lost committed items."
    return progress.is_fitting


def kill_and_resume_refresh(directory, old_model, new_model, data, kill_count):
    """Returns the number of kills during a fit, and the number of concurrent searches."""
    gallery = rj.index(data, directory, old_model)
    database = open_database(directory)
    old_embeddings = gallery.embeddings()
    command = [sys.executable, "-m", "compat_jax.refresh", "run", f"--gallery={directory}"]
    command += [f"--new={new_model}", "--batch-size=16"]
    command.append(f"--max-rate={len(old_embeddings) // kill_count}")
    rng = random.Random(0)
    stop_event = threading.Event()
    query = rj.open_source(data)[0].data
    with ThreadPoolExecutor(1) as executor:
        search_count = executor.submit(
            search_until_stopped, gallery, query, sorted(old_embeddings.ids), stop_event
        )
        try:
            interrupted_fits = sum(
                start_and_kill(command, database, rng) for _ in range(kill_count)
            )
            compat_jax.run_refresh(directory)
            with database.begin_read() as transaction:
                new_encoder_id = transaction.state.refresh.encoder
                new_embeddings = transaction.read_embeddings(
                    new_encoder_id, transaction.read_rows()
                )
            compat_jax.rollback(directory)
        finally:
            stop_event.set()
    np.testing.assert_allclose(new_embeddings.vectors, rj.embed(data, new_model).vectors, atol=0.02)
    np.testing.assert_array_equal(gallery.embeddings().vectors, old_embeddings.vectors)
    return interrupted_fits, search_count.result()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refresh_kills", description=__doc__)
    parser.add_argument("--old", required=True)
    parser.add_argument("--new", required=True)
    parser.add_argument("--data", required=True, help="up to 10,000 images")
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        interrupted_fits, search_count = kill_and_resume_refresh(
            directory, args.old, args.new, args.data, args.kills
        )
    print(f"{args.kills} kills, {interrupted_fits} during a fit.")
    print(f"All {search_count} searches returned each item once.")
    print("The new vectors match the model's, and rollback restored the old ones exactly.")


if __name__ == "__main__":
    main()
