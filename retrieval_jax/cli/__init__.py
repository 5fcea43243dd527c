"""The `retrieval-jax` command: one table of subcommands (`main`) and one dispatcher (`dispatch`).

A module that defines subcommands must import no JAX, because `--help` imports all of them.
"""
