"""Compares the server with its peers, and tests maximum-size uploads. DINOv2-S, 100,000 items."""

import argparse
import collections
import contextlib
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyvips

import retrieval_jax as rj
from benchmarks import vectors
from benchmarks.clients import Client, build_serve_command, run_concurrently, start_server
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.cli.console import print_table
from retrieval_jax.data.images import MAX_PIXELS
from retrieval_jax.serving.uploads import MAX_UPLOAD_BYTES

MODEL = "hf:facebook/dinov2-small"
DIMENSION = 384
GALLERY_SIZE = 100_000
ROUND_COUNT = 3


def measure_load(url, images, client_count, seconds):
    """Returns the requests per second, and the median latency in milliseconds."""
    clients = [Client(url) for _ in range(client_count)]
    bodies = itertools.cycle(images)
    latencies = []
    start_time = time.perf_counter()

    async def send_searches(client):
        while time.perf_counter() < start_time + seconds:
            request_time = time.perf_counter()
            await client.search_ids(next(bodies))
            latencies.append(time.perf_counter() - request_time)

    run_concurrently(map(send_searches, clients))
    return len(latencies) / (time.perf_counter() - start_time), 1000 * np.median(latencies)


def compare_with_peers(server, vectors_file, peer_python, images):
    peer_command = [peer_python, "-m", "benchmarks.peer.service"]
    index_file = vectors_file.with_suffix(".faiss")
    subprocess.run([*peer_command, "index", vectors_file, index_file], check=True)
    servers = {"retrieval-jax": server}
    rates = collections.defaultdict(list)
    latencies = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        for dtype, scheduling in itertools.product(("bfloat16", "float32"), ("plain", "batching")):
            command = [*peer_command, index_file, dtype, scheduling]
            servers[f"{dtype} {scheduling}"] = stack.enter_context(start_server(command))
        for _, name in itertools.product(range(ROUND_COUNT), servers):
            _, latency_ms = measure_load(servers[name].url, images, client_count=1, seconds=2)
            rate, _ = measure_load(servers[name].url, images, client_count=32, seconds=5)
            latencies[name].append(latency_ms)
            rates[name].append(rate)
    table = [
        {
            "server": name,
            "requests/s, 32 clients": np.median(rates[name]),
            "retrieval-jax / server": np.median(rates["retrieval-jax"]) / np.median(rates[name]),
            "ms, one client": np.median(latencies[name]),
        }
        for name in servers
    ]
    print_table(table)


def send_maximum_uploads(server, images):
    side = int(MAX_PIXELS**0.5)
    image = pyvips.Image.black(side, side, bands=4).linear(1, [200, 80, 40, 128]).cast("uchar")
    image = image.copy(interpretation="srgb")
    files = [image.pngsave_buffer(compression=1, interlace=value) for value in (False, True)]
    files += [image[:3].jpegsave_buffer(interlace=value) for value in (False, True)]
    bodies = [file.ljust(MAX_UPLOAD_BYTES, b"\0") for file in files]
    start_time = time.perf_counter()
    _search_concurrently(server, bodies, client_count=64)
    print(
        f"64 maximum-size uploads: {time.perf_counter() - start_time:.0f} s, "
        f"{server.read_memory_gigabytes('VmHWM'):.2f} GB at peak. {Client.status_counts}"
    )
    _search_concurrently(server, images, client_count=200)
    print(f"After 200 concurrent clients with retries: {Client.status_counts}")


def _search_concurrently(server, images, client_count):
    bodies = itertools.islice(itertools.cycle(images), client_count)
    run_concurrently(Client(server.url).search_ids(body) for body in bodies)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.service", description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a directory of JPEG images")
    parser.add_argument(
        "--peer-python", help="a Python with torch, timm, faiss-cpu, fastapi and uvicorn"
    )
    parser.add_argument("--limits", action="store_true", help="also send maximum-size uploads")
    args = parser.parse_args()
    images = [file.read_bytes() for file in args.photos.iterdir()]
    encoder = rj.load_encoder(MODEL)
    items = l2_normalize(vectors.generate_vectors(GALLERY_SIZE, seed=0)[:, :DIMENSION])
    with tempfile.TemporaryDirectory() as scratch:
        vectors_file = Path(scratch, "vectors.npy")
        np.save(vectors_file, items)
        gallery_directory = Path(scratch, "gallery")
        rj.index(rj.Embeddings(None, None, items, encoder.identity), gallery_directory, encoder)
        with start_server(build_serve_command(gallery_directory)) as server:
            if args.peer_python:
                compare_with_peers(server, vectors_file, args.peer_python, images)
            if args.limits:
                send_maximum_uploads(server, images)


if __name__ == "__main__":
    main()
