"""`python -m moco_jax.main --config=configs/vit_b.py`."""

from collections.abc import Sequence

from moco_jax.subcommands import PRETRAIN
from retrieval_jax.cli.dispatch import run_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `retrieval-jax pretrain` with the flags in `argv`."""
    run_subcommand(PRETRAIN, argv, program="python -m moco_jax.main")


if __name__ == "__main__":
    main()
