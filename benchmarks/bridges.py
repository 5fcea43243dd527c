"""Measures the area under a refresh's mAP curve, per seed, for independently trained models."""

import argparse
import itertools

import compat_jax
import retrieval_jax as rj
from retrieval_jax.cli.console import print_table


class CachingEmbedder(rj.Embedder):
    """Embeds each source only once."""

    def __init__(self, model):
        super().__init__(model)
        self._cache = {}

    def embed_batches(self, source, *args, **kwargs):
        if source.fingerprint not in self._cache:
            self._cache[source.fingerprint] = list(super().embed_batches(source, *args, **kwargs))
        return iter(self._cache[source.fingerprint])


def summarize_simulation(results):
    curve = results["curve"]
    old_map = results["old_to_old"]["map@100"]
    after_switch = [point for point in curve if point["fraction"] >= results["switch"]]
    return {
        "old": old_map,
        "new": curve[-1]["map@100"],
        "switch": results["switch"],
        "first": after_switch[0]["map@100"],
        "minimum gain": min(point["map@100"] for point in after_switch) - old_map,
        "area": results["area"],
        "peak minus final NFR@1": max(point["nfr@1"] for point in curve) - curve[-1]["nfr@1"],
        "rejected": results["refused"],
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bridges", description=__doc__)
    parser.add_argument("--old", nargs="+", required=True)
    parser.add_argument("--new", required=True)
    for name in ("data", "gallery", "queries", "bridge-data"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--strategies", nargs="+", default=["blend"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    rj.tune_process()
    new_embedder = CachingEmbedder(args.new)
    auxiliary_sources = [None, args.bridge_data] if args.bridge_data else [None]
    table = []
    for old_model in args.old:
        old_embedder = CachingEmbedder(old_model)
        cases = itertools.product(args.strategies, auxiliary_sources, args.seeds)
        for strategy, auxiliary_source, seed in cases:
            results = compat_jax.simulate(
                old_embedder,
                new_embedder,
                args.gallery,
                args.queries,
                data=args.data,
                bridge_data=auxiliary_source,
                strategy=strategy,
                points=21,
                orders=["informative"],
                seed=seed,
            )
            row = {"from": old_model[-20:], "strategy": strategy}
            row["auxiliary data"] = auxiliary_source is not None
            table.append(row | summarize_simulation(results))
    print_table(table)


if __name__ == "__main__":
    main()
