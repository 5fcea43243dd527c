"""Evaluates retrieval during training, on the data that the config keys `eval.*` name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from retrieval_jax.config.settings import TrainSettings
from retrieval_jax.data.sources import open_source
from retrieval_jax.encoders.embedder import Embedder
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.evaluation.benchmarks import detect_protocol, evaluate_benchmark
from retrieval_jax.evaluation.evaluate import HEADLINE_METRICS, evaluate
from retrieval_jax.training.evaluators import Evaluator
from retrieval_jax.training.model_init import load_trainable_encoder
from retrieval_jax.training.state import TrainState
from retrieval_jax.training.task import Task

EVAL_PREFIX = "eval"  # Stored: the metrics are logged as "eval/map@100" and so on.
EvaluateEncoder = Callable[[Encoder | Embedder], Mapping[str, float]]


def get_embedding_options(settings: TrainSettings) -> dict[str, Any]:
    """Returns the keyword arguments of `embed` and `evaluate` that the config determines."""
    return {"precision": settings.precision, "max_broken_share": settings.data.max_broken_share}


def make_retrieval_evaluators(
    settings: TrainSettings, task: Task, at_start: bool = False
) -> list[Evaluator]:
    """Returns the evaluator of `eval.*`, or an empty list if those keys name no data."""
    evaluate_encoder = open_evaluation(settings)
    if evaluate_encoder is None:
        return []

    def compute_metrics(state: TrainState) -> Mapping[str, float]:
        if settings.init and int(state.step) == 0:
            # The run may resize `init`, which would understate the baseline.
            return evaluate_encoder(load_trainable_encoder(settings.init))
        return evaluate_encoder(task.extract_encoder(state))

    return [Evaluator(EVAL_PREFIX, compute_metrics, settings.eval.every_steps, at_start)]


def open_evaluation(settings: TrainSettings) -> EvaluateEncoder | None:
    """Returns a function that evaluates an encoder on `eval.*`, or None if those are not set.

    It opens the data immediately, so that a wrong path stops the run before training.
    """
    if settings.eval.data:
        detect_protocol(settings.eval.data)
        run_evaluation = functools.partial(evaluate_benchmark, settings.eval.data)
    elif settings.eval.gallery and settings.eval.queries:
        gallery = open_source(settings.eval.gallery)
        queries = open_source(settings.eval.queries)
        run_evaluation = functools.partial(evaluate, gallery, queries)
    else:
        return None

    def evaluate_encoder(encoder: Encoder | Embedder) -> dict[str, float]:
        results = run_evaluation(encoder, **get_embedding_options(settings))
        return {name: results[name] for name in HEADLINE_METRICS if name in results}

    return evaluate_encoder
