import threading
import time
from contextlib import contextmanager

import pytest
import uvicorn

import compat_jax
from tests.postgres import find_free_port


@pytest.fixture(scope="session")
def run_server():
    @contextmanager
    def run_server_thread(gallery, **options):
        """Yields the URL of a server that runs in a thread."""
        app = compat_jax.make_app(gallery, **options)
        port = find_free_port()
        server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None))
        thread = threading.Thread(target=server.run)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            thread.join()

    return run_server_thread
