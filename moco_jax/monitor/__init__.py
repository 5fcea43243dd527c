"""Monitors pre-training for instability, which lowers accuracy without causing divergence."""
