"""`retrieval-jax pretrain`, `probe` and `classify`."""

from argparse import ArgumentParser, Namespace

import moco_jax
from retrieval_jax.cli.console import print_metrics
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.flags import load_config_from_flags
from retrieval_jax.cli.trainer import TRAINING_GROUP, add_trainer_flags, get_workdir


def _add_pretrain_flags(parser: ArgumentParser) -> None:
    from moco_jax.settings import MocoSettings

    add_trainer_flags(parser, MocoSettings())


def _run_pretrain(args: Namespace) -> None:
    moco_jax.train(load_config_from_flags(args), get_workdir(args))


PRETRAIN = Subcommand(
    name="pretrain",
    summary="Pre-train an encoder without labels, with MoCo v3.",
    group=TRAINING_GROUP,
    add_arguments=_add_pretrain_flags,
    run=_run_pretrain,
)


def _add_probe_flags(parser: ArgumentParser) -> None:
    from moco_jax.transfer.settings import ProbeSettings

    add_trainer_flags(parser, ProbeSettings())


def _run_probe(args: Namespace) -> None:
    print_metrics(moco_jax.linear_probe(load_config_from_flags(args), get_workdir(args)))


PROBE = Subcommand(
    name="probe",
    summary="Evaluate a frozen encoder with a linear probe.",
    group=TRAINING_GROUP,
    add_arguments=_add_probe_flags,
    run=_run_probe,
)


def _add_classify_flags(parser: ArgumentParser) -> None:
    from moco_jax.transfer.settings import FinetuneSettings

    add_trainer_flags(parser, FinetuneSettings())


def _run_classify(args: Namespace) -> None:
    print_metrics(moco_jax.fine_tune(load_config_from_flags(args), get_workdir(args)))


CLASSIFY = Subcommand(
    name="classify",
    summary="Fine-tune an encoder as a classifier.",
    group=TRAINING_GROUP,
    add_arguments=_add_classify_flags,
    run=_run_classify,
)
SUBCOMMANDS = (PRETRAIN, PROBE, CLASSIFY)
