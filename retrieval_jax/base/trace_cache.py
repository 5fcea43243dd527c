"""A persistent cache of traced functions, inside JAX's compilation cache directory.

JAX looks up an executable by its lowered form, so without this cache it traces every network at
every start. An entry here is looked up by the caller's key, this package's source code, and JAX's
version and configuration. Its file contains the SHA-256 of the content, then the content.
"""

import functools
import hashlib
import importlib.metadata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax import export

from retrieval_jax.base.lazy import IMPORTED_AT
from retrieval_jax.base.paths import is_bucket_path, to_local_path, write_atomically

_MAX_ENTRY_COUNT = 500  # Each entry is under 1 MB.
_CHECKSUM_BYTES = 32


def get_or_compute(key: object, compute_content: Callable[[], bytes]) -> bytes:
    """Returns the cached content for `key`, calling `compute_content` on a cache miss.

    `repr(key)` must identify every input of `compute_content`.
    """
    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    is_enabled = (
        cache_directory
        and not is_bucket_path(cache_directory)
        and jax.config.values["jax_enable_compilation_cache"]
    )
    if not is_enabled or _has_source_changed():
        return compute_content()
    full_key = [key, _get_code_version(), sorted(jax.config.values.items())]
    entry_name = _compute_sha256(repr(full_key).encode()).hex()
    entry_path = to_local_path(cache_directory) / "traces" / entry_name
    content = _read_entry(entry_path)
    if content is not None:
        return content
    content = compute_content()
    if not _has_source_changed():
        with suppress(OSError):  # An unwritable cache only makes the next start slower.
            _write_entry(entry_path, content)
            _evict_oldest_entries(entry_path.parent)
    return content


def cache_trace(key: object, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function`, for use inside `jax.jit`, so that it is traced only for uncached shapes."""

    def call_cached_trace(*arrays: Any) -> Any:
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
        export_function = export.export(jax.jit(function))
        content = get_or_compute((key, shapes), lambda: bytes(export_function(*shapes).serialize()))
        return export.deserialize(bytearray(content)).call(*arrays)

    return call_cached_trace


def _read_entry(path: Path) -> bytes | None:
    """Returns an entry's content, or None if it is missing or its checksum does not match."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content = data[_CHECKSUM_BYTES:]
    return content if data[:_CHECKSUM_BYTES] == _compute_sha256(content) else None


def _write_entry(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_compute_sha256(content) + content)


def _evict_oldest_entries(directory: Path) -> None:
    oldest_first = sorted(directory.glob("[!.]*"), key=lambda path: path.stat().st_mtime)
    for path in oldest_first[:-_MAX_ENTRY_COUNT]:
        path.unlink()


@functools.cache
def _get_code_version() -> tuple[bytes, str, str, str]:
    source_digest = _compute_sha256(b"".join(path.read_bytes() for path in _list_source_files()))
    return source_digest, jax.__version__, jax.default_backend(), importlib.metadata.version("flax")


def _has_source_changed() -> bool:
    """Detects an upgrade during this process, after which the files differ from the loaded code."""
    return any(path.stat().st_ctime > IMPORTED_AT for path in _list_source_files())


def _list_source_files() -> list[Path]:
    # Hidden names are excluded because an editor's lock file may be a dangling symbolic link.
    return sorted(Path(__file__).parents[1].rglob("[!.]*.py"))


def _compute_sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
