"""Local and Cloud Storage paths, atomic writes, and versioned JSON files."""

import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from retrieval_jax.base.errors import UserError, make_missing_extra_error
from retrieval_jax.base.formats import RESULTS, Format
from retrieval_jax.base.passwords import is_connection_string, redact_url
from retrieval_jax.base.staging import create_staging_directory

PathLike = str | os.PathLike[str]
_COPY_BUFFER_BYTES = 2**24


def to_local_path(path: PathLike) -> Path:
    """Converts a user's path to a `Path`, and expands `~`.

    Raises:
      UserError: `path` is empty, a URL, or a database connection string.
    """
    if is_connection_string(str(path)) and not os.path.exists(path):
        raise UserError(
            "A database's address cannot be used here. Only a gallery can be in a database, "
            "and its URI has the form postgresql://USER@HOST:PORT/DATABASE#NAME."
        )
    if "://" in str(path):  # Path("gs://bucket") would name a local directory called "gs:".
        raise UserError(
            f"{redact_url(str(path))} is not a local path; mount or copy it, and pass that "
            "directory."
        )
    if not str(path):
        raise UserError("A path is empty; pass a file or a directory.")
    return Path(os.path.expanduser(path))


def to_path(path: PathLike) -> Path:
    """Converts a local or a gs:// path. The latter becomes an `epath.Path`, which is like `Path`.

    Raises:
      UserError: `path` is neither of those, or its bucket is not accessible.
    """
    if not is_bucket_path(path):
        return to_local_path(path)
    if isinstance(path, str):
        return _to_bucket_path(path)
    return cast(Path, path)


def _to_bucket_path(url: str) -> Path:
    if not importlib.util.find_spec("gcsfs"):
        raise make_missing_extra_error(url, "gcs")
    import fsspec
    from etils import epath

    # If TensorFlow is installed, epath would use its file system, which has other credentials.
    os.environ["EPATH_USE_TF"] = "0"
    epath.gpath._is_tf_installed.cache_clear()  # Any earlier path has cached the result.

    # Other hosts and libraries write to the bucket too, so a cached listing would become stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
    try:
        epath.Path(url).exists()
    except Exception as error:  # google-auth, aiohttp and gcsfs share no exception class.
        raise UserError(f"{url} cannot be reached ({error}); check your access to it.") from error
    return cast(Path, epath.Path(url))


def is_bucket_path(path: PathLike) -> bool:
    return str(path).startswith("gs://")


def is_database_uri(uri: object) -> bool:
    return isinstance(uri, str) and uri.startswith(("postgresql://", "postgres://"))


def to_absolute_path(path: Path) -> Path:
    """Resolves a local path, including symbolic links. A bucket path is returned unchanged."""
    return path if is_bucket_path(path) else path.resolve()


def list_directory(directory: Path) -> list[Path]:
    """Returns the non-hidden entries sorted by name, or [] if `directory` does not exist."""
    if not directory.is_dir():
        return []
    names = sorted(path.name for path in directory.iterdir())
    return [directory / name for name in names if not name.startswith(".")]


def get_file_size(path: Path) -> int:
    """Returns the size in bytes of a local file or a bucket object."""
    size_attribute = "length" if is_bucket_path(path) else "st_size"
    return int(getattr(path.stat(), size_attribute))


def copy_file(source: Path, target: Path) -> None:
    """Copies a file. Either path may be in a bucket."""
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _COPY_BUFFER_BYTES)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields a local temporary path, and moves it to `target` if the block raises no exception."""
    target = to_absolute_path(target)
    if is_bucket_path(target):
        staging_parent = Path(tempfile.gettempdir())
    else:
        staging_parent = target.parent
        staging_parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(staging_parent, target.name) as staging_directory:
        temporary_path = staging_directory / target.name
        yield temporary_path
        if is_bucket_path(target):
            copy_file(temporary_path, target)  # An object appears only when its upload is complete.
        else:
            temporary_path.replace(target)


@contextmanager
def create_output_directory(target: Path) -> Iterator[Path]:
    """Yields an empty temporary directory that becomes `target` on success.

    A bucket cannot rename a directory, so there `target` itself is yielded, and the caller must
    write its manifest last.

    Raises:
      UserError: `target` exists and is not an empty directory.
    """
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists; choose a new directory, or delete it first.")
    if is_bucket_path(target):
        yield target
        return
    with write_atomically(target) as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory


def check_overwritable(
    path: Path, has_expected_format: Callable[[Path], bool], description: str
) -> Path:
    """Returns `path` if it is absent, empty, or an earlier output. Call it before computing.

    Args:
      path: the output file.
      has_expected_format: tests whether an existing file is an output of the same kind.
      description: that kind of output, with its article, such as "a results file".

    Raises:
      UserError: writing `path` would destroy an unrelated file.
    """
    if not path.exists():
        return path
    if path.is_file() and (get_file_size(path) == 0 or has_expected_format(path)):
        return path
    raise UserError(
        f"{path} exists and is not {description} from retrieval-jax; choose another name."
    )


def has_json_format(path: Path, file_format: Format) -> bool:
    """Returns whether `path` is a JSON file of `file_format`, in any version."""
    try:
        return path.is_file() and bool(json.loads(path.read_bytes())["format"] == file_format.name)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def resolve_results_path(path: PathLike | None) -> Path | None:
    """Converts the value of `--json`, and checks that it may be overwritten."""
    if path is None:
        return None
    return check_overwritable(
        to_path(path), lambda existing: has_json_format(existing, RESULTS), "a results file"
    )


def read_json(path: Path, file_format: Format) -> dict[str, Any]:
    """Reads a file that `write_json` wrote.

    Raises:
      UserError: the file is missing, is not of `file_format`, or has a newer version.
    """
    if not has_json_format(path, file_format):
        raise UserError(f"{path} is missing, damaged or not in the format {file_format.name}.")
    content: dict[str, Any] = json.loads(path.read_bytes())
    file_format.check_header(content, path)
    return content


def write_json(path: Path, file_format: Format, content: Mapping[str, Any]) -> None:
    """Atomically writes `content`, preceded by the name and version of `file_format`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps({**file_format.to_header(), **content}, indent=2) + "\n"
        )
