"""`python -m compat_jax.main --config=configs/compat_r50.py --config.old_model=MODEL`."""

from collections.abc import Sequence

from compat_jax.subcommands import TRAIN_COMPATIBLE
from retrieval_jax.cli.dispatch import run_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `retrieval-jax train-compatible` with the flags in `argv`."""
    run_subcommand(TRAIN_COMPATIBLE, argv, program="python -m compat_jax.main")


if __name__ == "__main__":
    main()
