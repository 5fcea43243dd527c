"""`python -m retrieval_jax SUBCOMMAND`, which is equivalent to `retrieval-jax SUBCOMMAND`."""

from retrieval_jax.cli.main import main

if __name__ == "__main__":
    main(program="python -m retrieval_jax")
