"""The code that the linear probe and fine-tuning share: labeled data, validation and results."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from moco_jax.transfer.settings import INIT_WEIGHTS_INPUT, VALIDATION_INPUT, TransferSettings
from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import RESULTS
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.paths import resolve_results_path, write_json
from retrieval_jax.data.records import Source, encode_labels
from retrieval_jax.data.sources import open_source
from retrieval_jax.encoders.embedder import embed
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.encoder import MOMENTUM_PREFIX, Encoder
from retrieval_jax.encoders.loading import load_encoder
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import Mode
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.evaluators import Evaluator
from retrieval_jax.training.logs import read_metrics
from retrieval_jax.training.loop import run_training
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.retrieval_evaluation import (
    get_embedding_options,
    make_retrieval_evaluators,
)
from retrieval_jax.training.run import Run, describe_run, open_training_data
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import TrainState, replace_arrays
from retrieval_jax.training.task import Task

_LOGITS_PER_BLOCK = 2**24
_RESULTS_FILE = "results.json"


@dataclasses.dataclass
class ClassifierTrainer[S: TransferSettings](abc.ABC):
    """Trains K linear classifiers on an encoder's features, and validates them.

    `params["head"]` holds their `kernel` [K, D, C] and `bias` [K, C].
    """

    settings: S

    @abc.abstractmethod
    def make_task(
        self, model_init: ModelInit, schedule: Schedule, devices: Devices, class_count: int
    ) -> Task:
        """Builds the task. Its batches will have the column `label`."""

    @abc.abstractmethod
    def summarize_accuracies(
        self, top1: np.ndarray, top5: np.ndarray, schedule: Schedule
    ) -> dict[str, float]:
        """Returns the validation metrics, given the accuracies [K] of each classifier."""

    def attach_data(self, task: Task, source: Source, labels: np.ndarray) -> tuple[Task, Source]:
        """Returns the task with a column for `labels`, and the source to train on."""
        return dataclasses.replace(task, columns={"label": labels}), source

    def extract_features(self, source: Source, encoder: Encoder) -> Embeddings:
        """Returns the backbone's unnormalized features for each decodable image."""
        raw_encoder = dataclasses.replace(encoder, raw=True)
        return embed(source, raw_encoder, **get_embedding_options(self.settings))

    def train_classifier(self, workdir: Path) -> dict[str, Any]:
        """Trains or resumes, and returns the results that it also writes to results.json."""
        results_path = workdir / _RESULTS_FILE
        resolve_results_path(results_path)  # Fails before training if another file has that name.
        run_training(self._build_run(workdir))

        validation_rows = [row for row in read_metrics(workdir) if "validation/top1" in row]
        results = {"init": self.settings.init, "encoder": _get_encoder_kind(self.settings.init)}
        for name, value in validation_rows[-1].items():
            results[name.removeprefix("validation/")] = value
        hosts.run_on_primary_host(lambda: write_json(results_path, RESULTS, results))
        return results

    def plan_step(self, devices: Devices, size: DataSize) -> PlannedStep:
        """Builds the abstract train step, for `retrieval-jax plan`."""
        model_init = ModelInit.create_abstract(self.settings.model, self.settings.init, None)
        schedule = Schedule.from_settings(self.settings, size.image_count, devices.mesh.size)

        def make_labeled_task(task_devices: Devices, _batch_size: int) -> Task:
            task = self.make_task(model_init, schedule, task_devices, size.class_count)
            return dataclasses.replace(task, columns={"label": np.zeros(1, np.int32)})

        return PlannedStep(make_labeled_task, devices, schedule, {})

    def _build_run(self, workdir: Path) -> Run:
        settings = self.settings
        if not settings.data.validation:
            raise UserError(
                "data.validation is not set; name labeled images with "
                "--config.data.validation=SOURCE."
            )
        source = open_training_data(settings, workdir)
        devices = Devices.from_runtime(settings.shard_weights)
        validation_source = open_source(settings.data.validation)
        class_names, labels = encode_labels(source)
        _check_validation_labels(validation_source, source, class_names)

        model_init = ModelInit.from_workdir_or_init(workdir, settings.model, settings.init)
        schedule = Schedule.from_settings(settings, len(source), devices.mesh.size)
        input_fingerprints = {VALIDATION_INPUT: validation_source.fingerprint}
        with contextlib.suppress(UserError):  # A resumed run does not need `init` to exist.
            initial_encoder = load_encoder(settings.init or "")
            input_fingerprints[INIT_WEIGHTS_INPUT] = initial_encoder.identity.fingerprint
        description = describe_run(settings, source, input_fingerprints)
        task = self.make_task(model_init, schedule, devices, len(class_names))
        task, source = self.attach_data(task, source, labels)

        def compute_validation_metrics(state: TrainState) -> dict[str, float]:
            features = self.extract_features(validation_source, task.extract_encoder(state))
            true_labels = np.searchsorted(
                np.array(class_names, object), np.array(features.labels, object)
            )
            head = hosts.fetch_to_host(state.params["head"])
            ranks = compute_label_ranks(features.vectors, true_labels, head["kernel"], head["bias"])
            # The denominator includes corrupt images, which therefore count as misclassified.
            top1 = (ranks < 1).sum(axis=1) / len(validation_source)
            top5 = (ranks < 5).sum(axis=1) / len(validation_source)
            return self.summarize_accuracies(top1, top5, schedule)

        steps_per_epoch = len(source) // schedule.batch_size
        every_steps = math.ceil(settings.validate_every_epochs * steps_per_epoch)
        evaluators = [
            Evaluator("validation", compute_validation_metrics, every_steps),
            *make_retrieval_evaluators(settings, task),
        ]
        return Run(
            settings=settings,
            workdir=workdir,
            source=source,
            devices=devices,
            schedule=schedule,
            task=task,
            evaluators=evaluators,
            description=description,
        )


def init_classifier_variables(
    model_init: ModelInit, key: Array, pretrained_arrays: Mapping[str, Any], head_kernel: Array
) -> tuple[Any, Any]:
    """Returns the `params` and `batch_stats` of step 0, with `head_kernel` [K, D, C]."""
    image_size = model_init.preprocessing.size
    images = jnp.zeros((1, image_size, image_size, 3))
    encoder_variables = build_network(model_init.architecture).init(key, images, Mode())
    classifier_count, _, class_count = head_kernel.shape
    head = {"kernel": head_kernel, "bias": jnp.zeros((classifier_count, class_count))}
    variables = {
        "params": {"encoder": encoder_variables.get("params", {}), "head": head},
        "batch_stats": {"encoder": encoder_variables.get("batch_stats", {})},
    }
    variables = replace_arrays(variables, pretrained_arrays)
    return variables["params"], variables["batch_stats"]


def compute_label_ranks(
    features: np.ndarray, labels: np.ndarray, kernel: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Counts, for each classifier and image, the other classes that score at least as high.

    Args:
      features: [N, D].
      labels: [N], the true class of each image.
      kernel: [K, D, C].
      bias: [K, C].

    Returns:
      [K, N]. 0 is a correct top-1 prediction.
    """
    block_size = max(1, _LOGITS_PER_BLOCK // bias.size)
    rank_blocks = []
    for start in range(0, len(labels), block_size):
        rows = slice(start, start + block_size)
        logits = features[rows] @ kernel + bias[:, None]
        true_logits = np.take_along_axis(logits, labels[None, rows, None], axis=2)
        rank_blocks.append((logits >= true_logits).sum(axis=2) - 1)
    return np.hstack(rank_blocks)


def _check_validation_labels(
    validation_source: Source, training_source: Source, training_class_names: Sequence[str]
) -> None:
    validation_class_names, _ = encode_labels(validation_source)
    unknown_names = sorted(set(validation_class_names) - set(training_class_names))
    if unknown_names:
        raise UserError(
            f"{len(unknown_names)} labels of {validation_source.name}, such as "
            f"{unknown_names[0]!r}, are not in {training_source.name}; data.validation and "
            "data.source must use the same class names."
        )


def _get_encoder_kind(init: str | None) -> str:
    if not init:
        return "random"
    return "momentum" if init.startswith(MOMENTUM_PREFIX) else "online"
