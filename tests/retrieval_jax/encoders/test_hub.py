"""Downloads from a mock of the model hub on a loopback port."""

import collections
import errno
import hashlib
import http.server
import io
import pickle
import sys
import threading
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import load_file

import retrieval_jax as rj
from tests.retrieval_jax.encoders.reference_models import save_reference_model


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves /ORG/NAME/resolve/REVISION/FILE from `server.revisions`, or fails as configured.

    `server.failures` maps a file name to an HTTP status, or to "disconnect".
    """

    def do_HEAD(self):
        *_, revision, file_name = self.path.split("/")
        failure = self.server.failures[file_name]
        if revision not in self.server.revisions:
            return self.send_headers(404, {"X-Error-Code": "RevisionNotFound"})
        if isinstance(failure, int):
            return self.send_headers(failure, {})
        path = self.server.revisions[revision] / file_name
        if not path.exists():
            return self.send_headers(404, {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        self.send_headers(
            200, headers | {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        )
        if self.command == "GET" and failure != "disconnect":
            self.wfile.write(content)
        return None

    do_GET = do_HEAD

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.revisions = {"main": save_reference_model(tmp_path / "main", "dinov2")}
        server.failures = collections.defaultdict(lambda: None)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between retries.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("failure", "message"),
    [(403, "HTTP status 403.*license"), (503, "HTTP status 503"), ("disconnect", "the network")],
)
def test_a_failed_download_is_reported_with_its_cause(hub, failure, message):
    hub.failures["model.safetensors"] = failure
    with pytest.raises(rj.UserError, match=f"model.safetensors of hf:org/name cannot .*{message}"):
        rj.load_encoder("hf:org/name")


def test_a_full_disk_is_reported_with_the_cache_directory(hub, monkeypatch):
    def download_or_fail(url, *arguments, **options):
        if url.endswith(".safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        http_get(url, *arguments, **options)

    http_get = file_download.http_get
    monkeypatch.setattr(file_download, "http_get", download_or_fail)
    with pytest.raises(rj.UserError, match=r"No space left.*HF_HOME"):
        rj.load_encoder("hf:org/name")


def test_only_a_cached_model_loads_offline(hub, monkeypatch):
    expected = rj.load_encoder("hf:org/name").identity
    hub.failures = collections.defaultdict(lambda: 503)
    assert rj.load_encoder("hf:org/name").identity == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert rj.load_encoder("hf:org/name").identity == expected
    with pytest.raises(rj.UserError, match=r"cannot be downloaded .*[Oo]ffline"):
        rj.load_encoder("hf:org/other")


def test_a_revision_is_downloaded(hub, tmp_path):
    hub.revisions["v2"] = save_reference_model(tmp_path / "v2", "siglip")
    assert rj.load_encoder("hf:org/name@v2").identity == rj.load_encoder(tmp_path / "v2").identity
    with pytest.raises(rj.UserError, match="no revision 'v3'"):
        rj.load_encoder("hf:org/name@v3")


def test_a_model_with_only_pytorch_model_bin_is_read(hub):
    directory = hub.revisions["main"]
    expected = rj.load_encoder(directory).identity
    write_torch_file(directory / "pytorch_model.bin", load_file(directory / "model.safetensors"))
    (directory / "model.safetensors").unlink()
    for model in ("hf:org/name", directory, directory / "pytorch_model.bin"):
        assert rj.load_encoder(model).identity == expected
    write_torch_file(directory / "pytorch_model.bin", {"weight": print})
    with pytest.raises(rj.UserError, match=r"it would run builtins\.print"):
        rj.load_encoder(directory)


def write_torch_file(path, tensors):
    """Writes float32 arrays as `torch.save` does."""

    def rebuild_tensor():
        pass

    class FloatStorage:
        pass

    class TensorPickler(pickle.Pickler):
        def reducer_override(self, array):
            if not isinstance(array, np.ndarray):
                return NotImplemented
            strides = tuple(stride // 4 for stride in array.strides)
            return rebuild_tensor, (memoryview(array), 0, array.shape, strides, False, {})

        def persistent_id(self, storage):
            if not isinstance(storage, memoryview):
                return None
            key = str(len(archive.namelist()))
            archive.writestr(f"model/data/{key}", storage.tobytes())
            return "storage", FloatStorage, key, "cpu", storage.nbytes // 4

    rebuild_tensor.__module__ = "torch._utils"
    rebuild_tensor.__qualname__ = "_rebuild_tensor_v2"
    FloatStorage.__module__ = "torch"
    FloatStorage.__qualname__ = "FloatStorage"
    modules = {
        "torch": SimpleNamespace(FloatStorage=FloatStorage),
        "torch._utils": SimpleNamespace(_rebuild_tensor_v2=rebuild_tensor),
    }
    with zipfile.ZipFile(path, "w") as archive, mock.patch.dict(sys.modules, modules):
        buffer = io.BytesIO()
        TensorPickler(buffer).dump(tensors)
        archive.writestr("model/data.pkl", buffer.getvalue())
