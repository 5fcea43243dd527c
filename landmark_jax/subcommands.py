"""`retrieval-jax train`."""

from argparse import ArgumentParser, Namespace

import landmark_jax
import retrieval_jax as rj
from retrieval_jax.base.paths import PathLike
from retrieval_jax.cli.console import print_table
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.flags import load_config_from_flags
from retrieval_jax.cli.trainer import TRAINING_GROUP, add_trainer_flags, get_workdir


def print_stage_table(workdir: PathLike) -> None:
    """Prints the final metrics of each stage in `workdir`."""
    from landmark_jax.settings import RESULT_SUFFIX

    rows = [
        row | {"stage": "result"} if row["stage"].endswith(RESULT_SUFFIX) else row
        for row in rj.stage_table(workdir)
    ]
    print_table(rows)


def _add_train_flags(parser: ArgumentParser) -> None:
    from landmark_jax.settings import LandmarkSettings

    add_trainer_flags(parser, LandmarkSettings())


def _run_train(args: Namespace) -> None:
    workdir = get_workdir(args)
    landmark_jax.train(load_config_from_flags(args), workdir)
    print_stage_table(workdir)


TRAIN = Subcommand(
    name="train",
    summary="Fine-tune an encoder for retrieval, in stages.",
    group=TRAINING_GROUP,
    add_arguments=_add_train_flags,
    run=_run_train,
)
SUBCOMMANDS = (TRAIN,)
