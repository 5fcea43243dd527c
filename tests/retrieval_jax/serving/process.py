"""Runs the `serve` command in a subprocess, on a loopback port."""

from contextlib import contextmanager, suppress

import httpx

from tests.examples import start_python, wait_until
from tests.postgres import find_free_port


@contextmanager
def start_server(gallery):
    """Yields the process and an HTTP client for it."""

    def is_listening():
        assert process.poll() is None, process.stdout.read()
        with suppress(httpx.ConnectError):
            return client.get("/health")

    port = find_free_port()
    command = ["-m", "retrieval_jax", "serve", f"--gallery={gallery}", f"--port={port}"]
    with (
        start_python(*command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as client,
    ):
        try:
            wait_until(is_listening)
            yield process, client
        finally:
            process.kill()
