"""Applies a function to a batch in chunks, so that only one chunk's activations are in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from retrieval_jax.base.mesh import make_axis_sharding


@dataclass(frozen=True)
class BatchChunker:
    """Splits a batch that is sharded over `mesh` into chunks.

    Attributes:
      chunk_size: The rows of a chunk on each device. None disables chunking.
      mesh: The devices over which the batch is sharded.
    """

    chunk_size: int | None
    mesh: Mesh | AbstractMesh

    def map_batch(
        self, function: Callable[[Any], tuple[Array, Any]], batch: Any
    ) -> tuple[Array, Any]:
        """Applies `function` to each chunk. The backward pass recomputes its activations.

        Args:
          function: Returns an output per row of a chunk, and a pytree of statistics.
          batch: A pytree of arrays [B, ...].

        Returns:
          The outputs [B, ...] in the order of `batch`, and the statistics averaged over chunks.
        """
        chunk_size = self.chunk_size
        device_count = self.mesh.size
        row_count = len(jax.tree.leaves(batch)[0])
        if chunk_size is None or chunk_size * device_count >= row_count:
            return function(batch)

        def split_into_chunks(x: Array) -> Array:
            # Every chunk has `chunk_size` local rows of each device, so no row changes its device.
            x = x.reshape(device_count, -1, chunk_size, *x.shape[1:]).swapaxes(0, 1)
            x = x.reshape(len(x), -1, *x.shape[3:])
            return lax.with_sharding_constraint(x, make_axis_sharding(self.mesh, 1))

        rematerialized = jax.checkpoint(function, prevent_cse=False)
        outputs, statistics = lax.map(rematerialized, jax.tree.map(split_into_chunks, batch))
        outputs = outputs.reshape(-1, device_count, chunk_size, *outputs.shape[2:]).swapaxes(0, 1)
        mean_statistics = jax.tree.map(lambda x: x.mean(axis=0), statistics)
        return outputs.reshape(row_count, *outputs.shape[3:]), mean_statistics
