"""Measures a million items: filtered search on each index, and SQLite against PostgreSQL."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import retrieval_jax as rj
from benchmarks import vectors
from benchmarks.jax_workloads.search import make_embeddings
from retrieval_jax.cli.console import print_table

TOP_K = 10
QUERY_COUNT = 20
SELECTIVITIES = (0.5, 0.1, 0.01, 0.001, 0.0001)


def generate_dataset(size):
    """Returns the items, queries that are close to each other, and two fields in [0, 1).

    The field `distance` is an item's rank by distance from the queries, and `random` a random rank.
    """
    items = vectors.generate_gallery_vectors(size)
    candidates = vectors.generate_vectors(20_000, seed=size)
    queries = candidates[np.argsort(-(candidates @ candidates[0]))[:QUERY_COUNT]]
    fields = {
        "distance": np.argsort(np.argsort(-(items @ queries.mean(axis=0)))) / size,
        "random": np.random.default_rng(0).permutation(size) / size,
    }
    return items, queries, fields


def list_filters(fields, selectivity):
    """Returns the `where` argument and the equivalent row mask of each filter, by name."""
    distance = fields["distance"]
    is_sampled = fields["random"] < selectivity
    return {
        "random": (f"random<{selectivity}", is_sampled),
        "nearest": (f"distance<{selectivity}", distance < selectivity),
        "farthest": (f"distance>={1 - selectivity}", distance >= 1 - selectivity),
        "random, without the nearest 1%": (
            ["distance>=0.01", f"random<{selectivity}"],
            (distance >= 0.01) & is_sampled,
        ),
    }


def benchmark_filtered_search(gallery, items, queries, fields):
    scores = queries @ items.T
    gallery.nearest(make_embeddings(queries[:1]))  # This loads the index.
    table = []
    for selectivity in SELECTIVITIES:
        row = {"selectivity": f"{selectivity:.2%}"}
        for name, (where, mask) in list_filters(fields, selectivity).items():
            true_rows = np.argpartition(-np.where(mask, scores, -np.inf), TOP_K)[:, :TOP_K]
            retrieved_ids = []
            durations = []
            for query in queries:
                start_time = time.perf_counter()
                result = gallery.nearest(make_embeddings(query[None]), k=TOP_K, where=where)
                durations.append(time.perf_counter() - start_time)
                retrieved_ids.append(result.ids[0])
            recall = vectors.compute_recall(np.array(retrieved_ids, int), true_rows)
            row[name] = f"{1000 * np.median(durations):.1f} ms, {recall:.3f}"
        table.append(row)
    print(gallery.tuning or "exact")
    print_table(table)


def compare_backends(sqlite_gallery, postgres_gallery, size):
    queries = vectors.generate_vectors(512, seed=size)
    for batch_size in (512, 1):
        batches = list(map(make_embeddings, vectors.split_queries(queries, batch_size)))
        durations = []
        for gallery in [sqlite_gallery, postgres_gallery] * 9:
            start_time = time.perf_counter()
            for batch in batches:
                gallery.nearest(batch, k=100)
            durations.append(time.perf_counter() - start_time)
        rates = len(queries) / np.median(np.reshape(durations, (-1, 2))[1:], axis=0)
        print(f"{batch_size} at a time: {rates[0]:.0f} and {rates[1]:.0f} queries/s")


def print_storage_sizes(directory, database_uri):
    import psycopg

    print(f"SQLite: {sum(file.stat().st_size for file in directory.rglob('*')) >> 20} MiB")
    with psycopg.connect(database_uri.partition("#")[0]) as connection:
        query = "SELECT pg_database_size(current_database())"
        (byte_count,) = connection.execute(query).fetchone()
    print(f"PostgreSQL: {byte_count >> 20} MiB")


def create_gallery(backend_name, uri, items, fields, method):
    start_time = time.perf_counter()
    gallery = rj.index(make_embeddings(items), uri, method=method, fields=fields)
    created_time = time.perf_counter()
    gallery.nearest(make_embeddings(items[:1]))
    print(
        f"{backend_name}: created in {created_time - start_time:.0f} s, "
        f"opened in {time.perf_counter() - created_time:.0f} s"
    )
    return gallery


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--methods", nargs="+", default=["faiss", "exact"])
    parser.add_argument("--database", metavar="URL", help="a new PostgreSQL gallery to compare")
    args = parser.parse_args()
    rj.tune_process()
    items, queries, fields = generate_dataset(args.size)
    first_method, *other_methods = args.methods
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "gallery")
        gallery = create_gallery("SQLite", directory, items, fields, first_method)
        if args.database:
            postgres = create_gallery("PostgreSQL", args.database, items, fields, first_method)
            compare_backends(gallery, postgres, args.size)
            print_storage_sizes(directory, args.database)
            del postgres  # This frees its index.
        benchmark_filtered_search(gallery, items, queries, fields)
        for method in other_methods:
            gallery.reindex(method)
            benchmark_filtered_search(gallery, items, queries, fields)


if __name__ == "__main__":
    main()
