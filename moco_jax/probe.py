"""`python -m moco_jax.probe --config=probe_vit --config.init=MODEL`."""

from collections.abc import Sequence

from moco_jax.subcommands import PROBE
from retrieval_jax.cli.dispatch import run_subcommand


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `retrieval-jax probe` with the flags in `argv`."""
    run_subcommand(PROBE, argv, program="python -m moco_jax.probe")


if __name__ == "__main__":
    main()
