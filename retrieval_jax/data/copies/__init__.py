"""Finds the image files that are copies of each other, for `duplicates`."""
