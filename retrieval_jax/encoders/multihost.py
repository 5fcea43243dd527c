"""Embeds one source on several hosts, each of which ends up with all the vectors."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from retrieval_jax.base import hosts
from retrieval_jax.data.decode_errors import DecodeErrorTracker
from retrieval_jax.data.records import Source
from retrieval_jax.data.subsets import Subset
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.identity import Identity

_ROWS_PER_GATHER = 65_536  # Limited because gathered rows pass through every device's memory.


def embed_on_all_hosts(
    embed_shard: Callable[[Source, DecodeErrorTracker], Iterator[Embeddings]],
    identity: Identity,
    source: Source,
    decode_errors: DecodeErrorTracker,
) -> Iterator[Embeddings]:
    """Yields all embeddings of `source` in order, while this host embeds only its own shard.

    Args:
      embed_shard: embeds a source on this host.
      identity: the identity of the model that `embed_shard` runs.
      source: the images, which must be the same on every host.
      decode_errors: receives the errors of all hosts.
    """
    for start in range(0, len(source), _ROWS_PER_GATHER):
        rows = np.arange(start, min(start + _ROWS_PER_GATHER, len(source)))
        shard = Subset(source, np.array_split(rows, hosts.get_host_count())[hosts.get_host_index()])
        # The local tracker has no limit, because the limit applies to the total over all hosts.
        local_errors = DecodeErrorTracker(source.name, math.inf)
        local_batches = list(embed_shard(shard, local_errors)) if len(shard) else []
        for host_errors in hosts.gather_json(local_errors.reasons):
            decode_errors.add_errors(host_errors)

        local_items = [
            (item_id, label, (digest or b"").hex())
            for batch in local_batches
            for item_id, label, digest in zip(batch.ids, batch.labels, batch.digests, strict=True)
        ]
        items = [item for host_items in hosts.gather_json(local_items) for item in host_items]
        local_bytes = b"".join(batch.vectors.tobytes() for batch in local_batches)
        vector_bytes = b"".join(hosts.gather_bytes(local_bytes))
        if not items:
            continue
        ids, labels, hex_digests = zip(*items, strict=True)
        yield Embeddings(
            ids=ids,
            labels=labels,
            vectors=np.frombuffer(vector_bytes, np.float32).reshape(len(ids), -1),
            encoder=identity,
            broken=decode_errors.reasons,
            digests=map(bytes.fromhex, hex_digests),
            ids_given=source.ids_given,
        )
