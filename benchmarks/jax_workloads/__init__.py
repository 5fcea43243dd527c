"""This project's implementation of each benchmark, as factories for `benchmarks.worker`."""
