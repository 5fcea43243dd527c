"""Trains old and new models with `compat_small`, and simulates each refresh. It is resumable."""

import argparse
import functools
import itertools
import json
from pathlib import Path

import numpy as np

import compat_jax
import retrieval_jax as rj
from retrieval_jax.cli.console import print_table

LOSSES = ("none", "contrastive", "ract", "bct", "lce")
_embed_cached = functools.cache(rj.embed)


def simulate_upgrade(args, seed, split, loss):
    """Returns the results of `compat_jax.simulate`, which it caches in the workdir."""
    directory = Path(args.workdir, f"seed{seed}")
    results_file = directory / f"{split}_{loss}.json"
    if not results_file.exists():
        # The expansion and open-data splits give the old model the same images.
        old_split = "expansion" if split == "open_data" else split
        old_workdir = directory / ("old_classes" if split == "open_class" else "old")
        old_overrides = {"seed": 2 * seed, "split.kind": old_split}
        train_model(old_workdir, args.old_train or args.train, old_overrides, args.set)
        new_workdir = directory / f"{split}_{loss}"
        new_overrides = {
            "seed": 2 * seed + 1,
            "split.kind": split,
            "old_model": str(old_workdir),
            "compat.from_old": False,
            "compat.loss": loss,
            "compat.bridge": loss == "none",
        }
        train_model(new_workdir, args.train, new_overrides, args.set)
        results = compat_jax.simulate(
            _embed_cached(args.gallery, old_workdir),
            new_workdir,
            args.gallery,
            args.queries,
            old_queries=_embed_cached(args.queries, old_workdir),
            orders=["random", "margin"],
            points=6,
        )
        results_file.write_text(json.dumps(results))
    return json.loads(results_file.read_text())


def train_model(workdir, data, overrides, assignments):
    user_overrides = dict(assignment.split("=") for assignment in assignments)
    config = rj.load_config("compat_small", overrides | user_overrides | {"data.source": data})
    compat_jax.train(config, workdir)


def summarize_runs(split, loss, runs):
    """Yields a row per order: the mean mAP@100 along the refresh, and each seed's peak NFR@1."""
    for order in runs[0]["curves"]:
        curves = [run["curves"][order] for run in runs]
        row = {"split": split, "loss": loss, "strategy": runs[0]["strategy"], "order": order}
        row["old"] = np.mean([run["old_to_old"]["map@100"] for run in runs])
        for points in zip(*curves, strict=True):
            row[f"{points[0]['fraction']:.0%}"] = np.mean([point["map@100"] for point in points])
        peaks = (max(point["nfr@1"] for point in curve) for curve in curves)
        yield row | {"peak NFR@1": " ".join(f"{peak:.3f}" for peak in peaks)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upgrade", description=__doc__)
    for name in ("train", "gallery", "queries", "workdir"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--old-train", help="the old model's images (default: a split of --train)")
    parser.add_argument("--splits", nargs="+", default=["expansion", "open_data", "open_class"])
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=["contrastive", "ract"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides")
    args = parser.parse_args()
    splits = [None] if args.old_train else args.splits
    table = []
    for split, loss in itertools.product(splits, args.losses):
        runs = [simulate_upgrade(args, seed, split, loss) for seed in args.seeds]
        table.extend(summarize_runs(split, loss, runs))
    print_table(table)


if __name__ == "__main__":
    main()
