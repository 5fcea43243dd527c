"""Times whole commands on a GPU against the same work in PyTorch, starting from JPEG files.

Training throughput includes input and excludes the warm-up steps. Each command starts with an empty
compilation cache, and has exclusive use of the GPU and all cores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import retrieval_jax as rj
from benchmarks.constants import TOP_K
from benchmarks.runner import TABLE_HEADER, BenchmarkRunner, print_row


class TrainingCase(NamedTuple):
    trainer: str
    config: str
    batch_size: int
    total_steps: int
    warmup_steps: int


class Timing(NamedTuple):
    images_per_second: float
    total_seconds: float


TRAINING_CASES = {
    "vit_b": TrainingCase("moco_jax.main", "vit_b", 4096, 6, 2),
    "vit_s": TrainingCase("moco_jax.main", "vit_s", 4096, 10, 4),
    "resnet50": TrainingCase("moco_jax.main", "resnet50", 256, 100, 50),
    "landmark_b0": TrainingCase(
        "landmark_jax.main", "benchmarks/configs/one_stage.py", 256, 160, 80
    ),
}


def link_into_classes(image_directory, output_directory, class_count):
    """Links every image into each of `class_count` class directories."""
    for label in range(class_count):
        class_directory = output_directory / str(label)
        class_directory.mkdir(parents=True)
        for file in Path(image_directory).iterdir():
            (class_directory / file.name).symlink_to(file.absolute())
    return output_directory


def time_command(*command):
    """Returns the wall time and the stdout of `command`."""
    start_time = time.perf_counter()
    stdout = subprocess.check_output(list(map(str, command)), text=True)
    return time.perf_counter() - start_time, stdout


def time_jax_training(runner, name, data):
    """Returns the `Timing`, and a note on utilization and input wait."""
    case = TRAINING_CASES[name]
    workdir = runner.scratch_directory / f"{name}-{data.name}"
    seconds, _ = time_command(
        sys.executable,
        "-m",
        case.trainer,
        f"--config={case.config}",
        f"--workdir={workdir}",
        f"--config.data.source={data}",
        f"--config.batch_size={case.batch_size}",
        f"--config.total_steps={case.total_steps}",
        f"--config.log_every_steps={case.warmup_steps}",
    )
    rows = rj.read_metrics(next(workdir.glob("stages/*"), workdir))
    rows = [row for row in rows if row["step"] > case.warmup_steps and "images_per_second" in row]
    means = {
        key: np.mean([row.get(key, np.nan) for row in rows])
        for key in ("images_per_second", "peak_share", "input_wait_share")
    }
    note = f"{means['peak_share']:.0%} of peak, input wait {means['input_wait_share']:.0%}"
    return Timing(means["images_per_second"], seconds), note


def benchmark_training(runner, name, data, packed_data):
    case = TRAINING_CASES[name]
    jax_timing, note = time_jax_training(runner, name, data)
    notes = [note]
    if packed_data:
        packed_timing, note = time_jax_training(runner, name, packed_data)
        notes.append(f"packed: {packed_timing.images_per_second:,.0f}, {note}")
    peer_timings = {}
    for mode in runner.peer_modes:
        seconds, stdout = _time_peer_command(
            runner, "train", name, data, mode, case.batch_size, case.total_steps, case.warmup_steps
        )
        peer_timings[mode] = Timing(float(stdout), seconds)
    _print_timings(f"{name}, batch {case.batch_size}", jax_timing, peer_timings, notes)


def benchmark_embedding(runner, data):
    """Measures the throughput of the whole command, start-up included."""
    model_directory = runner.scratch_directory / "vit"
    image_count = len(rj.open_source(data))
    _time_peer_command(runner, "save", "vit_base_patch16_224", model_directory)
    command = [sys.executable, "-m", "retrieval_jax", "embed", f"--model={model_directory}"]
    command += [f"--data={data}", f"--out={model_directory}.parquet"]
    cold_seconds, _ = time_command(*command)
    warm_seconds, _ = time_command(*command)
    peer_timings = {}
    for mode in runner.peer_modes:
        seconds, _ = _time_peer_command(runner, "embed", model_directory, data, mode)
        peer_timings[mode] = Timing(image_count / seconds, seconds)
    _print_timings(
        f"embed, {image_count:,} photos, ViT-B",
        Timing(image_count / cold_seconds, cold_seconds),
        peer_timings,
        notes=[f"{image_count / warm_seconds:,.0f} with a warm compilation cache"],
    )


def benchmark_exact_search(runner, size=1_000_000):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX and PyTorch share the GPU's memory.
    for batch_size in (10_000, 1):
        options = {"size": size, "batch_size": batch_size}
        runner.compare_throughput(
            f"Exact search, top {TOP_K} of {size:,}, {batch_size:,} at a time",
            runner.build_jax_command("search:make_exact_search_round", **options),
            {"float32": runner.build_peer_command("commands:make_exact_search_round", **options)},
        )


def _time_peer_command(runner, *arguments):
    return time_command(runner.peer_python, "-m", "benchmarks.peer.commands", *arguments)


def _print_timings(case, jax_timing, peer_timings, notes):
    fastest_mode = max(peer_timings, key=peer_timings.get)
    peer_timing = peer_timings[fastest_mode]
    slower_modes = [
        f"{mode}: {timing.images_per_second:,.0f}, {timing.total_seconds:.0f} s"
        for mode, timing in peer_timings.items()
        if mode != fastest_mode
    ]
    print_row(
        case,
        jax_result=f"{jax_timing.images_per_second:,.0f}",
        peer_result=f"{peer_timing.images_per_second:,.0f}",
        peer_mode=fastest_mode,
        ratio=jax_timing.images_per_second / peer_timing.images_per_second,
        seconds=f"{jax_timing.total_seconds:.0f} / {peer_timing.total_seconds:.0f}",
        notes="; ".join(notes + slower_modes),
    )


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--photos", required=True, help="a directory of 200 JPEG images")
    parser.add_argument(
        "--only", nargs="+", default=[], choices=[*TRAINING_CASES, "embed", "search"]
    )
    parser.add_argument(
        "--packed", nargs="+", default=[], choices=TRAINING_CASES, help="also time on packed data"
    )
    modes = ["bf16", "compiled"]
    parser.add_argument("--forms", dest="peer_modes", nargs="+", default=modes, choices=modes)
    parser.add_argument(
        "--peer-python", default=sys.executable, help="a Python with torch, torchvision and timm"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    print(TABLE_HEADER.replace("First round", "Whole command"), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{directory}/inductor"
        runner = BenchmarkRunner(
            peer_python=args.peer_python,
            scratch_directory=Path(directory),
            peer_modes=args.peer_modes,
            round_count=5,
            case_filters=args.only,
        )
        data = link_into_classes(args.photos, Path(directory, "images"), class_count=200)
        packed_data = Path(directory, "packed")
        if args.packed:
            subset = link_into_classes(args.photos, Path(directory, "subset"), class_count=41)
            rj.prepare(subset, packed_data, short_side=256)
        for name in filter(runner.is_selected, TRAINING_CASES):
            benchmark_training(runner, name, data, packed_data if name in args.packed else None)
        if runner.is_selected("embed"):
            benchmark_embedding(runner, data)
        benchmark_exact_search(runner)


if __name__ == "__main__":
    main()
