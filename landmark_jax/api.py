"""The Python API of landmark training."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from landmark_jax.settings import LandmarkSettings, StageSettings
from retrieval_jax.base.formats import WORKDIR
from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.base.paths import PathLike, has_json_format, read_json, to_path
from retrieval_jax.base.process import tune_process
from retrieval_jax.base.workdirs import DESCRIPTION_FILE, find_latest_checkpoint
from retrieval_jax.config.files import parse_config, to_config_dict
from retrieval_jax.config.resume import migrate_config

if TYPE_CHECKING:
    from retrieval_jax.encoders.encoder import Encoder

_log = logging.getLogger(__name__)


def default_config() -> ConfigDict:
    """Creates the default landmark config, for a config file to modify.

    Returns:
      A config with a single stage that trains on all images. It rejects unknown keys.
    """
    return to_config_dict(LandmarkSettings())


def stage(**keys: Any) -> ConfigDict:
    """Creates an entry for `config.stages`.

    Args:
      **keys: the stage's keys that differ from their defaults, such as `epochs=2`.

    Returns:
      The stage's config. Its values are validated by `train`.

    Raises:
      TypeError: a key is unknown.
    """
    return to_config_dict(StageSettings(**keys))


def train(config: ConfigDict, workdir: PathLike) -> "Encoder":
    """Trains the stages in the order of their names, or resumes the run in `workdir`.

    Args:
      config: a config from `default_config` or `retrieval_jax.load_config`.
      workdir: the directory or bucket path for checkpoints and logs.

    Returns:
      The last stage's encoder or, with `keep_best`, the best encoder on the held-out images.

    Raises:
      UserError: the config or its data is invalid, `workdir` is in use or has a different run, or
        training diverged.
    """
    settings = parse_config(config, LandmarkSettings)
    workdir_path = to_path(workdir)
    settings = _restore_earlier_revision(settings, workdir_path)
    # Imported late, so that a config error is reported without waiting for JAX to load.
    from landmark_jax.stages import StagedTrainer

    tune_process()
    return StagedTrainer(settings, workdir_path).train_stages()


def _restore_earlier_revision(settings: LandmarkSettings, workdir: Path) -> LandmarkSettings:
    """Returns the workdir's stored settings if they are an earlier revision of the same preset.

    The keys that may change on resume keep their values from `settings`.
    """
    description_path = workdir / DESCRIPTION_FILE
    if not has_json_format(description_path, WORKDIR) or not find_latest_checkpoint(workdir):
        return settings
    description = read_json(description_path, WORKDIR)
    if description["trainer"] != settings.trainer:
        return settings
    stored_config = migrate_config(description["config"], LandmarkSettings, description_path)
    has_same_stages = stored_config["stages"].keys() == settings.stages.keys()
    if stored_config["revision"] >= settings.revision or not has_same_stages:
        return settings

    _log.warning(
        "%s was started with revision %d of this config, and resumes with that revision.",
        workdir,
        stored_config["revision"],
    )
    mutable_values = {
        key: value
        for key, value in flatten_dict(dataclasses.asdict(settings)).items()
        if settings.is_mutable_on_resume(key)
    }
    config = ConfigDict(stored_config, type_safe=False)
    config.update_from_flattened_dict(mutable_values)
    return parse_config(config, LandmarkSettings)
