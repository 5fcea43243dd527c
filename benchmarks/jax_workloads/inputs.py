"""Augments and embeds image files."""

import itertools

import numpy as np
from PIL import Image

import retrieval_jax as rj
from benchmarks.constants import IMAGES_PER_ROUND
from moco_jax.augment.views import TwoViewTransform
from moco_jax.settings import AugmentSettings
from retrieval_jax.data.images import decode_image
from retrieval_jax.data.stream import iterate_training_batches

_BATCH_SIZE = 8


def make_augmentation_round(data, image_size, on_host):
    """Returns a round of the trainer's input pipeline, from files to batches."""
    source = rj.open_source(data)
    make_example = TwoViewTransform(image_size, AugmentSettings(), on_host)
    seeds = itertools.count()
    rj.tune_process()

    def run_round():
        # An open stream would prefetch during the peer's round, so each round opens its own.
        stream = iterate_training_batches(source, make_example, _BATCH_SIZE, next(seeds))
        batch_count = IMAGES_PER_ROUND // _BATCH_SIZE
        image_count = sum(len(next(stream)[0]["pixels"]) for _ in range(batch_count))
        stream.close()
        return image_count, {}

    return run_round


def make_embedding_round(model, data, output_stem):
    rj.tune_process()
    encoder = rj.load_encoder(f"hf:{model}")
    return lambda: (rj.embed_to_file(data, encoder, f"{output_stem}.parquet"), {})


def write_resized_images(data, output_directory, count, size):
    """Writes `count` JPEG files of `size`. Added noise gives upscaled files a realistic size."""
    images = [decode_image(record.data) for record in itertools.islice(rj.open_source(data), count)]
    width, height = size
    noise = np.random.default_rng(0).normal(0, 4, (height, width, 1)).astype(np.int16)
    output_directory.mkdir()
    for index, image in zip(range(count), itertools.cycle(images)):
        pixels = (np.asarray(image.resize(size)) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(output_directory / f"{index}.jpg", quality=92)
    return output_directory


def read_peer_embeddings(manifest):
    """Reads the vectors that `benchmarks.peer.recipes --embed` wrote next to `manifest`."""
    source = rj.open_source(manifest)
    vectors = np.load(manifest.with_suffix(".npy"))
    return rj.Embeddings(source.get_ids().to_pylist(), source.get_labels().to_pylist(), vectors)
