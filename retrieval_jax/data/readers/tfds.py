"""TensorFlow Datasets (TFDS). Preparing a dataset requires TensorFlow, and reading it does not."""

import functools
import importlib.util
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow_datasets as tfds

from retrieval_jax.base.errors import UserError, make_missing_extra_error
from retrieval_jax.base.paths import PathLike, get_file_size, is_bucket_path, to_local_path, to_path
from retrieval_jax.data.decode_errors import DecodeErrorTracker, translate_array_record_errors
from retrieval_jax.data.readers.packed import raise_open_file_limit
from retrieval_jax.data.records import Record, Source
from retrieval_jax.data.scan import map_records
from retrieval_jax.data.subsets import Subset

# A TFRecord is its length, the length's checksum, the data, and the data's checksum.
_TFRECORD_LENGTH_BYTES = 8
_TFRECORD_CHECKSUM_BYTES = 4
_INDEXING_THREAD_COUNT = 16


class TfdsSource(Source):
    """`tfds:NAME/SPLIT` under TFDS_DATA_DIR. An image's id is SPLIT/INDEX."""

    def __init__(self, name: str):
        self.name = name
        dataset_name, _, self._split = name.removeprefix("tfds:").rpartition("/")
        if not dataset_name or not self._split:
            raise UserError(f"{name} has no split; use the form tfds:NAME/SPLIT.")
        builder = _load_prepared_builder(dataset_name)
        features = dict(builder.info.features.items())
        if not isinstance(features.get("image"), tfds.features.Image):
            raise UserError(f"{name} has no feature named image; choose an image dataset.")
        label_feature = features.get("label")
        self._class_names = None
        if isinstance(label_feature, tfds.features.ClassLabel):
            self._class_names = label_feature.names
        # Other image features, such as masks, are not decoded either, because nothing reads them.
        decoders = {
            key: tfds.decode.SkipDecoding()
            for key, feature in features.items()
            if isinstance(feature, tfds.features.Image)
        }
        try:
            self._examples = _open_examples(builder, self._split, decoders)
        except (ValueError, KeyError, AssertionError) as error:
            splits = ", ".join(builder.info.splits)
            raise UserError(
                f"{name} cannot be opened ({error}); its splits are {splits}."
            ) from error
        self._versioned_name = builder.info.full_name
        self.is_remote = is_bucket_path(builder.data_dir)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Record:
        with translate_array_record_errors():
            example = self._examples[index]
        class_index = example.get("label", -1)  # TFDS stores -1 for a withheld label.
        label = self._class_names[class_index] if self._class_names and class_index >= 0 else None
        return Record(self.get_id(index), label, example["image"])

    def get_id(self, index: int) -> str:
        return f"{self._split}/{index}"

    def get_ids(self) -> pa.Array:
        return pa.array(map(self.get_id, range(len(self))), pa.string())

    def get_labels(self) -> pa.Array:
        return self._labels

    def get_fingerprint_inputs(self) -> Iterable[object]:
        return self._versioned_name, self._split, len(self)

    @functools.cached_property
    def _labels(self) -> pa.Array:
        """TFDS stores each label with its image, so each host reads a shard of all records."""
        from retrieval_jax.base import hosts  # Input workers must not import JAX.

        rows_by_host = np.array_split(np.arange(len(self)), hosts.get_host_count())
        local_labels = map_records(
            Subset(self, rows_by_host[hosts.get_host_index()]),
            lambda record: (record.id, record.label),
            DecodeErrorTracker(self.name, len(self)),
            "Listing",
        )
        labels_by_id: dict[str, str | None] = {}
        for host_labels in hosts.gather_json(list(local_labels)):
            labels_by_id.update(host_labels)
        labels = (labels_by_id.get(self.get_id(index)) for index in range(len(self)))
        return pa.array(labels, pa.string())


def prepare_tfds(name: str, archives: PathLike | None = None) -> dict[str, int]:
    """Downloads and prepares a TFDS dataset under TFDS_DATA_DIR, unless it is already prepared.

    Args:
      name: the dataset's name in the TFDS catalog, such as "imagenet2012".
      archives: the directory of the files that must be downloaded manually, as ImageNet's must.

    Returns:
      The number of examples in each split.

    Raises:
      UserError: the extra `tensorflow` is not installed, `archives` is not a directory, the dataset
        does not exist, or TFDS fails to prepare it.
    """
    if not importlib.util.find_spec("tensorflow"):
        raise make_missing_extra_error("Preparing a TFDS dataset", "tensorflow")
    manual_directory = None if archives is None else to_local_path(archives)
    if manual_directory and not manual_directory.is_dir():
        raise UserError(f"archives must be a directory, got {manual_directory}.")
    builder_name = name.partition("/")[0].partition(":")[0]  # From NAME/CONFIG:VERSION.
    try:
        # The error message below uses this class if it cannot be instantiated.
        builder = tfds.builder_cls(builder_name)
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(f"TFDS has no dataset {name}; see its catalog for the names.") from None
    try:
        builder = tfds.builder(name, data_dir=_get_data_directory())
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(
                manual_dir=manual_directory, try_download_gcs=False
            )
            builder.download_and_prepare(download_config=config, file_format="array_record")
    except Exception as error:  # A dataset's builder can raise any exception type.
        reason = " ".join(str(error).split())
        message = f"TFDS could not prepare {name} ({reason})."
        instructions = " ".join((builder.MANUAL_DOWNLOAD_INSTRUCTIONS or "").split())
        if instructions:
            message += f" Pass TFDS's manual_dir as --archives: {instructions}"
        raise UserError(message) from error
    return {str(split): info.num_examples for split, info in builder.info.splits.items()}


def _open_examples(builder: Any, split: str, decoders: dict[str, Any]) -> Any:
    """Returns a random-access sequence of feature dictionaries."""
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        raise_open_file_limit()
        return builder.as_data_source(split, decoders=decoders)
    parse_example = functools.partial(
        builder.info.features.deserialize_example_np, decoders=decoders
    )
    return _TfRecordReader(builder.info.splits[split].file_instructions, parse_example)


def _get_data_directory() -> str | None:
    """Reads TFDS_DATA_DIR, which TFDS itself reads only once, at import."""
    directory = os.environ.get("TFDS_DATA_DIR")
    return str(to_path(directory)) if directory else None


def _load_prepared_builder(dataset_name: str) -> Any:
    """Returns a read-only builder, which does not run the dataset's generation code."""
    data_directory = _get_data_directory()
    fix = (
        f"run `retrieval-jax prepare-tfds --name={shlex.quote(dataset_name)}`, or set "
        "TFDS_DATA_DIR to a prepared copy"
    )
    try:
        builder = tfds.core.read_only_builder.builder_from_files(
            dataset_name, data_dir=data_directory
        )
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise UserError(f"The TFDS dataset {dataset_name} is not prepared; {fix}.") from None
    supported_formats = (tfds.core.FileFormat.ARRAY_RECORD, tfds.core.FileFormat.TFRECORD, None)
    if builder.info.file_format not in supported_formats:
        raise UserError(
            f"The TFDS dataset {dataset_name} is neither ArrayRecord nor TFRecord; {fix}."
        )
    return builder


class _TfRecordReader:
    """Random access to the examples of TFDS file instructions. It indexes every record at once."""

    def __init__(self, instructions: Sequence[Any], parse_example: Callable[[bytes], Any]):
        self._paths = [to_path(instruction.filename) for instruction in instructions]
        self._parse_example = parse_example
        with ThreadPoolExecutor(_INDEXING_THREAD_COUNT) as executor:
            locations = list(executor.map(self._index_file, range(len(instructions)), instructions))
        self._locations = np.concatenate(locations)

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: int) -> Any:
        file_index, offset, size = self._locations[index].tolist()
        with self._paths[file_index].open("rb") as file:
            file.seek(offset)
            return self._parse_example(file.read(size))

    def _index_file(self, file_index: int, instruction: Any) -> np.ndarray:
        """Returns int64 [N, 3]: the file index, data offset and size of each selected record."""
        path = self._paths[file_index]
        file_size = get_file_size(path)
        locations = []
        offset = 0
        with path.open("rb") as file:
            while offset < file_size:
                file.seek(offset)
                size = int.from_bytes(file.read(_TFRECORD_LENGTH_BYTES), "little")
                data_offset = offset + _TFRECORD_LENGTH_BYTES + _TFRECORD_CHECKSUM_BYTES
                locations.append((file_index, data_offset, size))
                offset = data_offset + size + _TFRECORD_CHECKSUM_BYTES
        if offset != file_size or len(locations) != instruction.examples_in_shard:
            raise UserError(f"{instruction.filename} is corrupt or truncated; copy it again.")
        selection = slice(instruction.skip, instruction.skip + instruction.take)
        return np.array(locations, np.int64).reshape(-1, 3)[selection]
