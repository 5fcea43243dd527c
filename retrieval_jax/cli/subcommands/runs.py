"""The subcommands that precede and follow a training run: `plan`, `check` and `report`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

import retrieval_jax as rj
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import RESULTS
from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.base.paths import resolve_results_path, write_json
from retrieval_jax.cli import flags
from retrieval_jax.cli.console import print_metrics
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.subcommands import RUNS_GROUP


def _add_plan_flags(parser: ArgumentParser) -> None:
    parser.epilog = "--config.KEY=VALUE overrides a config key, as it does for a trainer."
    flags.add_config_flags(parser)
    parser.add_argument("--tpu", help="such as v2-8 or v5e-1 (default: the config's plan.tpu)")
    parser.add_argument("--lower", action="store_true", help="also lower each step for that TPU")
    flags.add_json_flag(parser, "the estimates")


def _run_plan(args: Namespace) -> None:
    json_path = resolve_results_path(args.json)
    plan = rj.plan(flags.load_config_from_flags(args), args.tpu, lower=args.lower)
    if json_path:
        write_json(json_path, RESULTS, plan)
    _print_plan(plan)


def _print_plan(plan: Mapping[str, Any]) -> None:
    """Prints one column per stage, and a last column that says how each value was derived."""
    print(f"A {plan['tpu']} with {plan['devices']} device(s), and {plan['images']:,} images.")
    rows = []
    for name in plan["stages"][0]:
        cells = [_format_cell(stage[name]) for stage in plan["stages"]]
        rows.append([name, *cells, plan["methods"].get(name, "")])
    print(tabulate(rows, disable_numparse=True))


def _format_cell(value: Any) -> Any:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.3f}"
    return value


PLAN = Subcommand(
    name="plan",
    summary="Estimate the memory and time that a config needs on a TPU.",
    group=RUNS_GROUP,
    add_arguments=_add_plan_flags,
    run=_run_plan,
)


def _add_check_flags(parser: ArgumentParser) -> None:
    flags.add_json_flag(parser, "the report, which you can attach to a bug report,")


def _run_check(args: Namespace) -> None:
    rj.tune_process()
    json_path = resolve_results_path(args.json)
    results = rj.check()
    if json_path:
        write_json(json_path, RESULTS, results)
    print_metrics(flatten_dict(results))
    if not results["passed"]:
        raise UserError(
            "The results on these devices differ from the float32 reference; report this as a bug."
        )


CHECK = Subcommand(
    name="check",
    summary="Test and benchmark this machine's devices, in about a minute.",
    group=RUNS_GROUP,
    add_arguments=_add_check_flags,
    run=_run_check,
)


def _add_report_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, nargs="+", action="extend", metavar="DIR")
    parser.add_argument(
        "--simulation", nargs="+", default=[], metavar="FILE", help="from refresh simulate --json"
    )
    parser.add_argument("--out", required=True, metavar="FILE.html")


def _run_report(args: Namespace) -> None:
    rj.tune_process()
    rj.report(args.workdir, args.out, args.simulation)
    print(f"Wrote {args.out}.")


REPORT = Subcommand(
    name="report",
    summary="Write an HTML report on one or more training runs.",
    group=RUNS_GROUP,
    add_arguments=_add_report_flags,
    run=_run_report,
)
