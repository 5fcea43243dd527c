"""The table of subcommands, and the entry point of the `retrieval-jax` command."""

from collections.abc import Sequence

from retrieval_jax.cli.dispatch import Subcommand, dispatch_subcommand, get_arguments
from retrieval_jax.cli.subcommands import (
    compare,
    data,
    evaluate,
    gallery,
    models,
    runs,
    search,
    serve,
)

# Another package extends the table with an entry point that names a sequence of `Subcommand`.
ENTRY_POINT_GROUP = "retrieval_jax.subcommands"

BUILT_IN_SUBCOMMANDS = (
    data.SPLIT,
    data.PREPARE,
    data.PREPARE_TFDS,
    models.EMBED,
    models.EXPORT,
    evaluate.EVALUATE,
    compare.COMPARE,
    gallery.INDEX,
    search.SEARCH,
    search.RECOGNIZE,
    serve.SERVE,
    gallery.ADD,
    gallery.DELETE,
    gallery.DUPLICATES,
    gallery.REINDEX,
    gallery.COPY,
    runs.PLAN,
    runs.CHECK,
    runs.REPORT,
)


def main(argv: Sequence[str] | None = None, program: str = "retrieval-jax") -> None:
    """Runs the subcommand that `argv` names.

    Args:
      argv: The subcommand's name, then its flags. Defaults to `sys.argv[1:]`.
      program: The command's name in usage messages.

    Raises:
      SystemExit: On a usage error or a `UserError`, and after a subcommand's `--help`.
    """
    arguments = get_arguments(argv)
    table = list(BUILT_IN_SUBCOMMANDS)
    # A built-in subcommand starts without scanning entry points or importing other packages.
    is_built_in = any(arguments[:1] == [subcommand.name] for subcommand in table)
    if not is_built_in:
        table += load_entry_point_subcommands()
    dispatch_subcommand(table, arguments, program)


def load_entry_point_subcommands() -> list[Subcommand]:
    """Imports the subcommands that installed packages register, ordered by entry point name."""
    import importlib.metadata

    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    subcommands = []
    for name in sorted(entry_points.names):
        subcommands.extend(entry_points[name].load())
    return subcommands
