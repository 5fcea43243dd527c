"""Training configs: their keys, files and validation, and the comparison on resume."""
