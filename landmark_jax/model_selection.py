"""Selects a run's best model by its metrics on held-out images and held-out classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Stored keys of metrics.jsonl.
SEEN_CLASS_METRIC = "held_out/map@100"
UNSEEN_CLASS_METRIC = "held_out/new_class_map@100"

_MIN_GAIN = 0.002
_MIN_GAIN_IN_QUERIES = 0.5  # On a small sample, a gain of under half a query is noise.
_TOLERANCE = 0.005
_SINGLE_CLASS_TOLERANCE = 0.06  # A metric over few classes has a high variance.
_MIN_RELIABLE_QUERY_COUNT = 100

StageSummary = Mapping[str, Any]  # A row of `stage_table`.


class ModelSelector(NamedTuple):
    """The selection rule, whose thresholds depend on the size of the validation set.

    Attributes:
      seen_image_count: the held-out images of classes that are in the training set.
      unseen_image_count: the images of the held-out classes.
      unseen_class_count: the held-out classes.
    """

    seen_image_count: int
    unseen_image_count: int
    unseen_class_count: int

    @property
    def query_count(self) -> int:
        return self.seen_image_count + self.unseen_image_count

    def select_best(self, summaries: Sequence[StageSummary]) -> StageSummary:
        """Returns the best of `summaries`, the first of which is the initial model's."""
        baseline = summaries[0]
        best = baseline
        for candidate in summaries[1:]:
            if self._is_improvement(candidate, best, baseline):
                best = candidate
        return best

    def format_decision(self, baseline: StageSummary, best: StageSummary) -> str:
        """Returns the message that tells the user which model was selected, and why."""
        if not self.query_count:
            return "Too few images are held out to measure a gain, so the starting model is kept."
        if best is baseline:
            return (
                f"No stage outperformed the starting model on {self.query_count} validation "
                "images, so it is kept."
            )
        samples = {
            SEEN_CLASS_METRIC: f"{self.seen_image_count} validation images",
            UNSEEN_CLASS_METRIC: (
                f"{self.unseen_image_count} images of {self.unseen_class_count} held-out classes"
            ),
        }
        gains = [
            f"{baseline[metric]:.3f} to {best[metric]:.3f} on {sample}"
            for metric, sample in samples.items()
            if metric in baseline
        ]
        sentences = [
            f"Stage {best['stage']} did best: mAP@100 went from {', and from '.join(gains)}."
        ]
        if self.query_count < _MIN_RELIABLE_QUERY_COUNT:
            sentences.append("With so few images, this estimate is noisy.")
        sentences.append(
            "The result is that model, with its last layer refitted to the validation images too."
        )
        return " ".join(sentences)

    def _is_improvement(
        self, candidate: StageSummary, best: StageSummary, baseline: StageSummary
    ) -> bool:
        """Returns whether the metrics exceed `best`'s in sum, and none falls below `baseline`'s."""
        class_tolerance = _SINGLE_CLASS_TOLERANCE / max(self.unseen_class_count, 1)
        tolerances = {
            SEEN_CLASS_METRIC: _TOLERANCE,
            UNSEEN_CLASS_METRIC: max(_TOLERANCE, class_tolerance),
        }
        metrics = [metric for metric in tolerances if metric in candidate and metric in baseline]
        min_gain = max(_MIN_GAIN, _MIN_GAIN_IN_QUERIES / max(self.query_count, 1))
        gain = sum(candidate[metric] - best[metric] for metric in metrics)
        return gain > min_gain and all(
            candidate[metric] >= baseline[metric] - tolerances[metric] for metric in metrics
        )
