"""Benchmarks and long-running checks. docs/performance.md has the commands and the results."""
