"""Augments and embeds image files with Pillow, torchvision and timm."""

import random
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import ImageFilter
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms
from torchvision.datasets.folder import IMG_EXTENSIONS, pil_loader

from benchmarks.constants import IMAGES_PER_ROUND
from benchmarks.peer.modes import LAYOUT, enable_autocast, prepare_network

_BATCH_SIZE = 8
_NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class ImageDataset(Dataset):
    """Yields each file's transformed image and its index."""

    def __init__(self, files, transform):
        self.files = files
        self.transform = transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(pil_loader(self.files[index])), index


class TwoViews:
    """The official MoCo v3 augmentation. It returns uint8 pixels, as this project's does."""

    def __init__(self, image_size, min_area, blur):
        self.transforms = [
            transforms.Compose(
                [
                    transforms.RandomResizedCrop(image_size, scale=(min_area, 1.0)),
                    transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                    transforms.RandomGrayscale(p=0.2),
                    transforms.RandomApply([_blur_image], p=blur_probability if blur else 0.0),
                    transforms.RandomSolarize(128, p=solarize_probability),
                    transforms.RandomHorizontalFlip(),
                    transforms.PILToTensor(),
                ]
            )
            for blur_probability, solarize_probability in ((1.0, 0.0), (0.1, 0.2))
        ]

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


def list_images(directory):
    return [file for file in Path(directory).rglob("*") if file.suffix.lower() in IMG_EXTENSIONS]


def make_uint8_dataset(files, *image_transforms):
    return ImageDataset(files, transforms.Compose([*image_transforms, transforms.PILToTensor()]))


def normalize_pixels(pixels):
    """Moves uint8 pixels to the device, and applies ImageNet's mean and standard deviation."""
    return _NORMALIZE(pixels.to(**LAYOUT) / 255)


def make_augmentation_round(data, image_size):
    torch.set_num_threads(1)
    files = list_images(data)
    augment = TwoViews(image_size, min_area=0.08, blur=True)

    def run_round():
        sample = random.sample(files * (IMAGES_PER_ROUND // len(files) + 1), IMAGES_PER_ROUND)
        for start in range(0, len(sample), _BATCH_SIZE):
            batch_files = sample[start : start + _BATCH_SIZE]
            default_collate([augment(pil_loader(file)) for file in batch_files])
        return len(sample), {}

    return run_round


@torch.inference_mode()
def embed_dataset(encoder, dataset, mode, worker_count=0, convert_batch=lambda batch: batch):
    with enable_autocast(mode):
        loader = DataLoader(dataset, _BATCH_SIZE, num_workers=worker_count)
        outputs = [encoder(convert_batch(batch).to(**LAYOUT)) for batch, _ in loader]
    return torch.nn.functional.normalize(torch.cat(outputs).float()).cpu().numpy()


def load_timm_model(model, mode):
    """Returns a pretrained encoder and its input transform."""
    encoder = timm.create_model(f"hf-hub:{model}", pretrained=True, num_classes=0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(encoder))
    return prepare_network(encoder, mode).eval(), transform


def make_embedding_round(model, data, output_stem, mode, worker_count):
    encoder, transform = load_timm_model(model, mode)

    def run_round():
        dataset = ImageDataset(list_images(data), transform)
        vectors = embed_dataset(encoder, dataset, mode, int(worker_count))
        np.save(output_stem, vectors)
        return len(vectors), {}

    return run_round


def _blur_image(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


if __name__ == "__main__":
    make_embedding_round(*sys.argv[1:])()
