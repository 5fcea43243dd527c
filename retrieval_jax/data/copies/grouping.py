"""Groups the images of a source that are copies of each other.

The images are visited from the largest to the smallest. Each is compared with the representatives
of the few most similar groups, and joins one of them or starts a group. So the number of
comparisons is linear, and a thumbnail that matches two different images cannot merge their groups.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from retrieval_jax.data.copies.comparison import compute_mismatch
from retrieval_jax.data.copies.descriptor_index import DescriptorIndex
from retrieval_jax.data.copies.frames import Frame, iterate_frames
from retrieval_jax.data.copies.signatures import (
    COARSE_DIMENSION,
    FINE_DIMENSION,
    Signature,
    apply_orientation,
    compute_signature,
    find_matching_orientations,
)
from retrieval_jax.data.decode_errors import DecodeErrorTracker, ImageDecodeError
from retrieval_jax.data.images import resize_image
from retrieval_jax.data.records import Record, Source
from retrieval_jax.data.scan import map_records

_MAX_COMPARED_PIXELS = 2**22
_NEIGHBOR_COUNT = 4
_MAX_COMPARED_GROUPS = 3
_MAX_TRACKED_MEMBERS = 16
_CACHED_IMAGE_COUNT = 8
# Downscaling during decoding pads the image to whole blocks, which misaligns it by up to one pixel.
# That matters little only if the image is then downscaled further.
_MIN_DECODED_SIDE = 4096


def group_copies(source: Source, decode_errors: DecodeErrorTracker) -> dict[str, int]:
    """Finds the images that differ only by size, encoding, rotation or reflection.

    Args:
      source: the images.
      decode_errors: receives the error of each image that cannot be read.

    Returns:
      A group number for the id of each readable image. Copies have the same number.
    """
    signatures_by_id = dict(map_records(source, _summarize_record, decode_errors, "Reading"))
    rows = [row for row in range(len(source)) if source.get_id(row) in signatures_by_id]
    signatures = {row: signatures_by_id[source.get_id(row)] for row in rows}
    # The digest makes the result independent of the order of the files.
    rows.sort(key=lambda row: (-signatures[row].pixel_count, signatures[row].digest))
    groups = _CopyGroups(_FileComparer(source, signatures, decode_errors), signatures)
    progress_bar = tqdm(rows, desc="Comparing", unit=" images", leave=False, disable=None)
    group_numbers = {source.get_id(row): groups.assign_group(row) for row in progress_bar}
    for image_id in decode_errors.reasons:  # A file may have changed since its first read.
        group_numbers.pop(image_id, None)
    return group_numbers


def _summarize_record(record: Record) -> tuple[str, Signature]:
    return record.id, compute_signature(record.data)


class _FileComparer:
    """Compares the files at two rows of a source, frame by frame."""

    def __init__(
        self, source: Source, signatures: dict[int, Signature], decode_errors: DecodeErrorTracker
    ):
        self._source = source
        self._signatures = signatures
        self._decode_errors = decode_errors
        self._read_still_image = functools.lru_cache(_CACHED_IMAGE_COUNT)(
            lambda row: list(self._decode_frames(row))
        )

    def compare_files(self, first_row: int, second_row: int) -> float:
        """Returns the mismatch of the frames that differ most. Copies have at most 1."""
        first = self._signatures[first_row]
        second = self._signatures[second_row]
        for orientation in find_matching_orientations(first, second):
            mismatch = self._compare_in_orientation(first_row, second_row, orientation)
            if mismatch <= 1:
                return mismatch
        return math.inf

    def _compare_in_orientation(
        self, first_row: int, second_row: int, orientation: Image.Transpose | None
    ) -> float:
        is_still_image = self._signatures[first_row].frame_count == 1
        read_frames = self._read_still_image if is_still_image else self._decode_frames
        mismatch = 0.0
        try:
            for first, second in zip(read_frames(first_row), read_frames(second_row), strict=True):
                mismatch = max(mismatch, _compare_frames(first, second, orientation))
                if mismatch > 1:
                    break
        except ImageDecodeError:
            return math.inf
        return mismatch

    def _decode_frames(self, row: int) -> Iterable[Frame]:
        try:
            frames = iterate_frames(self._source[row].data, _MIN_DECODED_SIDE, include_alpha=True)
            yield from map(_limit_size, frames)
        except ImageDecodeError as error:
            self._decode_errors.add_errors({self._source.get_id(row): str(error)})
            raise


class _CopyGroups:
    """The groups so far. A group's representative is its first, and so its largest, image."""

    def __init__(self, comparer: _FileComparer, signatures: dict[int, Signature]):
        self._comparer = comparer
        self._signatures = signatures
        # The indexes hold the descriptors of the representatives, by group number.
        self._coarse_index = DescriptorIndex(COARSE_DIMENSION)
        self._fine_index = DescriptorIndex(FINE_DIMENSION)
        self._member_rows: list[list[int]] = []
        self._group_numbers_by_digest: dict[bytes, int] = {}

    def assign_group(self, row: int) -> int:
        """Adds the image at `row` to a matching or a new group, and returns the group's number."""
        signature = self._signatures[row]
        if signature.digest in self._group_numbers_by_digest:
            return self._group_numbers_by_digest[signature.digest]
        group_number = self._find_matching_group(row)
        if group_number is None:
            group_number = len(self._member_rows)
            self._member_rows.append([row])
            self._coarse_index.add_descriptor(signature.coarse_descriptor)
            self._fine_index.add_descriptor(signature.fine_descriptor)
        elif len(self._member_rows[group_number]) < _MAX_TRACKED_MEMBERS:
            self._member_rows[group_number].append(row)
        self._group_numbers_by_digest[signature.digest] = group_number
        return group_number

    def _find_matching_group(self, row: int) -> int | None:
        mismatches = {
            group_number: self._compare_with_group(row, group_number)
            for group_number in self._select_candidate_groups(self._signatures[row])
        }
        matching_groups = [number for number, mismatch in mismatches.items() if mismatch <= 1]
        if not matching_groups:
            return None
        # A small image may match several groups. It joins one only if both rankings agree.
        nearest_group = matching_groups[0]
        return nearest_group if mismatches[nearest_group] == min(mismatches.values()) else None

    def _select_candidate_groups(self, signature: Signature) -> list[int]:
        """Returns the numbers of a few groups with a similar thumbnail, the nearest first."""
        neighbors = self._fine_index.find_nearest(signature.fine_descriptor, _NEIGHBOR_COUNT)
        neighbors += self._coarse_index.find_nearest(signature.coarse_descriptor, _NEIGHBOR_COUNT)
        candidates = []
        for group_number in dict.fromkeys(neighbors):
            representative = self._signatures[self._member_rows[group_number][0]]
            if find_matching_orientations(representative, signature):
                candidates.append(group_number)
        return candidates[:_MAX_COMPARED_GROUPS]

    def _compare_with_group(self, row: int, group_number: int) -> float:
        """Returns the mismatch with the representative, or infinity if the nearest member differs.

        A heavily compressed representative may match two images that do not match each other.
        """
        representative_row, *other_rows = self._member_rows[group_number]
        mismatch = self._comparer.compare_files(representative_row, row)
        if mismatch > 1 or not other_rows:
            return mismatch
        descriptors = np.stack([self._signatures[other].fine_descriptor for other in other_rows])
        distances = np.linalg.norm(descriptors - self._signatures[row].fine_descriptor, axis=1)
        nearest_row = other_rows[distances.argmin()]
        return mismatch if self._comparer.compare_files(nearest_row, row) <= 1 else math.inf


def _compare_frames(first: Frame, second: Frame, orientation: Image.Transpose | None) -> float:
    mismatch = compute_mismatch(first.image, apply_orientation(second.image, orientation))
    # A copy in a format without transparency has no alpha channel to compare.
    if mismatch > 1 or first.alpha is None or second.alpha is None:
        return mismatch
    second_alpha = apply_orientation(second.alpha, orientation)
    return max(mismatch, compute_mismatch(first.alpha.convert("RGB"), second_alpha.convert("RGB")))


def _limit_size(frame: Frame) -> Frame:
    """Downscales a frame to _MAX_COMPARED_PIXELS, which bounds the time and the cache's memory."""
    width, height = frame.image.size
    scale = math.sqrt(_MAX_COMPARED_PIXELS / (width * height))
    if scale >= 1:
        return frame
    size = (max(1, int(scale * width)), max(1, int(scale * height)))
    image = Image.fromarray(resize_image(frame.image, *size, interpolation="bicubic"))
    return Frame(image, frame.alpha and frame.alpha.resize(size))
