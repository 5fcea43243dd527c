"""A fake Cloud Storage server on loopback, with the part of the JSON API that our clients call."""

import base64
import hashlib
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

_TIMESTAMP = "2027-01-01T00:00:00.000Z"
_MULTIPART_BODY = re.compile(
    rb"(?s)--\S+(\r?\n).*?\1\1(?P<metadata>.*?)\1--.*?\1\1(?P<data>.*)\1--\S+\s*"
)


class StoredObject(NamedTuple):
    data: bytes
    metadata: dict


class _Response(NamedTuple):
    status: HTTPStatus
    content: bytes | dict = b""
    headers: dict | None = None


@contextmanager
def serve_fake_gcs():
    """Serves gs://bucket. Yields its objects by name, and the environment for its clients."""
    with _Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        yield server.objects, _make_client_environment(f"127.0.0.1:{server.server_port}")
        server.shutdown()


def _make_client_environment(host):
    return {
        "STORAGE_EMULATOR_HOST": f"http://{host}",
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{host}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
        "GCE_METADATA_ROOT": host,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "NO_GCE_CHECK": "true",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }


class _Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.objects = {}
        self.resumable_uploads = {}
        self.counter = itertools.count(1)  # For generations and upload ids.
        self.lock = threading.Lock()


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            response = self.route_request(url.path, dict(parse_qsl(url.query)), body)
        data = response.content
        if not isinstance(data, bytes):
            data = json.dumps(data).encode()
        self.send_response(response.status)
        for key, value in (response.headers or {}).items():
            self.send_header(key, value)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *_):
        pass

    def route_request(self, path, query, body):
        if path.startswith("/upload"):
            return self.upload_object(query, body)
        match = re.search(r"/b/bucket(?P<objects>/o)?/?(?P<name>.*)", path)
        if not match:
            return _make_error_response(HTTPStatus.NOT_FOUND)
        name = unquote(match["name"])
        if not name:
            content = self.list_objects(query) if match["objects"] else {"name": "bucket"}
            return _Response(HTTPStatus.OK, content)
        if name not in self.server.objects:
            return _make_error_response(HTTPStatus.NOT_FOUND)
        if self.command == "DELETE":
            del self.server.objects[name]
            return _Response(HTTPStatus.NO_CONTENT)
        if query.get("alt") == "media":
            return self.download_object(self.server.objects[name])
        return _Response(HTTPStatus.OK, self.server.objects[name].metadata)

    def download_object(self, stored):
        headers = {"x-goog-generation": stored.metadata["generation"], "x-goog-metageneration": 1}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not byte_range:
            return _Response(HTTPStatus.OK, stored.data, headers)
        size = len(stored.data)
        start = int(byte_range[1])
        stop = min(int(byte_range[2] or size) + 1, size)
        if start >= stop:
            return _Response(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return _Response(HTTPStatus.PARTIAL_CONTENT, stored.data[start:stop], headers)

    def list_objects(self, query):
        prefix = query.get("prefix", "")
        items = []
        directories = set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            first_component, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                directories.add(f"{prefix}{first_component}/")
            else:
                items.append(self.server.objects[name].metadata)
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(directories)}

    def upload_object(self, query, body):
        if "id" in query:
            return self.continue_resumable_upload(query["id"], body)
        if query["uploadType"] == "resumable":
            upload_id = str(next(self.server.counter))
            self.server.resumable_uploads[upload_id] = (query | json.loads(body), bytearray())
            location = f"http://{self.headers['Host']}/upload?id={upload_id}"
            return _Response(HTTPStatus.OK, {}, {"Location": location})
        if query["uploadType"] == "multipart":
            match = _MULTIPART_BODY.fullmatch(body)
            return self.store_object(query | json.loads(match["metadata"]), match["data"])
        return self.store_object(query, body)

    def continue_resumable_upload(self, upload_id, chunk):
        parameters, data = self.server.resumable_uploads[upload_id]
        data.extend(chunk)
        if self.headers["Content-Range"].endswith("*"):  # The total size is not known yet.
            headers = {"Range": f"bytes=0-{len(data) - 1}"}
            return _Response(HTTPStatus.PERMANENT_REDIRECT, headers=headers)
        return self.store_object(parameters, bytes(data))

    def store_object(self, parameters, data):
        name = parameters["name"]
        existing = self.server.objects.get(name)
        generation = existing.metadata["generation"] if existing else "0"
        if parameters.get("ifGenerationMatch", generation) != generation:
            return _make_error_response(HTTPStatus.PRECONDITION_FAILED)
        metadata = {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(data)),
            "generation": str(next(self.server.counter)),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
            "timeCreated": _TIMESTAMP,
            "updated": _TIMESTAMP,
        }
        self.server.objects[name] = StoredObject(data, metadata)
        return _Response(HTTPStatus.OK, metadata)


def _make_error_response(status):
    return _Response(status, {"error": {"code": status.value, "message": status.phrase}})
