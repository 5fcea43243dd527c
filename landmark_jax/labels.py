"""A labeled source as arrays: each image's class, loss weight, and whether its label is clean."""

import dataclasses
import hashlib
import logging
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from landmark_jax.settings import StageSettings
from retrieval_jax.base.errors import UserError
from retrieval_jax.data.records import Source, encode_labels
from retrieval_jax.data.sources import open_source
from retrieval_jax.data.subsets import Subset, sample_ranks_within_groups

_MIN_TRAINING_IMAGES = 3  # Clean images of each class that are never held out.
_MIN_CLASSES_FOR_HOLDOUT = 5
_MAX_HELD_OUT_CLASSES = 200
# Combined with the seed, to give each split an independent random stream.
_IMAGE_SPLIT_STREAM = 7
_CLASS_SPLIT_STREAM = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LabeledImages:
    """A subset of a labeled source. Image i has the label `class_names[classes[i]]`.

    Attributes:
      parent: the whole source.
      rows: [N], the images' rows in `parent`, sorted ascending.
      class_names: the label of each class.
      classes: [N], each image's class index.
      clean_mask: bool [N], which labels are trusted, or None if that is unknown.
    """

    parent: Source
    rows: np.ndarray
    class_names: list[str]
    classes: np.ndarray
    clean_mask: np.ndarray | None

    @classmethod
    def from_source(cls, source: Source, clean_source: str | None = None) -> "LabeledImages":
        """Returns all images of `source`. `clean_source` overrides its clean list, by id."""
        class_names, classes = encode_labels(source)
        if clean_source:
            clean_mask: np.ndarray | None = _match_clean_ids(source, open_source(clean_source))
        else:
            clean_mask = source.get_clean_mask()
        return cls(source, np.arange(len(source)), class_names, classes, clean_mask)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def source(self) -> Source:
        return Subset(self.parent, self.rows)

    @property
    def trusted_mask(self) -> np.ndarray:
        """`clean_mask`, or all True if that is None."""
        return np.ones(len(self), bool) if self.clean_mask is None else self.clean_mask

    @property
    def class_sizes(self) -> np.ndarray:
        return np.bincount(self.classes, minlength=len(self.class_names))

    @property
    def fingerprint(self) -> str:
        """A hash of the rows and their clean flags. Checkpoints store it."""
        return hashlib.sha256(self.rows.tobytes() + self.trusted_mask.tobytes()).hexdigest()[:16]

    def select_images(self, mask: np.ndarray) -> "LabeledImages":
        """Returns the images where `mask` is True, with their classes renumbered from 0."""
        retained_classes, classes = np.unique(self.classes[mask], return_inverse=True)
        return dataclasses.replace(
            self,
            rows=self.rows[mask],
            class_names=[self.class_names[index] for index in retained_classes],
            classes=classes.astype(np.int32),
            clean_mask=None if self.clean_mask is None else self.clean_mask[mask],
        )

    def copy_clean_mask(self, superset: "LabeledImages") -> "LabeledImages":
        """Returns these images with the clean flags that they have in `superset`."""
        clean_mask = superset.clean_mask
        if clean_mask is not None:
            clean_mask = clean_mask[np.searchsorted(superset.rows, self.rows)]
        return dataclasses.replace(self, clean_mask=clean_mask)

    def sample_per_class(self, max_count: int) -> "LabeledImages":
        """Returns a deterministic random sample of at most `max_count` images of each class."""
        ranks = sample_ranks_within_groups(self.classes, np.random.default_rng(0))
        return self.select_images(ranks < max_count)

    def hold_out_classes(self, seed: int) -> tuple["LabeledImages", "LabeledImages"]:
        """Splits off a fifth of the classes, if at least five have two or more images.

        Returns:
          The images of the remaining classes, and those of the held-out classes.
        """
        eligible_classes = np.flatnonzero(self.class_sizes >= 2)
        held_out_count = 0
        if len(eligible_classes) >= _MIN_CLASSES_FOR_HOLDOUT:
            held_out_count = min(max(2, len(eligible_classes) // 5), _MAX_HELD_OUT_CLASSES)
        rng = np.random.default_rng([seed, _CLASS_SPLIT_STREAM])
        held_out_classes = rng.choice(eligible_classes, held_out_count, replace=False)
        is_held_out = np.isin(self.classes, held_out_classes)
        return self.select_images(~is_held_out), self.select_images(is_held_out)

    def hold_out_images(self, per_class: int, seed: int) -> tuple["LabeledImages", "LabeledImages"]:
        """Returns the training images, and up to `per_class` clean validation images per class."""
        noisy_group = len(self.class_names)
        groups = np.where(self.trusted_mask, self.classes, noisy_group)
        rng = np.random.default_rng([seed, _IMAGE_SPLIT_STREAM])
        ranks = sample_ranks_within_groups(groups, rng)
        available_counts = np.bincount(groups)[groups] - _MIN_TRAINING_IMAGES
        is_held_out = self.trusted_mask & (ranks < np.minimum(per_class, available_counts))
        return self.select_images(~is_held_out), self.select_images(is_held_out)

    def select_for_stage(self, stage: StageSettings) -> "LabeledImages":
        """Returns the images of `stage.subset`, or raises a `UserError` if they have one class."""
        uses_clean_list = stage.subset == "clean" or stage.noisy_weight != 1
        if uses_clean_list and self.clean_mask is None:
            _log.info("%s has no clean list, so all its labels count as clean.", self.parent.name)
        images = self.select_images(self.trusted_mask) if stage.subset == "clean" else self
        if len(images.class_names) < 2:
            raise UserError(
                f"The subset {stage.subset!r} of {self.parent.name} has {len(images.class_names)} "
                "label(s), and training needs at least 2; put each class in its own directory."
            )
        return images

    def compute_loss_weights(self, stage: StageSettings) -> np.ndarray:
        """Returns float32 [N]: each image's weight in the loss. The mean is 1."""
        weights = np.where(self.trusted_mask, 1.0, stage.noisy_weight)
        class_sizes = self.class_sizes[self.classes]
        if stage.class_weight == "log":
            weights /= np.log(np.maximum(class_sizes, 2))  # 1 / ln(1) would be infinite.
        elif stage.class_weight == "log1p":
            weights /= np.log1p(class_sizes)
        return (weights / weights.mean()).astype(np.float32)


def _match_clean_ids(source: Source, clean_source: Source) -> np.ndarray:
    """Returns bool [N]: whether each id of `source` is in `clean_source`."""
    ids = source.get_ids()
    is_clean = pc.is_in(ids, clean_source.get_ids().cast(ids.type)).to_numpy(zero_copy_only=False)
    missing_count = len(clean_source) - is_clean.sum()
    if missing_count > 0:
        raise UserError(
            f"{missing_count} of the {len(clean_source)} images of data.clean are not in "
            "data.source; both must use the same ids, and their first ids are "
            f"{clean_source.get_id(0)!r} and {source.get_id(0)!r}."
        )
    return is_clean
