"""Plans and lowers every preset that names a TPU, or compares memory estimates with XLA's."""

import argparse
from pathlib import Path

import retrieval_jax as rj
from retrieval_jax.base.mesh import Devices
from retrieval_jax.cli.console import print_table
from retrieval_jax.planning.plan import build_planned_steps

PRESETS = sorted(file.stem for file in (Path(__file__).parents[1] / "configs").glob("[!_]*.py"))
MAX_MEMORY_FRACTION = 0.85
_COLUMNS = ("stage", "chunk_size", "gib_a_device", "share_of_memory", "min_hours", "host_cores")
_XLA_CASES = [  # Each is a preset and its config overrides.
    ("vit_s", {"batch_size": 64, "chunk_size": None}),
    ("vit_s", {"batch_size": 256, "chunk_size": 16}),
    ("vit_b", {}),
    ("resnet50", {"batch_size": 32}),
    ("finetune_vit_b", {"batch_size": 32}),
    ("landmark_small", {"plan.images": 10_000, "plan.classes": 81_313}),
    ("landmark_v5e", {"batch_size": 16}),
    ("compat_r50", {"batch_size": 32}),
]


def plan_preset(name):
    """Returns a table row for each stage, or no rows if the preset names no TPU."""
    config = rj.load_config(name)
    if not config.plan.tpu:
        return []
    return [
        {"preset": name, "tpu": config.plan.tpu, **{key: stage.get(key) for key in _COLUMNS}}
        for stage in rj.plan(config, lower=True)["stages"]
    ]


def get_peak_bytes(executable):
    """Returns XLA's peak memory: arguments, outputs and temporaries, minus donated buffers."""
    memory = executable.memory_analysis()
    live_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return live_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes


def compare_memory_estimate(name, overrides):
    """Compiles the last stage for the attached devices, without running it."""
    config = rj.load_config(name, overrides)
    planned = build_planned_steps(config, Devices.from_runtime(config.shard_weights))[-1]
    xla_bytes = get_peak_bytes(planned.step.lower(*planned.abstract_arguments).compile())
    estimated_bytes = planned.estimate_peak_bytes()
    return {
        "preset": name,
        "batch": planned.schedule.batch_size,
        "chunk": planned.metadata.get("chunk_size"),
        "XLA, GiB": xla_bytes / 2**30,
        "estimate, GiB": estimated_bytes / 2**30,
        "ratio": estimated_bytes / xla_bytes,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--against-xla", action="store_true")
    args = parser.parse_args()
    if args.against_xla:
        cases = [(name, overrides) for name, overrides in _XLA_CASES if name in args.presets]
        print_table([compare_memory_estimate(name, overrides) for name, overrides in cases])
        return
    rows = [row for name in args.presets for row in plan_preset(name)]
    print_table(rows)
    for row in rows:
        if row["share_of_memory"] > MAX_MEMORY_FRACTION:
            raise SystemExit(
                f"Preset {row['preset']} needs {row['share_of_memory']:.0%} of its TPU's memory; "
                f"the limit is {MAX_MEMORY_FRACTION:.0%}."
            )


if __name__ == "__main__":
    main()
