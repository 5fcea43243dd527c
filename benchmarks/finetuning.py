"""Measures how much the fine-tuning presets gain over their initial models, from few images.

Half of the classes are seen in training. mAP@100 is measured among held-out images of the seen
classes, and among images of the unseen classes. Each seed samples its own classes and images.
"""

import argparse
import collections
import csv
import logging
import tempfile
from pathlib import Path

import numpy as np

import landmark_jax
import retrieval_jax as rj
from landmark_jax.activation_cache import ActivationCache
from retrieval_jax.data.records import encode_labels
from retrieval_jax.data.subsets import Subset, sample_ranks_within_groups


def sample_split(source, class_count, test_images_per_class, seed):
    """Samples the classes and images of one seed.

    Returns:
      ranks: each image's rank among its class's training candidates; negative for other images.
      test_sets: the test images of the seen classes, and those of the unseen classes.
    """
    rng = np.random.default_rng(seed)
    _, labels = encode_labels(source)
    eligible_classes = np.flatnonzero(np.bincount(labels) >= test_images_per_class + 3)
    seen_classes, unseen_classes = np.array_split(
        rng.permutation(eligible_classes)[:class_count], 2
    )
    is_seen = np.isin(labels, seen_classes)
    is_unseen = np.isin(labels, unseen_classes)
    ranks = sample_ranks_within_groups(labels, rng) - test_images_per_class
    is_test = ranks < 0
    test_sets = [Subset(source, np.flatnonzero(mask & is_test)) for mask in (is_seen, is_unseen)]
    return np.where(is_seen, ranks, -1), test_sets


def train_on_rows(source, rows, preset, overrides):
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory, "train.csv")
        with manifest.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "label"])
            for row in rows.tolist():
                writer.writerow([Path(source.get_path(row)).absolute(), source[row].label])
        config = rj.load_config(preset, overrides | {"data.source": str(manifest)})
        return landmark_jax.train(config, Path(directory, "run"))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--data", required=True, help="labeled images")
    parser.add_argument("--preset", default="adapt")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides, such as init=MODEL"
    )
    parser.add_argument("--classes", type=int, default=40, help="seen plus unseen classes")
    parser.add_argument(
        "--per-class", type=int, nargs="+", default=[3, 10, 30], help="maximum training images"
    )
    parser.add_argument("--tested", type=int, default=10, help="test images per class")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return parser.parse_args()


def main():
    args = parse_arguments()
    rj.tune_process()
    logging.getLogger("retrieval_jax").setLevel(logging.ERROR)
    source = rj.open_source(args.data)
    overrides = dict(assignment.split("=", 1) for assignment in args.set)
    config = rj.load_config(args.preset, overrides)
    initial_encoder = rj.load_encoder(config.init)
    activation_cache = ActivationCache(
        max(stage.blocks or 0 for stage in config.stages.values()), "auto"
    )

    def evaluate_encoder(encoder, test_sets):
        all_embeddings = map(activation_cache.make_embedder(encoder), test_sets)
        return [rj.evaluate(embeddings, embeddings)["map@100"] for embeddings in all_embeddings]

    results = collections.defaultdict(list)
    for seed in args.seeds:
        ranks, test_sets = sample_split(source, args.classes, args.tested, seed)
        initial_scores = evaluate_encoder(initial_encoder, test_sets)
        results["initial"].append(initial_scores)
        for images_per_class in args.per_class:
            rows = np.flatnonzero((ranks >= 0) & (ranks < images_per_class))
            encoder = train_on_rows(source, rows, args.preset, overrides | {"seed": seed})
            scores = evaluate_encoder(encoder, test_sets)
            results[images_per_class].append(scores)
            print(seed, len(rows), "images:", np.round(initial_scores, 3), np.round(scores, 3))
    print("| Images per class | Seen | Unseen |\n|---|---|---|")
    for name, scores in results.items():
        seen_map, unseen_map = np.mean(scores, axis=0)
        print(f"| {name} | {seen_map:.3f} | {unseen_map:.3f} |")


if __name__ == "__main__":
    main()
