"""The Python API of compatible training."""

from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from compat_jax.settings import CompatSettings
from retrieval_jax.base.paths import PathLike, to_path
from retrieval_jax.base.process import tune_process
from retrieval_jax.config.files import parse_config, to_config_dict

if TYPE_CHECKING:
    from retrieval_jax.encoders.encoder import Encoder


def default_config() -> ConfigDict:
    """Creates the default config: that of landmark training, with the RACT loss.

    Returns:
      A new mutable config, for a config file to change.
    """
    return to_config_dict(CompatSettings())


def train(config: ConfigDict, workdir: PathLike) -> "Encoder":
    """Trains a successor to `config.old_model`, or a first generation if that is None.

    Args:
      config: a config with the keys of `default_config`.
      workdir: the directory for checkpoints and logs. An existing run in it is resumed.

    Returns:
      The trained encoder.

    Raises:
      UserError: if the config is invalid, the old model has another dimension than a compatibility
        loss needs, or the config or data differ from those of the run in `workdir`.
    """
    settings = parse_config(config, CompatSettings)
    # The import is deferred so that an invalid config fails before JAX loads.
    from compat_jax.stages import CompatTrainer

    tune_process()
    return CompatTrainer(settings, to_path(workdir)).train_stages()
