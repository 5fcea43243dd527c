"""Logs and counts the images that cannot be read or decoded, and enforces a limit on them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from retrieval_jax.base.errors import BadRequestError, UserError

DEFAULT_MAX_CORRUPT_FRACTION = 0.05
_logger = logging.getLogger(__name__)


class ImageDecodeError(BadRequestError):
    """One image is missing, corrupt or unsupported. The message gives the reason."""


@contextmanager
def translate_array_record_errors() -> Iterator[None]:
    """Converts ArrayRecord's checksum failure, a plain RuntimeError, to ImageDecodeError."""
    try:
        yield
    except RuntimeError as error:
        if "Corrupted" not in str(error):
            raise
        raise ImageDecodeError("its record in the shard is corrupt") from error


class DecodeErrorTracker:
    """Collects the decode errors of one source.

    Attributes:
      reasons: the error message for each image id.
    """

    def __init__(
        self,
        source_name: str,
        image_count: float,
        max_corrupt_fraction: float = DEFAULT_MAX_CORRUPT_FRACTION,
    ):
        self._source_name = source_name
        self._image_count = image_count
        self._max_corrupt_fraction = max_corrupt_fraction
        self.reasons: dict[str, str] = {}

    def add_errors(self, errors: Mapping[str, str]) -> None:
        """Records error messages by image id, and logs one warning per image.

        Raises:
          ImageDecodeError: the source's only image is in `errors`.
          UserError: all images have failed, or more than `max_corrupt_fraction` of them.
        """
        for image_id, reason in errors.items():
            if self._image_count == 1:
                raise ImageDecodeError(f"{image_id!r} cannot be read: {reason}")
            if image_id not in self.reasons:
                self.reasons[image_id] = reason
                _logger.warning("Skipping %r of %s: %s", image_id, self._source_name, reason)
        if self.reasons:
            self._check_error_count()

    def _check_error_count(self) -> None:
        error_count = len(self.reasons)
        max_error_count = self._max_corrupt_fraction * self._image_count
        if self._max_corrupt_fraction:
            # In a small source, a single corrupt file exceeds any reasonable fraction.
            max_error_count = max(max_error_count, 1)
        if error_count <= max_error_count and error_count != self._image_count:
            return
        image_id, reason = next(iter(self.reasons.items()))
        fix = "repair or remove them and start again"
        if error_count < self._image_count:
            fix += (
                f", or raise max_broken_share ({self._max_corrupt_fraction}), which also lets a "
                "run resume"
            )
        raise UserError(
            f"At least {error_count} of the {self._image_count} images in {self._source_name} "
            f"cannot be read, including {image_id!r} ({reason}); {fix}."
        )
