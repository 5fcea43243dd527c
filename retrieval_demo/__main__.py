"""`python -m retrieval_demo`."""

from collections.abc import Sequence

from retrieval_demo.subcommands import DEMO
from retrieval_jax.cli.dispatch import run_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `retrieval-jax demo` with the flags in `argv`."""
    run_subcommand(DEMO, argv, program="python -m retrieval_demo")


if __name__ == "__main__":
    main()
