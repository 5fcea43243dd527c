"""`evaluate`, in its three modes: by labels, on a benchmark, or from a predictions file."""

from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

import retrieval_jax as rj
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import RESULTS
from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.base.paths import resolve_results_path, write_json
from retrieval_jax.cli import flags
from retrieval_jax.cli.console import print_metrics
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.subcommands import MODELS_GROUP


class _ModeFlags(NamedTuple):
    required: set[str]
    optional: set[str]


# Each of these flags must default to None, which marks it as not passed.
_SEARCH_FLAGS = {"model", "scales", "keep_aspect", "method", "metric", "expand", "rerank"}
_SEARCH_FLAGS |= {"per_query_out", "html"}
_MODES = (
    _ModeFlags({"gallery", "queries"}, _SEARCH_FLAGS | {"k", "encoder_name", "wanted_precision"}),
    _ModeFlags({"data", "model"}, _SEARCH_FLAGS | {"predictions_out"}),
    _ModeFlags({"predictions", "solution"}, set()),
)


def _add_evaluate_flags(parser: ArgumentParser) -> None:
    labels = parser.add_argument_group("evaluation by labels")
    labels.add_argument("--gallery", metavar="VECTORS", help="or a GALLERY")
    labels.add_argument("--queries", metavar="VECTORS")
    labels.add_argument(
        "--k",
        type=flags.parse_positive_int,
        nargs="+",
        help="ranks besides 1 and 100 (default: 5 10)",
    )

    benchmark = parser.add_argument_group("evaluation on a benchmark")
    benchmark.add_argument(
        "--data", metavar="DIR", help="a GLDv2 or Revisited Oxford/Paris directory"
    )
    benchmark.add_argument(
        "--predictions-out", metavar="CSV", help="write GLDv2 predictions for all its queries"
    )

    predictions = parser.add_argument_group("evaluation of a predictions file")
    predictions.add_argument("--predictions", metavar="CSV", help="GLDv2 predictions to score")
    predictions.add_argument("--solution", metavar="CSV", help="the GLDv2 solution file")

    flags.add_model_flags(parser)
    parser.add_argument(
        "--method",
        choices=flags.INDEX_METHODS,
        help="default: auto, which is exact unless that is slow",
    )
    parser.add_argument(
        "--metric",
        choices=flags.SIMILARITY_METRICS,
        help="default: the metric of a GALLERY, otherwise dot",
    )
    parser.add_argument("--rerank", action="store_true", default=None, help=flags.RERANK_HELP)
    parser.add_argument(
        "--expand",
        type=flags.parse_positive_int,
        metavar="N",
        help="alpha query expansion with N neighbors",
    )
    flags.add_target_precision_flag(parser)
    flags.add_json_flag(parser, "the metrics")
    parser.add_argument("--per-query-out", metavar="CSV", help="write each query's result")
    parser.add_argument(
        "--html", metavar="FILE", help="write a page with the worst queries and confused labels"
    )


def _run_evaluate(args: Namespace) -> None:
    rj.tune_process()
    json_path = resolve_results_path(args.json)
    _check_flag_combination(args)
    _check_analysis_paths(args)
    results = _compute_results(args)
    if args.per_query_out is not None:
        rj.write_query_results(results, args.per_query_out)
    if args.html is not None:
        rj.write_failure_report(results, args.html, args.gallery, args.queries, data=args.data)
    results.pop("per_query", None)
    if json_path:
        write_json(json_path, RESULTS, results)
    if "broken" in results:  # The file names each corrupt image; the console shows their count.
        results["broken"] = sum(map(len, results["broken"].values()))
    print_metrics(flatten_dict(results))


def _check_flag_combination(args: Namespace) -> None:
    mode_flags = {name for mode in _MODES for name in mode.required | mode.optional}
    passed_flags = {name for name in mode_flags if getattr(args, name) is not None}
    if not any(mode.required <= passed_flags <= mode.required | mode.optional for mode in _MODES):
        raise UserError(
            "evaluate takes --gallery and --queries (with an optional --k), or --data and --model "
            "(with an optional --predictions-out), or only --predictions and --solution."
        )


def _check_analysis_paths(args: Namespace) -> None:
    """Rejects a path that must not be overwritten, before the slow evaluation."""
    if args.per_query_out is not None:
        from retrieval_jax.evaluation.query_results import resolve_csv_path

        resolve_csv_path(args.per_query_out)
    if args.html is not None:
        from retrieval_jax.reports.grid import resolve_page_path

        resolve_page_path(args.html)


def _compute_results(args: Namespace) -> dict[str, Any]:
    if args.predictions is not None:
        return rj.evaluate_predictions(args.predictions, args.solution)
    model = flags.load_model_from_flags(args)
    options = {
        "method": args.method or "auto",
        "metric": args.metric,
        "expand": args.expand or 0,
        "rerank": bool(args.rerank),
        "per_query": args.per_query_out is not None or args.html is not None,
        **flags.get_embedding_options(args),
    }
    if args.data is not None:
        return rj.evaluate_benchmark(
            args.data, model, predictions_out=args.predictions_out, **options
        )
    if args.k:
        options["ks"] = args.k
    return rj.evaluate(
        args.gallery, args.queries, model, wanted_precision=args.wanted_precision, **options
    )


EVALUATE = Subcommand(
    name="evaluate",
    summary="Evaluate retrieval by labels, or on a benchmark.",
    group=MODELS_GROUP,
    add_arguments=_add_evaluate_flags,
    run=_run_evaluate,
)
