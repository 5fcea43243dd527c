"""Geometric verification: whether two images show the same object, independent of any encoder."""
