"""Measures the recall and the false pairs of `duplicates` on real images and synthetic receipts."""

import argparse
import io
import itertools
import tempfile
import time

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import retrieval_jax as rj
from retrieval_jax.data.images import decode_image
from retrieval_jax.data.readers.in_memory import InMemorySource

ORIENTATIONS = [None, *Image.Transpose]


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_near_duplicate(data, rng, reorient):
    """Rescales by 0.3 to 1.5 with a random filter; encodes as JPEG or WebP of quality 40 to 95."""
    image = decode_image(data)
    scale = np.exp(rng.uniform(np.log(0.3), np.log(1.5)))
    size = [max(32, round(scale * side)) for side in image.size]
    image = image.resize(size, Image.Resampling[rng.choice(["BILINEAR", "BICUBIC", "LANCZOS"])])
    if reorient and (orientation := ORIENTATIONS[rng.integers(len(ORIENTATIONS))]) is not None:
        image = image.transpose(orientation)
    return encode_image(image, rng.choice(["JPEG", "WEBP"]), quality=int(rng.integers(40, 96)))


def make_receipt(number):
    """Returns a PNG screenshot that differs from the next one in as little as one digit."""
    image = Image.new("RGB", (540, 1170), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 540, 130), fill=(20, 70, 160))
    text = f"Paid to Example Bakery\n{number / 100:05.2f} EUR\n3 March"
    draw.text((40, 250), text, fill="black", font=ImageFont.load_default(28), spacing=24)
    return encode_image(image, "PNG", compress_level=1)


def evaluate_duplicate_detection(name, originals, args):
    rng = np.random.default_rng(args.seed)
    files = {f"{index} original": content for index, content in enumerate(originals)}
    duplicated = rng.permutation(len(files))[: args.copies]
    for index in duplicated:
        original = files[f"{index} original"]
        files[f"{index} duplicate"] = make_near_duplicate(original, rng, args.reorient)
    with tempfile.TemporaryDirectory() as directory:
        gallery = rj.index(rj.Embeddings(list(files), None, np.ones((len(files), 1))), directory)
        start_time = time.process_time()
        groups = rj.duplicates(gallery, InMemorySource.from_bytes(files))
        cpu_seconds = time.process_time() - start_time
    pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
    true_positives = sum(first.split()[0] == second.split()[0] for first, second in pairs)
    print(
        f"{name}: {len(duplicated)} copies in {len(files)} files; "
        f"recall {true_positives / len(duplicated):.3f}, "
        f"{len(pairs) - true_positives} false pairs, "
        f"{1000 * cpu_seconds / len(files):.1f} ms of CPU time per file"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.copies", description=__doc__)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--copies", type=int, default=500, help="the number of near-duplicates")
    parser.add_argument("--receipts", type=int, default=0, help="the number of synthetic receipts")
    parser.add_argument("--reorient", action="store_true", help="also rotate or mirror each copy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.sources and not args.receipts:
        parser.error("give a source of images, or --receipts")
    for data in args.sources:
        source = rj.open_source(data)
        originals = dict.fromkeys(source[row].data for row in range(min(len(source), 10_000)))
        evaluate_duplicate_detection(data, originals, args)
    if args.receipts:
        evaluate_duplicate_detection("receipts", map(make_receipt, range(args.receipts)), args)


if __name__ == "__main__":
    main()
