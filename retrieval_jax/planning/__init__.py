"""Estimates of what a run needs, derived from its traced step, and a self-test of the devices."""
