"""`python -m landmark_jax.main --config=configs/landmark_b7.py`."""

from collections.abc import Sequence

from landmark_jax.subcommands import TRAIN
from retrieval_jax.cli.dispatch import run_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `retrieval-jax train` with the flags in `argv`."""
    run_subcommand(TRAIN, argv, program="python -m landmark_jax.main")


if __name__ == "__main__":
    main()
