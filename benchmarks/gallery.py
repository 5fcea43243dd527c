"""Measures a gallery's overhead: adding one item, searching by image, and disk usage."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import retrieval_jax as rj
from benchmarks import vectors
from retrieval_jax.data.images import decode_image, preprocess_image
from retrieval_jax.encoders import embedding_files
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.search.pipeline import SearchOptions

MODEL = "hf:timm/resnet18.a1_in1k"  # Its dimension equals `vectors.DIMENSION`.


def generate_items(size, encoder, seed=0):
    for start in range(0, size, vectors.BLOCK_SIZE):
        count = min(vectors.BLOCK_SIZE, size - start)
        block = vectors.generate_vectors(count, seed * size + start)
        yield rj.Embeddings(range(start, start + count), None, block, encoder.identity)


def create_gallery(directory, size, encoder, method):
    file = directory.with_suffix(".parquet")
    embedding_files.write_embeddings(file, generate_items(size, encoder))
    gallery = rj.index(file, directory, encoder, method=method)
    file.unlink()
    return gallery


def measure_median_milliseconds(functions, inputs):
    """Returns each function's median time. The functions alternate on every input."""
    durations = []
    for value, function in itertools.product(inputs, functions):
        start_time = time.perf_counter()
        function(value)
        durations.append(time.perf_counter() - start_time)
    return 1000 * np.median(np.reshape(durations, (-1, len(functions))), axis=0)


def benchmark_image_search(gallery, encoder, image_files):
    """Compares `Gallery.search` with direct calls to the decoder, the network and the index."""
    network = encoder.get_jitted_function(Numerics.from_precision("auto", jax.default_backend()))
    weights = jax.device_put(encoder.weights)
    pipeline = gallery.load_frozen_view().create_pipeline()
    options = SearchOptions(k=10)

    def search_directly(file):
        image = decode_image(file.read_bytes(), encoder.preprocessing.min_side)
        pixels = preprocess_image(image, encoder.preprocessing)[None]
        pipeline.search(np.asarray(network(weights, pixels)), options)

    direct_ms, total_ms = measure_median_milliseconds(
        [search_directly, gallery.search], image_files
    )
    overhead = total_ms / direct_ms - 1
    print(f"  search by image {total_ms:.2f} ms; direct calls {direct_ms:.2f} ms; {overhead:+.1%}")


def benchmark_single_add(galleries_by_size, encoder):
    new_items = [
        rj.Embeddings([f"new {seed}"], None, vectors.generate_vectors(1, seed), encoder.identity)
        for seed in range(200)
    ]
    functions = []
    for gallery in galleries_by_size.values():
        functions += [gallery.add, gallery.nearest]
    medians = measure_median_milliseconds(functions, new_items).reshape(-1, 2)
    for size, (add_ms, search_ms) in zip(galleries_by_size, medians, strict=True):
        print(f"{size:,} items: adding one {add_ms:.2f} ms, and the next search {search_ms:.2f} ms")


def benchmark_disk_growth(directory, size, encoder, method):
    def count_bytes_without_weights():
        weight_bytes = sum(array.nbytes for array in encoder.weights.values())
        return sum(file.stat().st_size for file in directory.rglob("*")) - weight_bytes

    gallery = create_gallery(directory, size, encoder, method)
    initial_bytes = count_bytes_without_weights()
    for seed in range(1, 11):
        gallery.add(rj.Embeddings.from_batches(generate_items(size, encoder, seed)))
    growth = count_bytes_without_weights() / initial_bytes
    print(f"{size:,} items replaced ten times: {growth:.3f} of {initial_bytes / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a directory of JPEG images")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--method", default="auto")
    args = parser.parse_args()
    rj.tune_process()
    encoder = rj.load_encoder(MODEL)
    galleries_by_size = {}
    with tempfile.TemporaryDirectory() as directory:
        for size in args.sizes:
            gallery = create_gallery(Path(directory, str(size)), size, encoder, args.method)
            galleries_by_size[size] = gallery
            print(f"{size:,} items, {gallery.tuning}", flush=True)
            benchmark_image_search(gallery, encoder, sorted(args.photos.iterdir()))
        benchmark_single_add(galleries_by_size, encoder)
        benchmark_disk_growth(Path(directory, "replaced"), args.sizes[0], encoder, args.method)


if __name__ == "__main__":
    main()
