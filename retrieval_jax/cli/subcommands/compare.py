"""`compare`."""

from argparse import ArgumentParser, Namespace

import retrieval_jax as rj
from retrieval_jax.base.formats import RESULTS
from retrieval_jax.base.paths import resolve_results_path, write_json
from retrieval_jax.cli import flags
from retrieval_jax.cli.console import print_table
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.subcommands import MODELS_GROUP


def _add_compare_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="SOURCE", help="labels are optional")
    parser.add_argument("--models", required=True, nargs="+", metavar="MODEL")
    flags.add_precision_flag(parser)
    flags.add_corrupt_fraction_flag(parser)
    flags.add_json_flag(parser, "the results")


def _run_compare(args: Namespace) -> None:
    rj.tune_process()
    json_path = resolve_results_path(args.json)
    results = rj.compare_models(args.data, args.models, **flags.get_embedding_options(args))
    if json_path:
        write_json(json_path, RESULTS, results)
    rows = [
        {
            "model": model["model"],
            "score": model["score"],
            "95% interval": model["interval"] and "{:.3f} to {:.3f}".format(*model["interval"]),
            "images/s": round(model["images_per_second"]),
        }
        for model in results["models"]
    ]
    print_table(rows)
    print(results["conclusion"])


COMPARE = Subcommand(
    name="compare",
    summary="Rank models on your own images, with or without labels.",
    group=MODELS_GROUP,
    add_arguments=_add_compare_flags,
    run=_run_compare,
)
