"""`python -m moco_jax.finetune --config=finetune_vit_b --config.init=MODEL`."""

from collections.abc import Sequence

from moco_jax.subcommands import CLASSIFY
from retrieval_jax.cli.dispatch import run_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `retrieval-jax classify` with the flags in `argv`."""
    run_subcommand(CLASSIFY, argv, program="python -m moco_jax.finetune")


if __name__ == "__main__":
    main()
