"""Runs and finishes a refresh of a large gallery while another process searches it.

The vectors are generated, so the measured time excludes embedding. While searches are timed, the
backfill also runs EfficientNet-B0 on each item, to cause a realistic CPU load.
"""

import argparse
import math
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import compat_jax
import retrieval_jax as rj
from benchmarks import vectors
from benchmarks.constants import TOP_K
from benchmarks.jax_workloads.search import create_gallery, make_embeddings
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.data.readers.in_memory import InMemorySource
from retrieval_jax.training.task import make_synthetic_record

OLD_MODEL = "hf:timm/resnet18.a1_in1k"
NEW_MODEL = "hf:timm/tf_efficientnet_b0.ns_jft_in1k"
QUERY_COUNT = 512
MEASUREMENT_SECONDS = 20
_BATCH_SIZE = 256


def generate_new_vectors(old_vectors, seed):
    """Perturbs `old_vectors` to a cosine similarity of about 0.85, and rotates them."""
    noise = vectors.generate_vectors(len(old_vectors), 10**7 + seed)
    return l2_normalize(old_vectors + 0.6 * noise) @ vectors.ROTATION


class FakeEmbedder(rj.Embedder):
    """Returns generated vectors by item id. While `load_enabled` is set, it also runs the model.

    Attributes:
      total_seconds: the time spent producing batches.
    """

    def __init__(self, size, load_enabled):
        super().__init__(NEW_MODEL)
        self.total_seconds = 0.0
        self._load_enabled = load_enabled
        blocks = [
            generate_new_vectors(block, seed=start).astype(np.float16)
            for start, block in vectors.generate_gallery_blocks(size)
        ]
        self._vectors = np.concatenate(blocks)
        self._images = InMemorySource.from_bytes(
            {str(seed): make_synthetic_record(seed).data for seed in range(40)}
        )
        self._embedder = rj.Embedder(NEW_MODEL)

    def measure_images_per_second(self):
        self._embedder(self._images)
        start_time = time.perf_counter()
        image_count = sum(len(self._embedder(self._images)) for _ in range(5))
        return image_count / (time.perf_counter() - start_time)

    def embed_batches(self, source, *args, **kwargs):
        all_ids = source.get_ids().to_pylist()
        for start in range(0, len(all_ids), _BATCH_SIZE):
            start_time = time.perf_counter()
            ids = all_ids[start : start + _BATCH_SIZE]
            if self._load_enabled.is_set():
                for _ in range(math.ceil(len(ids) / len(self._images))):
                    self._embedder(self._images)
            batch = rj.Embeddings(ids, None, self._vectors[np.array(ids, int)], self.identity)
            self.total_seconds += time.perf_counter() - start_time
            yield batch


def run_backfill(directory, size, load_enabled):
    os.nice(10)  # As `refresh run` does.
    rj.tune_process()
    embedder = FakeEmbedder(size, load_enabled)
    images = InMemorySource.from_bytes(dict.fromkeys(map(str, range(size)), b"-"))
    images_per_second = embedder.measure_images_per_second()
    start_time = time.perf_counter()
    status = compat_jax.run_refresh(directory, embedder, images, force=True)
    compat_jax.finish(directory)
    overhead_seconds = time.perf_counter() - start_time - embedder.total_seconds
    overhead_fraction = overhead_seconds / (overhead_seconds + size / images_per_second)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{status['strategy']}: {overhead_seconds:.0f} s without embedding, {peak_gib:.1f} GiB at "
        f"peak. That is {overhead_fraction:.1%} of a refresh at {images_per_second:.0f} images/s."
    )


def measure_latency(directory, queries_by_encoder, phase):
    """Prints the latency of single queries, after one search that loads the index."""
    gallery = rj.Gallery(directory)

    def select_query(row):
        return [queries.select_rows(np.array([row])) for queries in queries_by_encoder]

    gallery.nearest(select_query(0), k=TOP_K)
    durations_ms = []
    deadline = time.monotonic() + MEASUREMENT_SECONDS
    while time.monotonic() < deadline:
        query = select_query(len(durations_ms) % QUERY_COUNT)
        start_time = time.perf_counter()
        gallery.nearest(query, k=TOP_K)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    median_ms, p99_ms = np.percentile(durations_ms, [50, 99])
    print(
        f"{phase}: {median_ms:.1f} ms, p99 {p99_ms:.1f} ms, {1000 / np.mean(durations_ms):.0f}/s, "
        f"recall {gallery.tuning.recall:.3f}"
    )


def benchmark_refresh(directory, size, fractions):
    old_vectors = vectors.generate_vectors(QUERY_COUNT, seed=size)
    new_vectors = generate_new_vectors(old_vectors, seed=size)
    old_queries = make_embeddings(old_vectors, rj.load_encoder(OLD_MODEL).identity.fingerprint)
    new_queries = make_embeddings(new_vectors, rj.load_encoder(NEW_MODEL).identity.fingerprint)
    measure_latency(directory, [old_queries], "Idle")
    context = multiprocessing.get_context("spawn")
    load_enabled = context.Event()
    worker = context.Process(target=run_backfill, args=(directory, size, load_enabled))
    worker.start()
    for fraction in fractions:
        while worker.is_alive() and _count_refreshed_items(directory) < fraction * size:
            time.sleep(0.5)
        load_enabled.set()
        phase = f"At {fraction:.0%}, with the backfill running"
        measure_latency(directory, [old_queries, new_queries], phase)
        load_enabled.clear()
    worker.join()
    measure_latency(directory, [new_queries], "Finished")


def _count_refreshed_items(directory):
    return compat_jax.refresh_status(directory).get("refreshed", 0)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refresh", description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 0.6])
    args = parser.parse_args()
    rj.tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "gallery")
        vectors_file = create_gallery(directory, args.size, encoder=rj.load_encoder(OLD_MODEL))
        vectors_file.unlink()
        benchmark_refresh(directory, args.size, args.fractions)


if __name__ == "__main__":
    main()
