"""Times each gallery feature as a command, from Python and over HTTP, at each gallery size.

The items are generated vectors, attributed to ResNet-18. A cell is the median of three runs after a
warm-up run. The column `Python` runs the command inside a process that has already started.
"""

import argparse
import contextlib
import functools
import io
import itertools
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import retrieval_jax as rj
from benchmarks import vectors
from benchmarks.clients import AUTHORIZATION_HEADERS, build_serve_command, start_server
from benchmarks.jax_workloads.inputs import write_resized_images
from retrieval_jax.cli.console import print_table
from retrieval_jax.cli.main import main as run_cli

MODEL = "hf:timm/resnet18.a1_in1k"
_MAX_REPEATED_SECONDS = 5  # A feature that takes longer is not run again.
_COMMANDS = (  # {n} is unique to each run.
    "index --data={items} --model={model} --fields price --out={out}{n}",
    "search --gallery={gallery} --queries={image}",
    "search --gallery={gallery} --queries={image} --where price<5",
    "search --gallery={gallery} --queries={image} --rerank",
    "search --gallery={gallery} --queries={image} --html={out}{n}.html",
    "search --gallery={gallery} --ids 0",
    "search --gallery={gallery} --queries={queries} --json={out}{n}.json",
    "search --gallery={gallery} --queries={queries} --rerank --json={out}{n}.json",
    "add --gallery={gallery} --data={image} --id=new{n}",
    "delete --gallery={gallery} --ids {n}",
    "refresh status --gallery={gallery}",
    "duplicates --gallery={gallery} --min-score=0.99",
    "export --gallery={gallery} --out={out}{n}.parquet",
    "copy --gallery={gallery} --out={out}{n}",
    "evaluate --gallery={gallery} --queries={queries}",
    "evaluate --gallery={gallery} --queries={queries} --rerank",
    "export --model={model} --format=onnx --out={out}{n}.onnx",
    "prepare --data={images} --out={out}{n}",
    "prepare --data={tar} --out={out}{n}",
    "prepare --data={table} --out={out}{n}",
    "duplicates --gallery={image_gallery} --data={images}",
)
_run_numbers = itertools.count(1)


def time_feature(function):
    """Returns the median seconds of `function(run_number)`, formatted for the table."""
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        function(next(_run_numbers))
        durations.append(time.perf_counter() - start_time)
        if durations[-1] >= _MAX_REPEATED_SECONDS:
            break
    return f"{statistics.median(durations[1:] or durations):.3g}"


def write_items(file, array, identity, id_prefix):
    """Writes embeddings with a label for every 20 items, and a column `price` in [0, 100)."""
    ids = [f"{id_prefix}{row}" for row in range(len(array))]
    labels = [str(row // 20) for row in range(len(array))]
    rj.Embeddings(ids, labels, array, identity).save(file)
    prices = 100 * np.random.default_rng(0).random(len(ids))
    table = pq.read_table(file).append_column("price", [prices])
    metadata = pq.read_metadata(file).metadata
    del metadata[b"ARROW:schema"]
    pq.write_table(table.replace_schema_metadata(metadata), file)


def write_image_datasets(data, directory, count):
    """Writes small images as a directory, a WebDataset and Parquet, and a gallery of their ids."""
    paths = {
        "images": directory / "images",
        "tar": directory / "images.tar",
        "table": directory / "images.parquet",
        "image_gallery": directory / "image_gallery",
    }
    files = sorted(write_resized_images(data, paths["images"], count, (128, 96)).iterdir())
    with tarfile.open(paths["tar"], "w") as archive:
        for file in files:
            archive.add(file, file.name)
    table = pa.table({"image": [{"bytes": file.read_bytes(), "path": file.name} for file in files]})
    pq.write_table(table, paths["table"], row_group_size=100)
    items = rj.Embeddings([file.name for file in files], None, np.ones((count, 1)))
    rj.index(items, paths["image_gallery"], method="exact")
    return paths


def time_command(template, placeholders):
    """Returns the table row of one of `_COMMANDS`."""

    def format_arguments(run_number):
        return [argument.format(**placeholders, n=run_number) for argument in template.split()]

    def run_in_subprocess(run_number):
        command = [Path(sys.executable).with_name("retrieval-jax"), *format_arguments(run_number)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def run_in_process(run_number):
        with contextlib.redirect_stdout(io.StringIO()):
            run_cli(format_arguments(run_number))

    return {
        "seconds": template.replace(" --gallery={gallery}", ""),
        "command": time_feature(run_in_subprocess),
        "Python": time_feature(run_in_process),
    }


def time_open_gallery(directory, image_file):
    """Returns a table row for each operation on a gallery that is already open."""
    gallery = rj.Gallery(directory)
    image = image_file.read_bytes()
    calls = {
        "search": lambda _: gallery.search(image),
        "search, filtered": lambda _: gallery.search(image, where="price<5"),
        "search, re-ranked": lambda _: gallery.search(image, rerank=True),
        "by id": lambda _: gallery.search(ids="0"),
        "add": lambda run_number: gallery.add(image, id=f"new{run_number}"),
        "delete": lambda run_number: gallery.delete(str(run_number)),
    }
    with start_server(build_serve_command(directory)) as server:
        client = httpx.Client(base_url=server.url, headers=AUTHORIZATION_HEADERS)

        def send_request(name, run_number):
            method, path, body = {
                "search": ("POST", "/search", {"content": image}),
                "search, filtered": ("POST", "/search?where=price%3C5", {"content": image}),
                "search, re-ranked": ("POST", "/search?rerank=true", {"content": image}),
                "by id": ("POST", "/search", {"json": {"id": "0"}}),
                "add": ("PUT", f"/items/new{run_number}", {"content": image}),
                "delete": ("DELETE", f"/items/{run_number}", {}),
            }[name]
            client.request(method, path, **body).raise_for_status()

        return [
            {
                "seconds, once open": name,
                "Python": time_feature(call),
                "HTTP": time_feature(functools.partial(send_request, name)),
            }
            for name, call in calls.items()
        ]


def benchmark_features(image_directory, directory, size, command_filter):
    placeholders = {
        "model": MODEL,
        "image": min(image_directory.iterdir()),
        "items": directory / "items.parquet",
        "queries": directory / "queries.parquet",
        "gallery": directory / "gallery",
        "out": directory / "out",
    }
    identity = rj.load_encoder(MODEL).identity
    write_items(placeholders["items"], vectors.generate_gallery_vectors(size), identity, "")
    write_items(placeholders["queries"], vectors.generate_vectors(1000, size), identity, "query")
    rj.index(placeholders["items"], placeholders["gallery"], MODEL, fields=["price"])
    placeholders |= write_image_datasets(image_directory, directory, size // 10)
    print(f"\n{size:,} items, {size // 10:,} images and 1,000 queries")
    templates = [template for template in _COMMANDS if command_filter in template]
    print_table([time_command(template, placeholders) for template in templates])
    if not command_filter:
        print_table(time_open_gallery(placeholders["gallery"], placeholders["image"]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a directory of JPEG images")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 200_000])
    parser.add_argument("--only", default="", metavar="TEXT", help="run commands that contain TEXT")
    args = parser.parse_args()
    rj.tune_process()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_features(args.photos, Path(directory), size, command_filter=args.only)


if __name__ == "__main__":
    main()
