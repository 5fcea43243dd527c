"""Compares embedding, search and training speed with another checkout, in interleaved rounds.

Both run the workloads of this checkout, which use only the public API. The ratio is the median of
the per-round ratios of throughput; above 1, this checkout is faster.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.interleave import interleave_rounds
from benchmarks.runner import compute_rates

_THIS_CHECKOUT = Path(__file__).parents[1]


class Case(NamedTuple):
    """A factory in `jax_workloads.public_api`, and its options."""

    name: str
    factory: str
    options: dict
    round_count: int


def list_cases(methods):
    cases = [
        Case("embed, Python", "make_embed_round", {}, 9),
        Case("embed, command", "make_embed_command_round", {}, 5),
    ]
    for method in methods:
        for batch_size in (1, 1000):
            name = f"search, {method}, batch {batch_size:,}"
            options = {"method": method, "batch_size": batch_size}
            cases.append(Case(name, "make_vector_search_round", options, 11))
    return [
        *cases,
        Case("search, one image per call", "make_image_search_round", {}, 11),
        Case("search, command", "make_search_command_round", {}, 7),
        Case("training step, moco_small", "make_training_round", {}, 3),
    ]


def write_random_images(directory, count=40):
    """Writes 640 x 480 JPEG files: a smooth background with noise, which decodes like a photo."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(count):
        background = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8))
        pixels = np.asarray(background.resize((640, 480))) + rng.integers(-8, 9, (480, 640, 1))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(directory / f"{index}.jpg", quality=90)
    return directory


def build_worker_command(python, checkout, workdir, case, inputs):
    """Returns a command that imports `benchmarks` from here and the rest from `checkout`."""
    if not workdir.exists():
        workdir.mkdir()
        (workdir / "benchmarks").symlink_to(_THIS_CHECKOUT / "benchmarks")
    return [
        "env",
        f"--chdir={workdir}",
        "--unset=PYTHONDONTWRITEBYTECODE",
        f"PYTHONPATH={checkout}",
        f"JAX_COMPILATION_CACHE_DIR={workdir / 'xla'}",
        "OPENBLAS_THREAD_TIMEOUT=4",  # `tune_process` sets it too late: NumPy is imported first.
        python,
        "-m",
        "benchmarks.worker",
        "benchmarks.jax_workloads.public_api:make_round",
        json.dumps({"factory": case.factory, "checkout": str(checkout), **inputs, **case.options}),
    ]


def print_comparison(name, rates, other_rates):
    ratios = np.divide(rates, other_rates)
    print(
        f"| {name} | {statistics.median(rates):,.2f} | {statistics.median(other_rates):,.2f} "
        f"| {np.median(ratios):.2f} | {ratios.min():.2f} | {ratios.max():.2f} |",
        flush=True,
    )


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkout", description=__doc__)
    parser.add_argument("--other", required=True, type=os.path.abspath, help="the other checkout")
    parser.add_argument("--other-python", default=sys.executable, help="default: this interpreter")
    parser.add_argument(
        "--photos", type=os.path.abspath, help="a directory of JPEG images (default: generated)"
    )
    parser.add_argument(
        "--model", default="hf:timm/resnet18.a1_in1k", help="an encoder of dimension 512"
    )
    parser.add_argument("--size", type=int, default=50_000, help="the number of gallery items")
    parser.add_argument("--methods", nargs="+", default=["exact", "faiss"])
    parser.add_argument("--only", default="", metavar="TEXT", help="run cases whose name has TEXT")
    parser.add_argument("--rounds", type=int, help="default: 3 to 11, by case")
    return parser.parse_args()


def main():
    args = parse_arguments()
    print("| Case | This, items/s | Other, items/s | Ratio | Minimum | Maximum |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        image_directory = args.photos or write_random_images(scratch / "images")
        inputs = {"image_directory": str(image_directory), "model": args.model, "size": args.size}
        for case in list_cases(args.methods):
            if args.only not in case.name:
                continue
            commands = {
                "this": build_worker_command(
                    sys.executable, _THIS_CHECKOUT, scratch / "this", case, inputs
                ),
                "other": build_worker_command(
                    args.other_python, args.other, scratch / "other", case, inputs
                ),
            }
            results = interleave_rounds(commands, args.rounds or case.round_count)
            print_comparison(
                case.name, compute_rates(results["this"]), compute_rates(results["other"])
            )


if __name__ == "__main__":
    main()
