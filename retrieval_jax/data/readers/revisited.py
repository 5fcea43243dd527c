"""The Revisited Oxford and Paris benchmarks: a directory with `gnd_NAME.pkl` and `jpg/`."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.image_formats import detect_image_format
from retrieval_jax.data.images import decode_image
from retrieval_jax.data.readers.files import FileSource
from retrieval_jax.data.records import Record

_JPEG_END_MARKER = b"\xff\xd9"
_GROUND_TRUTH_PATTERN = "gnd_*.pkl"


@dataclass(frozen=True)
class RevisitedBenchmark:
    """The images and the ground truth of one benchmark.

    Attributes:
      gallery: the database images.
      queries: the query images, cropped to their bounding boxes.
      ground_truth: for each query, the gallery indices of its `easy`, `hard` and `junk` images.
    """

    gallery: FileSource
    queries: FileSource
    ground_truth: list[dict[str, list[int]]]


class _BenchmarkSource(FileSource):
    """Appends the end marker to truncated JPEGs, because the official loader accepts those."""

    def __init__(self, root: Path, ids: Sequence[str]):
        paths = [f"{image_id}.jpg" for image_id in ids]
        super().__init__(str(root), root / "jpg", paths, ids, labels=[None] * len(ids))

    def __getitem__(self, index: int) -> Record:
        record = super().__getitem__(index)
        is_jpeg = detect_image_format(record.data) == "JPEG"
        if is_jpeg and not record.data.endswith(_JPEG_END_MARKER):
            return record._replace(data=record.data + _JPEG_END_MARKER)
        return record


class _CroppedQuerySource(_BenchmarkSource):
    def __init__(self, root: Path, ids: Sequence[str], boxes: Sequence[Any]):
        super().__init__(root, ids)
        self._boxes = boxes

    def __getitem__(self, index: int) -> Record:
        record = super().__getitem__(index)
        buffer = io.BytesIO()
        decode_image(record.data).crop(self._boxes[index]).save(buffer, "BMP")
        return record._replace(data=buffer.getvalue())


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only containers, numbers and NumPy arrays. A pickle can otherwise call any function."""

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {
            "numpy.dtype": np.dtype,
            "numpy.ndarray": np.ndarray,
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.core.multiarray.scalar": np.float64(0).__reduce__()[0],
            "_codecs.encode": lambda text, _: text.encode("latin1"),  # How protocol 2 stores bytes.
        }
        qualified_name = f"{module.replace('._core', '.core')}.{name}"
        if qualified_name not in allowed_globals:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return allowed_globals[qualified_name]


def is_revisited_directory(directory: Path) -> bool:
    return (directory / "jpg").is_dir() and any(directory.glob(_GROUND_TRUTH_PATTERN))


def open_revisited_benchmark(root: Path) -> RevisitedBenchmark:
    """Opens the benchmark in `root`.

    Raises:
      UserError: the ground truth is invalid, or an image is missing.
    """
    path = min(root.glob(_GROUND_TRUTH_PATTERN))
    try:
        content = _RestrictedUnpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()
        gallery_ids = list(map(str, content["imlist"]))
        query_ids = list(map(str, content["qimlist"]))
        ground_truth = [
            {group: list(map(int, query[group])) for group in ("easy", "hard", "junk")}
            for query in content["gnd"]
        ]
        boxes = [tuple(map(float, query["bbx"])) for query in content["gnd"]]
        has_empty_box = any(left >= right or top >= bottom for left, top, right, bottom in boxes)
        if len(boxes) != len(query_ids) or has_empty_box:
            raise ValueError("each query needs one box that is not empty")
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        raise UserError(
            f"{path} is not the benchmark's ground truth ({error}); download it again."
        ) from error
    _check_images_exist(root / "jpg", gallery_ids + query_ids)
    return RevisitedBenchmark(
        gallery=_BenchmarkSource(root, gallery_ids),
        queries=_CroppedQuerySource(root, query_ids, boxes),
        ground_truth=ground_truth,
    )


def _check_images_exist(directory: Path, ids: Sequence[str]) -> None:
    missing_ids = [image_id for image_id in ids if not (directory / f"{image_id}.jpg").is_file()]
    if missing_ids:
        raise UserError(
            f"{directory} is missing {len(missing_ids)} images, such as {missing_ids[0]}.jpg; "
            "download them."
        )
