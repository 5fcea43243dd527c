"""The Python API. JAX is imported after the config is parsed, so a config error is raised fast."""

import logging
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from moco_jax.settings import MocoSettings
from moco_jax.transfer.settings import FinetuneSettings, ProbeSettings
from retrieval_jax.base.paths import PathLike, to_path
from retrieval_jax.base.process import tune_process
from retrieval_jax.config.files import parse_config, to_config_dict
from retrieval_jax.training.logs import read_metrics

if TYPE_CHECKING:
    from retrieval_jax.encoders.encoder import Encoder

_logger = logging.getLogger(__name__)


def default_config() -> ConfigDict:
    """Creates a config for `train`, with the paper's ViT-S recipe.

    Returns:
      A config whose values can be changed. It rejects new keys.
    """
    return to_config_dict(MocoSettings())


def probe_config() -> ConfigDict:
    """Creates a config for `linear_probe`, with the paper's recipe for a ViT on ImageNet.

    Returns:
      A config whose values can be changed. It rejects new keys.
    """
    return to_config_dict(ProbeSettings())


def finetune_config() -> ConfigDict:
    """Creates a config for `fine_tune`, with the paper's recipe for ViT-B on ImageNet.

    Returns:
      A config whose values can be changed. It rejects new keys.
    """
    return to_config_dict(FinetuneSettings())


def train(config: ConfigDict, workdir: PathLike) -> "Encoder":
    """Pre-trains an encoder without labels, or resumes the run in `workdir`.

    Args:
      config: A config from `default_config` or from a pre-training preset.
      workdir: The directory for checkpoints and logs.

    Returns:
      The backbone of the online encoder, without the projector and the predictor.

    Raises:
      UserError: If the config is invalid, or if `workdir` holds a run with another config or
        other data.
    """
    settings = parse_config(config, MocoSettings)
    from moco_jax.run import build_run
    from retrieval_jax.encoders.loading import load_trained_encoder
    from retrieval_jax.training.loop import run_training

    tune_process()
    run_training(build_run(settings, to_path(workdir)))
    _logger.warning("%s", _summarize_evaluation(read_metrics(workdir)))
    return load_trained_encoder(workdir)


def linear_probe(config: ConfigDict, workdir: PathLike) -> dict[str, Any]:
    """Trains linear classifiers on the frozen encoder `config.init`, or resumes doing so.

    Args:
      config: A config from `probe_config` or from a probe preset.
      workdir: The directory for checkpoints, logs and results.json.

    Returns:
      The metrics on `config.data.validation`: `top1`, `top5` and `learning_rate` of the best
      classifier, and `top1_at_RATE` of each one. `init` and `encoder` identify the encoder.

    Raises:
      UserError: If the config is invalid, if `init` or `data.validation` is not set, or if a
        validation label does not occur in the training data.
    """
    settings = parse_config(config, ProbeSettings)
    from moco_jax.transfer.linear_probe import LinearProbeTrainer

    tune_process()
    return LinearProbeTrainer(settings).train_classifier(to_path(workdir))


def fine_tune(config: ConfigDict, workdir: PathLike) -> dict[str, Any]:
    """Trains all weights of `config.init` as a classifier, or resumes doing so.

    Args:
      config: A config from `finetune_config` or from a fine-tuning or transfer preset.
      workdir: The directory for checkpoints, logs and results.json.

    Returns:
      The metrics `top1` and `top5` on `config.data.validation`. `init` and `encoder` identify
      the initial encoder.

    Raises:
      UserError: If the config is invalid, if `data.validation` is not set, or if a validation
        label does not occur in the training data.
    """
    settings = parse_config(config, FinetuneSettings)
    from moco_jax.transfer.fine_tuning import FineTuningTrainer

    tune_process()
    return FineTuningTrainer(settings).train_classifier(to_path(workdir))


def _summarize_evaluation(log_rows: list[dict[str, Any]]) -> str:
    """Compares the retrieval mAP after training with that before it."""
    scores = [row["eval/map@100"] for row in log_rows if "eval/map@100" in row]
    if len(scores) < 2:
        return "Retrieval was not evaluated; set eval.gallery and eval.queries to measure mAP@100."
    summary = f"mAP@100 went from {scores[0]:.3f} at the start to {scores[-1]:.3f}."
    if scores[-1] <= scores[0]:
        return f"{summary} That is no improvement, so keep the initial model."
    return summary
