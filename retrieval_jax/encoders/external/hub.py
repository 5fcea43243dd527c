"""Downloads a model's files from huggingface.co, and distinguishes missing files from failures."""

import errno
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from retrieval_jax.base.errors import UserError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_MAX_REASON_LENGTH = 200


class HubRepository:
    """The files of `ORG/NAME`, or of `ORG/NAME@REVISION` for a branch, tag or commit."""

    def __init__(self, name: str):
        self._name = name
        self._repository, _, self._revision = name.partition("@")
        self._deferred_errors: dict[str, BaseException] = {}
        try:
            cached_config = huggingface_hub.try_to_load_from_cache(
                self._repository, "config.json", revision=self._revision or None
            )
        except (OSError, ValueError) as error:  # The name is malformed, or the cache unreadable.
            raise self._make_download_error("config.json", error) from error
        self._was_cached = isinstance(cached_config, str)

    def find_file(self, file_name: str) -> Path | None:
        """Returns the downloaded file, or None if the model does not have it.

        So that a cached model loads while the hub is unavailable, a failed lookup returns None for
        such a model too. `raise_if_unreachable` then reports the cause.

        Raises:
          UserError: the download failed for any other reason.
        """
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self._repository, file_name, revision=self._revision or None
                )
            )
        except errors.EntryNotFoundError as error:
            # The library wraps any failure of its first request in this error.
            cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code != 404:
                self._deferred_errors[file_name] = cause
                if not self._was_cached:
                    self.raise_if_unreachable(file_name)
            return None
        except Exception as error:  # Hub, HTTP client and disk errors share no base class.
            raise self._make_download_error(file_name, error) from error

    def raise_if_unreachable(self, file_name: str) -> None:
        """Raises UserError if `find_file` returned None for `file_name` after a failed lookup."""
        if error := self._deferred_errors.get(file_name):
            raise self._make_download_error(file_name, error) from error

    def _make_download_error(self, file_name: str, error: BaseException) -> UserError:
        if isinstance(error, errors.RevisionNotFoundError):
            reason = f"it has no revision {self._revision!r}"
            fix = "check the text after @"
        elif isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            reason = f"HTTP status {status}"
            fix = "try again later"
            if status in (401, 403, 404):
                fix = "check the name, HF_TOKEN, and any license that you must accept"
        else:
            message = " ".join(str(error).split())
            reason = f"{type(error).__name__}: {message[:_MAX_REASON_LENGTH]}"
            fix = "check the name and the network, and try again"
            if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                fix = f"make {constants.HF_HUB_CACHE} writable with free space, or set HF_HOME"
        return UserError(
            f"{file_name} of hf:{self._name} cannot be downloaded ({reason}); {fix}, or pass a "
            "directory with the model's files."
        )
