"""Compiles the presets' real steps for an H100 without one. It needs the extra `cuda`.

It prints XLA's memory, the planner's estimate, and the bytes that the kernels read and write.
"""

import argparse

import jax

import retrieval_jax as rj
from benchmarks import h100
from benchmarks.hlo_traffic import count_traffic
from benchmarks.plans import get_peak_bytes
from retrieval_jax.cli.console import print_table
from retrieval_jax.planning.plan import build_planned_steps

CASES = {  # Each case's preset and config overrides.
    "vit_b": ("vit_b", {}),
    "vit_s": ("vit_s", {}),
    "resnet50": ("resnet50", {"batch_size": 512}),
    "landmark_b0": ("benchmarks/configs/one_stage.py", {"batch_size": 256, "plan.images": 10**5}),
    "finetune_vit_b": ("finetune_vit_b", {"batch_size": 256}),
}


def compile_case(name, devices):
    preset, overrides = CASES[name]
    (planned,) = build_planned_steps(rj.load_config(preset, overrides), devices)
    executable = planned.step.lower(*planned.abstract_arguments).compile()
    peak_bytes = get_peak_bytes(executable)
    return {
        "case": name,
        "batch": planned.schedule.batch_size,
        "chunk": planned.metadata.get("chunk_size"),
        "XLA, GiB": peak_bytes / 2**30,
        "estimate, GiB": planned.estimate_peak_bytes() / 2**30,
        "fits": peak_bytes < h100.ALLOCATOR_BYTES,
        "read and written, GB": count_traffic(executable.as_text()) / 1e9,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument(
        "--cudnn-attention",
        action="store_true",
        help="use cuDNN attention; JAX 0.11 compiles it without a driver, and 0.12 does not",
    )
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    devices = h100.create_compile_only_devices()
    with h100.select_h100_implementations(args.cudnn_attention):
        rows = [compile_case(name, devices) for name in args.cases or CASES]
    print_table(rows)
    if not all(row["fits"] for row in rows):
        raise SystemExit(f"A step needs more than {h100.ALLOCATOR_BYTES / 2**30:.0f} GiB.")


if __name__ == "__main__":
    main()
