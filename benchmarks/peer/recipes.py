"""The small presets in PyTorch, from the manifests that `split` writes to a saved encoder."""

import argparse
import csv
import itertools
import math
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.peer.inputs import (
    ImageDataset,
    TwoViews,
    embed_dataset,
    make_uint8_dataset,
    normalize_pixels,
)
from benchmarks.peer.landmark import CosineLoss
from benchmarks.peer.moco import MocoTrainer
from benchmarks.peer.modes import DEVICE, apply_gradients, enable_autocast, prepare_network


def train_moco_small(files, labels, mode):
    total_steps = 585
    trainer = MocoTrainer("small", mode)
    dataset = ImageDataset(files, TwoViews(32, min_area=0.2, blur=False))
    batches = iterate_batches(dataset, batch_size=256, total_steps=total_steps, warmup_steps=40)
    for step, rate_factor, views, _ in batches:
        momentum = 1 - 0.01 * compute_cosine_decay(step / total_steps)
        trainer.run_step([normalize_pixels(view) for view in views], 1e-3 * rate_factor, momentum)
    return trainer.backbone, transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32)])


def train_four_steps(files, labels, mode):
    encoder = timm.create_model("tf_efficientnet_b0.ns_jft_in1k", pretrained=True, num_classes=512)
    stages = ((96, 2, 0.1), (96, 3, 0.1), (128, 1, 0.05), (160, 1, 0.05))
    for stage_index, (image_size, epochs, learning_rate) in enumerate(stages):
        if stage_index < 2:
            nn.init.xavier_uniform_(encoder.classifier.weight)
            criterion = CosineLoss(int(labels.max()) + 1, 512)
        network = prepare_network(nn.ModuleList([encoder, criterion]), mode)
        resize = transforms.Resize((image_size, image_size), transforms.InterpolationMode.BICUBIC)
        dataset = make_uint8_dataset(files, resize, transforms.RandomHorizontalFlip())
        optimizer = torch.optim.SGD(network.parameters(), learning_rate, momentum=0.9, fused=True)
        total_steps = epochs * (len(files) // 32)
        batches = iterate_batches(dataset, batch_size=32, total_steps=total_steps, warmup_steps=5)
        train_classifier(encoder, criterion, optimizer, labels, mode, batches)
    return encoder, resize


def train_compat_small(files, labels, mode):
    layers = []
    channels = itertools.pairwise([3, 32, 64, 96, 192])
    for (in_channels, out_channels), stride in zip(channels, [2, 2, 1, 2], strict=True):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    encoder = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, 128))
    criterion = CosineLoss(int(labels.max()) + 1, 128, scale=16, margin=0.1)
    network = prepare_network(nn.ModuleList([encoder, criterion]), mode)
    resize = transforms.Resize((32, 32))
    warp = transforms.RandomAffine(8, (0.075, 0.075), (0.85, 1.15), 8, 2, fill=255)
    optimizer = torch.optim.AdamW(network.parameters(), 4e-3, weight_decay=0.05, fused=True)
    steps_per_epoch = len(files) // 128
    batches = iterate_batches(
        make_uint8_dataset(files, resize, warp),
        batch_size=128,
        total_steps=14 * steps_per_epoch,
        warmup_steps=0.2 * steps_per_epoch,
    )
    train_classifier(encoder, criterion, optimizer, labels, mode, batches)
    return encoder, resize


def train_classifier(encoder, criterion, optimizer, labels, mode, batches):
    for _, rate_factor, pixels, indices in batches:
        optimizer.param_groups[0]["lr"] = rate_factor * optimizer.defaults["lr"]
        with enable_autocast(mode):
            vectors = encoder(normalize_pixels(pixels))
        apply_gradients(optimizer, criterion(vectors.float(), labels[indices].to(DEVICE)))


def iterate_batches(dataset, batch_size, total_steps, warmup_steps):
    """Yields each step's index, fraction of the peak learning rate, pixels and dataset indices."""
    loader = DataLoader(
        dataset, batch_size, shuffle=True, drop_last=True, num_workers=1, persistent_workers=True
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (pixels, indices) in enumerate(itertools.islice(batches, total_steps)):
        if step < warmup_steps:
            rate_factor = step / warmup_steps
        else:
            rate_factor = compute_cosine_decay((step - warmup_steps) / (total_steps - warmup_steps))
        yield step, rate_factor, pixels, indices


def compute_cosine_decay(progress):
    return (1 + math.cos(math.pi * progress)) / 2


def read_manifest(manifest):
    """Returns the files and their class indices."""
    with manifest.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    return [manifest.parent / row["path"] for row in rows], torch.tensor(labels)


def main():
    recipes = {
        "moco_small": train_moco_small,
        "four_steps": train_four_steps,
        "compat_small": train_compat_small,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=recipes)
    parser.add_argument("split_directory", type=Path)
    parser.add_argument("model_file", type=Path)
    parser.add_argument("mode", choices=["bf16", "f32"])
    parser.add_argument(
        "--embed", action="store_true", help="embed the gallery and queries with model_file"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    if not args.embed:
        files, labels = read_manifest(args.split_directory / "train.csv")
        torch.save(recipes[args.preset](files, labels, args.mode), args.model_file)
        return
    encoder, resize = torch.load(args.model_file, weights_only=False)
    for name in ("gallery", "queries"):
        files, _ = read_manifest(args.split_directory / f"{name}.csv")
        dataset = make_uint8_dataset(files, resize)
        vectors = embed_dataset(
            encoder.eval(), dataset, args.mode, worker_count=2, convert_batch=normalize_pixels
        )
        np.save(args.split_directory / f"{name}.npy", vectors)


if __name__ == "__main__":
    main()
