"""Whole PyTorch jobs on a GPU, with the usual optimizations.

These are a loader on all cores, pinned memory, fused attention and a fused optimizer. A large MoCo
batch is processed in chunks.
"""

import math
import os
import sys
import tempfile
import time

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

from benchmarks import vectors
from benchmarks.constants import LANDMARK_DIMENSION, TOP_K
from benchmarks.peer.inputs import (
    ImageDataset,
    TwoViews,
    list_images,
    make_uint8_dataset,
    normalize_pixels,
)
from benchmarks.peer.landmark import CosineLoss
from benchmarks.peer.moco import MocoTrainer
from benchmarks.peer.modes import (
    DEVICE,
    LAYOUT,
    apply_gradients,
    enable_autocast,
    synchronize_device,
)

_LOADER_CHUNK_SIZE = 64  # The number of images that a DataLoader worker returns at a time.
_LOADER_OPTIONS = {"num_workers": len(os.sched_getaffinity(0)), "pin_memory": DEVICE == "cuda"}


def train_preset(preset, data, mode, *counts):
    """Trains, and prints the images per second after the warm-up steps."""
    batch_size, total_steps, warmup_steps = map(int, counts)
    if "landmark" in preset:
        dataset, run_step, network = _build_landmark_job(list_images(data), mode)
    else:
        dataset, run_step, network = _build_moco_job(preset, list_images(data), mode)
    sampler = RandomSampler(dataset, num_samples=batch_size * total_steps)
    chunk_size = min(batch_size, _LOADER_CHUNK_SIZE)
    chunks = iter(DataLoader(dataset, chunk_size, sampler=sampler, **_LOADER_OPTIONS))
    for step in range(total_steps):
        if step == warmup_steps:
            start_time = _read_synchronized_clock()
        run_step([next(chunks) for _ in range(math.ceil(batch_size / chunk_size))])
    print(batch_size * (total_steps - warmup_steps) / (_read_synchronized_clock() - start_time))
    with tempfile.TemporaryFile() as file:
        torch.save(network.state_dict(), file)


def save_model(name, directory):
    timm.models.save_for_hf(timm.create_model(name), directory, safe_serialization=True)


@torch.inference_mode()
def embed_images(model_directory, data, mode):
    encoder = timm.create_model(f"local-dir:{model_directory}", pretrained=True, num_classes=0)
    _compile_blocks(encoder.to(**LAYOUT, dtype=torch.bfloat16).eval(), mode)
    resize = transforms.Resize(248, transforms.InterpolationMode.BICUBIC)
    dataset = make_uint8_dataset(list_images(data), resize, transforms.CenterCrop(224))
    outputs = [
        encoder(normalize_pixels(_concatenate_on_device([pixels])).bfloat16())
        for pixels, _ in DataLoader(dataset, 200, **_LOADER_OPTIONS)
    ]
    embeddings = torch.nn.functional.normalize(torch.cat(outputs).float())
    np.save(f"{model_directory}.npy", embeddings.cpu())


def make_exact_search_round(size, batch_size):
    items = torch.tensor(vectors.generate_uniform_vectors(size), device=DEVICE)
    queries = vectors.generate_vectors(max(batch_size, 200), seed=size)
    batches = vectors.split_queries(queries, batch_size)

    def search_batch(batch):
        chunks = torch.tensor(batch).to(DEVICE).split(1024)
        results = [(chunk @ items.T).topk(TOP_K) for chunk in chunks]
        return [torch.cat(column).cpu() for column in zip(*results, strict=True)]

    return lambda: (sum(len(search_batch(batch)[0]) for batch in batches), {})


def _build_moco_job(preset, files, mode):
    trainer = MocoTrainer(preset, "bf16", chunk_size=None if preset == "resnet50" else 512)
    for backbone in (trainer.online[0], trainer.target[0]):
        _compile_blocks(backbone, mode)

    def run_step(chunks):
        chunks_by_view = zip(*(views for views, _ in chunks), strict=True)
        views = [normalize_pixels(_concatenate_on_device(view)) for view in chunks_by_view]
        trainer.run_step(views, learning_rate=1e-4, momentum=0.99)

    return ImageDataset(files, TwoViews(224, min_area=0.08, blur=True)), run_step, trainer.online


def _build_landmark_job(files, mode):
    labels = torch.tensor(np.unique([file.parent.name for file in files], return_inverse=True)[1])
    encoder = timm.create_model("tf_efficientnet_b0", num_classes=LANDMARK_DIMENSION).to(**LAYOUT)
    criterion = CosineLoss(int(labels.max()) + 1, LANDMARK_DIMENSION).to(DEVICE)
    parameters = [*encoder.parameters(), *criterion.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, fused=True)
    _compile_blocks(encoder, mode)

    def run_step(chunks):
        pixels, indices = zip(*chunks, strict=True)
        with enable_autocast(mode):
            embeddings = encoder(normalize_pixels(_concatenate_on_device(pixels)))
        batch_labels = _concatenate_on_device([labels[torch.cat(indices)]])
        apply_gradients(optimizer, criterion(embeddings.float(), batch_labels))

    flip = transforms.RandomHorizontalFlip()
    return make_uint8_dataset(files, transforms.Resize((224, 224)), flip), run_step, encoder


def _compile_blocks(network, mode):
    """Compiles a ViT per block: the blocks share one graph, which compiles much faster."""
    if mode == "compiled":
        for module in network.blocks if hasattr(network, "cls_token") else [network]:
            module.compile()


def _concatenate_on_device(chunks):
    return torch.cat([chunk.to(DEVICE, non_blocking=True) for chunk in chunks])


def _read_synchronized_clock():
    synchronize_device()
    return time.perf_counter()


if __name__ == "__main__":
    subcommands = {"train": train_preset, "save": save_model, "embed": embed_images}
    subcommands[sys.argv[1]](*sys.argv[2:])
