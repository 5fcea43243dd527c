"""Starts servers on loopback ports, and provides HTTP clients that honor Retry-After."""

import asyncio
import collections
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, NamedTuple

import httpx

from tests.postgres import find_free_port

_TOKEN = "benchmark"
AUTHORIZATION_HEADERS = {"Authorization": f"Bearer {_TOKEN}"}


class ServerProcess(NamedTuple):
    url: str
    process_id: int

    def read_memory_gigabytes(self, field="VmRSS"):
        """Returns a field of /proc/PID/status: VmRSS is the current memory, and VmHWM the peak."""
        lines = Path(f"/proc/{self.process_id}/status").read_text().splitlines()
        kibibytes = next(int(line.split()[1]) for line in lines if line.startswith(field))
        return kibibytes * 1024 / 1e9


class Client:
    """One connection. `status_counts` counts the HTTP status codes that all clients received."""

    status_counts: ClassVar = collections.Counter()

    def __init__(self, url):
        self.http = httpx.AsyncClient(base_url=url, headers=AUTHORIZATION_HEADERS, timeout=900)

    async def send_request(self, method, path, body=None):
        """Returns the response's JSON. It retries after status 503."""
        while True:
            response = await self.http.request(method, path, content=body)
            self.status_counts[response.status_code] += 1
            if response.status_code != 503:
                return response.raise_for_status().json()
            await asyncio.sleep(int(response.headers["Retry-After"]))

    async def search_ids(self, image, k=10):
        response = await self.send_request("POST", f"/search?k={k}", image)
        return [match["id"] for match in response["matches"]]


def build_serve_command(gallery_uri):
    return [sys.executable, "-m", "retrieval_jax", "serve", f"--gallery={gallery_uri}"]


@contextmanager
def start_server(command):
    """Runs `command` with a free --port, and yields a `ServerProcess` once it is healthy."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [*command, f"--port={port}"],
        env=os.environ | {"RETRIEVAL_JAX_TOKEN": _TOKEN},
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            while not _is_healthy(url):
                assert process.poll() is None, f"The server exited with {process.returncode}."
                time.sleep(0.2)
            yield ServerProcess(url, process.pid)
        finally:
            process.kill()


def run_concurrently(coroutines):
    async def gather_results():
        return await asyncio.gather(*coroutines)

    return asyncio.run(gather_results())


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False
