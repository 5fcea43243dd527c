"""Times this project and its peers alternately on the same cores, and prints one table."""

import argparse
import os
import subprocess
import tempfile
import venv
from pathlib import Path

from benchmarks import data_cases, step_cases
from benchmarks.constants import HAS_GPU
from benchmarks.runner import TABLE_HEADER, BenchmarkRunner
from retrieval_jax.base.machine import has_cpu_flag

# For each choice of --rows: its function, and the flag that gives its images.
ROWS = {
    "moco": (step_cases.benchmark_moco_steps, None),
    "landmark": (step_cases.benchmark_landmark_steps, None),
    "compat": (step_cases.benchmark_compatible_step, None),
    "inference": (step_cases.benchmark_inference, None),
    "overheads": (step_cases.benchmark_overheads, None),
    "input": (data_cases.benchmark_augmentation, "photos"),
    "embed": (data_cases.benchmark_embedding, "photos"),
    "published": (data_cases.benchmark_pretrained_models, "photos"),
    "query": (data_cases.benchmark_search_command, "photos"),
    "search": (data_cases.benchmark_vector_search, None),
    "memory": (data_cases.benchmark_peak_memory, "photos"),
    "recipes": (data_cases.benchmark_training_recipes, "labelled"),
}
_BFLOAT16_MODES = ["bf16", "library", "compiled"]


def install_peers():
    """Installs the peer libraries into benchmarks/.peer, and returns its interpreter."""
    environment_directory = Path(__file__).with_name(".peer")
    python = str(environment_directory / "bin" / "python")
    stamp_file = environment_directory / "installed"
    requirements_file = Path(__file__).with_name("peer") / "requirements.txt"
    if not stamp_file.exists() or stamp_file.read_text() != requirements_file.read_text():
        venv.create(environment_directory, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-r", requirements_file], check=True)
        stamp_file.write_text(requirements_file.read_text())
    return python


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="TEXT", help="run cases whose name contains TEXT"
    )
    parser.add_argument("--photos", help="a directory of JPEG images")
    parser.add_argument("--labelled", help="a directory for each class, or a manifest with labels")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--forms",
        dest="peer_modes",
        nargs="+",
        choices=[*_BFLOAT16_MODES, "f32"],
        default=_BFLOAT16_MODES if HAS_GPU or has_cpu_flag("avx512_bf16") else ["f32"],
        help="PyTorch execution modes (default: the fastest on this machine)",
    )
    parser.add_argument(
        "--peer-python", help="a Python with the peer libraries (default: install benchmarks/.peer)"
    )
    parser.add_argument("--peer-cache", metavar="DIR", help="a persistent torch.compile cache")
    args = parser.parse_args()
    for row in args.rows:
        _, data_flag = ROWS[row]
        if data_flag and not getattr(args, data_flag):
            parser.error(f"row {row} requires --{data_flag}; pass it, or select others with --rows")
    return args


def main():
    args = parse_arguments()
    # Otherwise each command would compile its imports to bytecode again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # JAX and PyTorch share the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    peer_python = args.peer_python or install_peers()
    print(TABLE_HEADER, flush=True)
    for row in args.rows:
        run_benchmark, data_flag = ROWS[row]
        with tempfile.TemporaryDirectory() as directory:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{directory}/xla"
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = args.peer_cache or f"{directory}/inductor"
            runner = BenchmarkRunner(
                peer_python=peer_python,
                scratch_directory=Path(directory),
                peer_modes=args.peer_modes,
                round_count=args.rounds,
                case_filters=args.only,
            )
            if data_flag:
                run_benchmark(runner, getattr(args, data_flag))
            else:
                run_benchmark(runner)


if __name__ == "__main__":
    main()
