"""Writes checkpoints in the background."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from retrieval_jax import __version__
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import CHECKPOINT
from retrieval_jax.base.paths import to_absolute_path
from retrieval_jax.base.workdirs import CHECKPOINTS_DIRECTORY
from retrieval_jax.checkpoints import schema
from retrieval_jax.checkpoints.orbax_library import ocp, summarize_error

_RECORDED_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "grain")


class CheckpointWriter:
    """Saves a workdir's checkpoints atomically, and retains the newest `max_to_keep`."""

    def __init__(self, workdir: Path, max_to_keep: int, class_names: Sequence[str] = ()):
        self._directory = to_absolute_path(workdir / CHECKPOINTS_DIRECTORY)
        self._class_names = class_names
        options = ocp.CheckpointManagerOptions(
            max_to_keep=max_to_keep, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def save_checkpoint(
        self, step: int, arrays_by_item: Mapping[str, Mapping[str, Any]], meta: Mapping[str, Any]
    ) -> None:
        """Starts a save, and returns once the arrays have been copied from the devices.

        Args:
          step: the number of completed training steps.
          arrays_by_item: for each array item, its arrays by name.
          meta: the `meta` item, to which the format, `step` and library versions are added.

        Raises:
          UserError: this save or the previous one failed.
        """
        items = {item: ocp.args.StandardSave(arrays) for item, arrays in arrays_by_item.items()}
        items[schema.META_ITEM] = ocp.args.JsonSave(
            {**CHECKPOINT.to_header(), "step": step, **meta, "libraries": _get_library_versions()}
        )
        if schema.CLASSIFIER_ITEM in arrays_by_item:
            centers = arrays_by_item[schema.CLASSIFIER_ITEM][schema.CENTERS_ARRAY]
            classes = {"labels": self._class_names, "shape": centers.shape[1:]}
            items[schema.CLASSES_ITEM] = ocp.args.JsonSave(classes)
        with self._translate_write_errors():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        with self._translate_write_errors():
            self._manager.close()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"A checkpoint could not be written in {self._directory} "
                f"({summarize_error(error)}). Earlier checkpoints are intact; free disk space, "
                "and run the same command again."
            ) from error


def _get_library_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    return {"retrieval-jax": __version__, **versions}
