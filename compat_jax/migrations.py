"""Keeps training runs that earlier releases began resumable."""

from pathlib import Path

from retrieval_jax.base.workdirs import find_latest_checkpoint
from retrieval_jax.checkpoints.reader import read_meta


def has_run_from_random_weights(workdir: Path) -> bool:
    """Returns whether `workdir` has a run that began without `init`.

    Releases without `compat.from_old` began every upgrade that way. Such a run must resume as it
    began, although that key now defaults to true.
    """
    checkpoint = find_latest_checkpoint(workdir)
    return checkpoint is not None and not read_meta(checkpoint)["config"]["init"]
