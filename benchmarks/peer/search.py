"""Searches with FAISS: a flat index, or IVF with 4-bit fast scan and exact re-ranking."""

import time
from pathlib import Path

import faiss
import numpy as np

from benchmarks import vectors
from benchmarks.constants import TOP_K


def make_search_round(directory, size, method, batch_size):
    """Reads the neighbors that `jax_workloads.search` saved, and so must start after it."""
    index_file = Path(directory).with_suffix(".faiss")
    queries = vectors.generate_vectors(1000, seed=size)
    if not index_file.exists():
        faiss.write_index(build_index(size, method), str(index_file))
    index = faiss.read_index(str(index_file))
    true_rows, jax_rows = np.load(index_file.with_suffix(".npy"))
    if method != "exact":
        target_recall = vectors.compute_recall(jax_rows[:300], true_rows[:300])
        tune_index(index, queries[:300], true_rows[:300], target_recall)
    recall = vectors.compute_recall(index.search(queries, TOP_K)[1], true_rows)
    ids = np.array([str(row) for row in range(size)], object)
    batches = vectors.split_queries(queries, batch_size)[:100]

    def run_round():
        query_count = sum(len(ids[index.search(batch, TOP_K)[1]]) for batch in batches)
        return query_count, {"note": f"recall {recall:.3f}"}

    return run_round


def build_index(size, method):
    items = vectors.generate_gallery_vectors(size)
    list_count = round(size**0.5)
    description = "Flat" if method == "exact" else f"IVF{list_count},PQ256x4fsr,RFlat"
    index = faiss.index_factory(vectors.DIMENSION, description, faiss.METRIC_INNER_PRODUCT)
    index.train(items[: 100 * list_count])
    index.add(items)
    return index


def tune_index(index, queries, true_rows, target_recall):
    """Sets the fastest `k_factor` and `nprobe` that reach `target_recall` on `queries`."""
    ivf = faiss.extract_index_ivf(index)
    candidates = []
    for k_factor in (1.5, 2, 3, 4):
        index.k_factor = k_factor
        for nprobe in np.unique(np.geomspace(ivf.nlist / 100, ivf.nlist, 90).astype(int)):
            ivf.nprobe = int(nprobe)
            start_time = time.perf_counter()
            _, rows = index.search(queries, TOP_K)
            seconds = time.perf_counter() - start_time
            if vectors.compute_recall(rows, true_rows) >= target_recall:
                candidates.append((seconds, k_factor, ivf.nprobe))
                break
    _, index.k_factor, ivf.nprobe = min(candidates)
