"""`python -m compat_jax.refresh SUBCOMMAND`, equivalent to `retrieval-jax refresh SUBCOMMAND`."""

from collections.abc import Sequence

from compat_jax.refresh.subcommands import SUBCOMMANDS
from retrieval_jax.cli.dispatch import dispatch_subcommand, select_nested_subcommands


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the subcommand of `retrieval-jax refresh` that `argv` names."""
    table = select_nested_subcommands(SUBCOMMANDS, "refresh")
    dispatch_subcommand(table, argv, program="python -m compat_jax.refresh")


if __name__ == "__main__":
    main()
