"""Queries for the table `arrays`: encoder weights, and the adapter and plan of a refresh."""

import collections
import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from retrieval_jax.encoders.adapter import EmbeddingAdapter
from retrieval_jax.encoders.composite import Model, pack_model, unpack_model
from retrieval_jax.gallery.storage.queries.base import QueryBase

# Stored values of the column `owner`. The owner of an encoder's weights is its id.
_ADAPTER_OWNER = "bridge"
_PLAN_OWNER = "course"
_TEXT_ENCODER_OWNER_PREFIX = "text "
_MAX_BLOB_BYTES = 2**28  # Both databases limit a value to about 1 GB.
_CHUNK_SEPARATOR = "#"


class ArrayQueries(QueryBase):
    def store_encoder(self, model: Model) -> None:
        """Stores a copy of `model`, if it is one of the gallery's encoders and has none yet."""
        encoder_id = model.identity.fingerprint
        encoder = self.state.encoders.get(encoder_id)
        if encoder and not encoder.model_spec:
            arrays: dict[str, Any] = {}
            encoder.model_spec = pack_model(model, arrays)
            encoder.location = None
            self._write_arrays(encoder_id, arrays)

    def read_encoder(self, encoder_id: str) -> Model | None:
        """Returns the gallery's copy of an encoder, or None if it has none."""
        encoder = self.state.encoders.get(encoder_id)
        if not encoder or not encoder.model_spec:
            return None
        return unpack_model(encoder.model_spec, self._read_arrays(encoder_id))

    def delete_encoder(self, encoder_id: str) -> None:
        """Deletes an encoder with its vectors, digests, text encoder and calibration."""
        for table in ("vectors", "digests", "changes", "mined_rows"):
            self._connection.execute(f"DELETE FROM {table} WHERE encoder = ?", [encoder_id])
        self._delete_arrays(encoder_id)
        self._delete_arrays(_TEXT_ENCODER_OWNER_PREFIX + encoder_id)
        self.state.calibrations.pop(encoder_id, None)
        del self.state.encoders[encoder_id]

    def read_adapter(self) -> EmbeddingAdapter | None:
        refresh = self.state.refresh
        if not refresh or not refresh.adapter_kind:
            return None
        return EmbeddingAdapter(refresh.adapter_kind, self._read_arrays(_ADAPTER_OWNER))

    def write_adapter(self, adapter: EmbeddingAdapter | None) -> None:
        self._write_arrays(_ADAPTER_OWNER, adapter.arrays if adapter else {})

    def read_plan_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which a refresh evaluates its gate and fits its adapters."""
        return self._read_arrays(_PLAN_OWNER)

    def write_plan_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._write_arrays(_PLAN_OWNER, arrays)

    def _read_arrays(self, owner: str) -> dict[str, np.ndarray]:
        query = "SELECT name, npy FROM arrays WHERE owner = ?"
        chunks_by_name: dict[str, dict[int, bytes]] = collections.defaultdict(dict)
        for key, chunk in self._connection.execute(query, [owner]):
            name, _, chunk_index = key.partition(_CHUNK_SEPARATOR)
            chunks_by_name[name][int(chunk_index or 0)] = chunk
        return {
            name: np.load(io.BytesIO(b"".join(chunks[index] for index in range(len(chunks)))))
            for name, chunks in chunks_by_name.items()
        }

    def _write_arrays(self, owner: str, arrays: Mapping[str, Any]) -> None:
        """Replaces the arrays of `owner`. A large .npy file continues in NAME#1, NAME#2, ..."""
        self._delete_arrays(owner)
        for name, array in arrays.items():
            npy_file = io.BytesIO()
            np.save(npy_file, np.asarray(array))
            npy_file.seek(0)
            for chunk_index in itertools.count():
                chunk = npy_file.read(_MAX_BLOB_BYTES)
                if not chunk:
                    break
                key = f"{name}{_CHUNK_SEPARATOR}{chunk_index}" if chunk_index else name
                self._connection.insert_rows("arrays", [(owner, key, chunk)])

    def _delete_arrays(self, owner: str) -> None:
        self._connection.execute("DELETE FROM arrays WHERE owner = ?", [owner])
