"""Defaults, in a module that the command line can import without JAX."""

DEFAULT_MODEL = "hf:google/siglip-base-patch16-224"  # docs/models.md explains the choice.
DEFAULT_MIN_CONFIDENCE = 0.8  # Of `recognize`, for which no answer is better than a wrong one.
