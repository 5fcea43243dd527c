"""`retrieval-jax demo`."""

from argparse import ArgumentParser, Namespace

import retrieval_jax as rj
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.flags import parse_positive_int
from retrieval_jax.cli.trainer import TRAINING_GROUP


def _add_demo_flags(parser: ArgumentParser) -> None:
    parser.epilog = None
    parser.add_argument(
        "--photos", metavar="DIR", help="has one subdirectory per class (default: MNIST digits)"
    )
    parser.add_argument("--workdir", default="runs/demo", help="default: %(default)s")
    parser.add_argument(
        "--steps",
        type=parse_positive_int,
        default=300,
        help="training steps per stage (default: %(default)s)",
    )


def _run_demo(args: Namespace) -> None:
    rj.tune_process()
    from retrieval_demo.lifecycle import run_demo

    run_demo(args.workdir, image_directory=args.photos, steps_per_stage=args.steps)


DEMO = Subcommand(
    name="demo",
    summary="Pre-train, fine-tune, index, search and upgrade a tiny model.",
    group=TRAINING_GROUP,
    add_arguments=_add_demo_flags,
    run=_run_demo,
)
SUBCOMMANDS = (DEMO,)
