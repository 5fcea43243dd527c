"""Images that were passed as bytes, such as uploads."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from retrieval_jax.data.images import decode_image, preprocess_image
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.data.records import Record, Source, compute_file_digest


class LazyImage:
    """An image that is decoded on demand. It caches only its preprocessed pixels, which are small.

    Attributes:
      read_bytes: returns the contents of the image file.
      digest: the file's `compute_file_digest`, or b"" before it is first decoded.
    """

    def __init__(self, read_bytes: Callable[[], bytes]):
        self.read_bytes = read_bytes
        self.digest = b""
        self._pixel_cache: dict[Preprocessing, np.ndarray] = {}

    def preprocess_pixels(self, preprocessings: Sequence[Preprocessing]) -> list[np.ndarray]:
        """Returns uint8 [height, width, 3] for each preprocessing.

        The file is decoded once for all uncached ones that have the same `applies_icc_profile`.
        """
        groups: dict[bool, list[Preprocessing]] = {}
        for preprocessing in set(preprocessings) - self._pixel_cache.keys():
            groups.setdefault(preprocessing.applies_icc_profile, []).append(preprocessing)
        for applies_icc_profile, group in groups.items():
            data = self.read_bytes()
            min_side = max(preprocessing.min_side for preprocessing in group)
            image = decode_image(data, min_side, applies_icc_profile)
            for preprocessing in group:
                self._pixel_cache[preprocessing] = preprocess_image(image, preprocessing)
            self.digest = compute_file_digest(data)
        return [self._pixel_cache[preprocessing] for preprocessing in preprocessings]


class InMemorySource(Source):
    """Unlabeled `LazyImage`s, by id."""

    name = "the given images"

    def __init__(self, images_by_id: Mapping[str, LazyImage]):
        self.item_ids = list(images_by_id)
        self.images = list(images_by_id.values())

    @classmethod
    def from_bytes(cls, data_by_id: Mapping[str, bytes]) -> "InMemorySource":
        # Unlike a lambda, the bound method can be pickled.
        return cls({item_id: LazyImage(data.__bytes__) for item_id, data in data_by_id.items()})

    def __len__(self) -> int:
        return len(self.item_ids)

    def __getitem__(self, index: int) -> Record:
        return Record(self.item_ids[index], None, self.images[index].read_bytes())

    def get_id(self, index: int) -> str:
        return self.item_ids[index]

    def get_ids(self) -> pa.Array:
        return pa.array(self.item_ids, pa.string())

    def get_labels(self) -> pa.Array:
        return pa.nulls(len(self), pa.string())

    def get_fingerprint_inputs(self) -> Iterable[object]:
        return (len(image.read_bytes()) for image in self.images)
