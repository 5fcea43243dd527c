"""Labels the images of an unlabeled source, by the clusters of their verified pairs."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from landmark_jax.labels import LabeledImages
from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import write_atomically
from retrieval_jax.data.records import Source
from retrieval_jax.data.subsets import RelabeledSource
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.evaluation.feature_stores import mine_clusters

_MAX_CLUSTER_SIZE = 30
_MIN_CLUSTER_COUNT = 2
_log = logging.getLogger(__name__)


def is_unlabeled(source: Source) -> bool:
    """Returns whether no image has a label, or all have the same one, such as a directory's."""
    return len(source.get_labels().unique()) == 1


def mine_pseudo_labels(
    source: Source, compute_embeddings: Callable[[], Embeddings], workdir: Path
) -> LabeledImages:
    """Returns the images that are in a cluster, with that cluster as their clean label.

    Args:
      source: all images.
      compute_embeddings: embeds them. It is not called if the result is already stored.
      workdir: where the result is stored, so that a resumed run has the same labels.

    Raises:
      UserError: there are fewer than two clusters.
    """
    path = workdir / f"clusters-{source.fingerprint}.npy"
    if not hosts.run_on_primary_host(path.exists):
        embeddings = compute_embeddings()
        hosts.run_on_primary_host(lambda: _write_clusters(source, embeddings, path))
    with path.open("rb") as file:
        clusters = np.load(file)

    rows = np.flatnonzero(clusters >= 0)
    class_names = [f"cluster-{cluster}" for cluster in range(clusters.max() + 1)]
    _log.info(
        "%s has no labels. Verified pairs link %d of its %d images into %d clusters to train on.",
        source.name,
        len(rows),
        len(source),
        len(class_names),
    )
    labels = pa.array(class_names).take(pa.array(clusters, mask=clusters < 0))
    return LabeledImages(
        parent=RelabeledSource(source, labels),
        rows=rows,
        class_names=class_names,
        classes=clusters[rows].astype(np.int32),
        clean_mask=np.ones(len(rows), bool),
    )


def _write_clusters(source: Source, embeddings: Embeddings, path: Path) -> None:
    clusters = np.full(len(source), -1)
    clusters[source.find_rows(embeddings.ids)] = mine_clusters(
        source, [embeddings], _MAX_CLUSTER_SIZE
    )
    cluster_count = clusters.max() + 1
    if cluster_count < _MIN_CLUSTER_COUNT:
        raise UserError(
            f"{source.name} has no labels, and geometric verification found {cluster_count} "
            f"object(s) with several photos, where training needs {_MIN_CLUSTER_COUNT}; put each "
            "class in its own directory, or add more photos of the same objects."
        )
    with write_atomically(path) as temporary_path:
        np.save(temporary_path, clusters)
