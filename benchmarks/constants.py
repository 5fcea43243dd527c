"""Workload sizes that the JAX and the PyTorch benchmarks share."""

import shutil
from typing import NamedTuple


class MocoSizes(NamedTuple):
    """The sizes of a MoCo model. A ResNet has no `patch_size`, `depth` or `heads`."""

    image_size: int
    patch_size: int | None
    width: int
    depth: int | None
    heads: int | None
    hidden_width: int
    output_width: int


MOCO_MODELS = {
    "vit_s": MocoSizes(224, 16, 384, 12, 12, 4096, 256),
    "vit_b": MocoSizes(224, 16, 768, 12, 12, 4096, 256),
    "small": MocoSizes(32, 4, 128, 4, 4, 512, 128),
    "resnet50": MocoSizes(224, None, 2048, None, None, 4096, 256),
}
LANDMARK_DIMENSION = 512
LANDMARK_LEARNING_RATE = 1e-3
IMAGES_PER_ROUND = 600  # For the input pipeline benchmarks.
TOP_K = 100

# A GPU needs larger batches and more steps than two CPU cores to be saturated.
HAS_GPU = shutil.which("nvidia-smi") is not None
BATCH_MULTIPLIER = 8 if HAS_GPU else 1
STEPS_PER_ROUND = 20 if HAS_GPU else 1
