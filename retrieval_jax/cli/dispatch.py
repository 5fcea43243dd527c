"""The dispatcher: looks a subcommand up in a table, parses its flags and runs it."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from retrieval_jax import __version__
from retrieval_jax.base.passwords import redact_message
from retrieval_jax.cli.distributed import open_host_console

_USAGE_ERROR_STATUS = 2
_METAVAR_HELP = """\
SOURCE is a directory of images or shards, an image, a CSV manifest, packed data, or
  tfds:NAME/SPLIT.
MODEL is a workdir, one checkpoint in it, hf:ORG/NAME[@REVISION], such files on disk, FILE.onnx,
  or ensemble:A,0.8*B.
VECTORS is a SOURCE, a .parquet file or a directory of them, or a .npy file.
GALLERY is a directory that index wrote, or postgresql://USER@HOST:PORT/DATABASE#NAME."""


@dataclasses.dataclass(frozen=True)
class Subcommand:
    """One row of the table of subcommands.

    Attributes:
      name: One word, or two for a nested subcommand such as "refresh run".
      summary: One sentence for `--help`.
      group: The heading under which `--help` lists it.
      add_arguments: Adds its flags to a parser. It must not import JAX.
      run: Executes it with the parsed flags.
    """

    name: str
    summary: str
    group: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]


class _RedactingParser(argparse.ArgumentParser):
    """Removes database passwords from the arguments that a usage error quotes."""

    def error(self, message: str) -> NoReturn:
        super().error(redact_message(message))


def dispatch_subcommand(
    table: Sequence[Subcommand], argv: Sequence[str] | None, program: str
) -> None:
    """Runs the subcommand of `table` that `argv` names, or prints help or a usage error."""
    name, *flags = get_arguments(argv) or [""]
    subcommand = next((row for row in table if row.name == name), None)
    nested_table = select_nested_subcommands(table, name)
    if subcommand is not None:
        run_subcommand(subcommand, flags, f"{program} {name}")
    elif nested_table:
        dispatch_subcommand(nested_table, flags, f"{program} {name}")
    elif name in ("-h", "--help"):
        print(_format_help(table, program))
    elif name == "--version":
        print(__version__)
    else:
        message = f"unknown subcommand {redact_message(name)!r}" if name else "missing subcommand"
        print(f"{_format_help(table, program)}\n\nerror: {message}.", file=sys.stderr)
        sys.exit(_USAGE_ERROR_STATUS)


def run_subcommand(subcommand: Subcommand, argv: Sequence[str] | None, program: str) -> None:
    """Parses `argv` as the flags of `subcommand`, and runs it with logging and error handling."""
    parser = _RedactingParser(
        prog=program,
        description=subcommand.summary,
        epilog=_METAVAR_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    subcommand.add_arguments(parser)
    args, unknown_arguments = parser.parse_known_args(argv)
    if "config_overrides" in args:  # Declared by `flags.add_config_flags`.
        args.config_overrides = unknown_arguments
    elif unknown_arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    with open_host_console(getattr(args, "distributed", None)):
        subcommand.run(args)


def select_nested_subcommands(table: Sequence[Subcommand], parent_name: str) -> list[Subcommand]:
    """Returns the subcommands named "`parent_name` NAME", each renamed to NAME."""
    prefix = f"{parent_name} "
    return [
        dataclasses.replace(subcommand, name=subcommand.name.removeprefix(prefix))
        for subcommand in table
        if subcommand.name.startswith(prefix)
    ]


def get_arguments(argv: Sequence[str] | None) -> list[str]:
    """Returns `argv`, or the arguments of the process if it is None."""
    return sys.argv[1:] if argv is None else list(argv)


def _format_help(table: Sequence[Subcommand], program: str) -> str:
    """Lists the subcommands by group. One that has several names is listed under the first."""
    lines_by_group: dict[str, list[str]] = {}
    listed_functions = set()
    for subcommand in table:
        if subcommand.run not in listed_functions:
            listed_functions.add(subcommand.run)
            line = f"  {subcommand.name:16}  {subcommand.summary}"
            lines_by_group.setdefault(subcommand.group, []).append(line)
    lines = [
        f"usage: {program} SUBCOMMAND [FLAGS]",
        f"{program} SUBCOMMAND --help lists the flags of a subcommand.",
    ]
    for group, group_lines in lines_by_group.items():
        lines += ["", f"{group}:", *group_lines]
    return "\n".join(lines)
