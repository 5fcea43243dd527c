"""`retrieval-jax train-compatible`."""

from argparse import ArgumentParser, Namespace

import compat_jax
from landmark_jax.subcommands import print_stage_table
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.flags import load_config_from_flags
from retrieval_jax.cli.trainer import TRAINING_GROUP, add_trainer_flags, get_workdir


def _add_train_flags(parser: ArgumentParser) -> None:
    from compat_jax.settings import CompatSettings

    add_trainer_flags(parser, CompatSettings())


def _run_train(args: Namespace) -> None:
    workdir = get_workdir(args)
    compat_jax.train(load_config_from_flags(args), workdir)
    print_stage_table(workdir)


TRAIN_COMPATIBLE = Subcommand(
    name="train-compatible",
    summary="Train a new encoder to which a live gallery can be upgraded.",
    group=TRAINING_GROUP,
    add_arguments=_add_train_flags,
    run=_run_train,
)
SUBCOMMANDS = (TRAIN_COMPATIBLE,)
