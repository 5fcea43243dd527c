"""The flags and output that the subcommands of all trainers share."""

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.cli.distributed import add_distributed_flag
from retrieval_jax.cli.flags import add_config_flags

if TYPE_CHECKING:
    from retrieval_jax.config.settings import TrainSettings

TRAINING_GROUP = "Training"


def add_trainer_flags(parser: ArgumentParser, defaults: "TrainSettings") -> None:
    """Adds a trainer's flags, and lists its config keys with their `defaults` in `--help`."""
    default_values = flatten_dict(dataclasses.asdict(defaults))
    key_lines = "\n".join(f"  {key}={value}" for key, value in default_values.items())
    parser.usage = "%(prog)s --config=FILE [--workdir=DIR] [--config.KEY=VALUE ...]"
    parser.description = f"{parser.description} Rerun the same command to resume."
    parser.epilog = f"config keys, with the defaults that presets start from:\n{key_lines}"
    add_config_flags(parser)
    parser.add_argument("--workdir", help="for checkpoints and logs (default: runs/CONFIG_NAME)")
    add_distributed_flag(parser)


def get_workdir(args: Namespace) -> Path | str:
    """Returns `--workdir`, which defaults to runs/CONFIG_NAME."""
    if args.workdir is None:
        return Path("runs", Path(args.config).stem)
    return args.workdir
