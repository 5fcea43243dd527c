"""Retrieval metrics, by labels and on public benchmarks."""
