"""Writes a grid of augmented training examples, which the report shows."""

from pathlib import Path

import numpy as np
from PIL import Image

from retrieval_jax.base.workdirs import SAMPLES_FILE
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.records import Source
from retrieval_jax.data.stream import ExampleTransform

_IMAGE_COUNT = 12
_EXAMPLES_PER_IMAGE = 2
_MAX_GRID_SIZE = 1536  # Pixels.


def write_samples(output_directory: Path, source: Source, make_example: ExampleTransform) -> None:
    """Writes one column per image, with all views of two random examples stacked vertically."""
    rng = np.random.default_rng(0)
    columns = []
    for index in rng.permutation(len(source))[:_IMAGE_COUNT].tolist():
        try:
            examples = [make_example(source[index], rng) for _ in range(_EXAMPLES_PER_IMAGE)]
        except ImageDecodeError:
            continue
        views = np.array([example["pixels"] for example in examples])
        columns.append(views.reshape(-1, *views.shape[-2:]))
    if columns:
        grid = Image.fromarray(np.hstack(columns))
        grid.thumbnail((_MAX_GRID_SIZE, _MAX_GRID_SIZE))
        grid.save(output_directory / SAMPLES_FILE, quality=90)
