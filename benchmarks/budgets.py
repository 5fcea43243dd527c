"""Measures costs that have a budget but no peer: start-up, resume, saving and scaling with data."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import retrieval_jax as rj
from benchmarks import vectors
from retrieval_jax.encoders.embedding_files import write_embeddings


def measure_command(module, *arguments):
    """Runs `python -m module`, and returns its wall time and peak memory as text."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", module, *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, _, usage = os.wait4(process.pid, 0)
    return f"{time.perf_counter() - start_time:.2f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def measure_start_up(data):
    for module in ("retrieval_jax", "moco_jax.main", "landmark_jax.main", "compat_jax.refresh"):
        print(f"{module} --help: {measure_command(module, '--help')}")
    result = measure_command("compat_jax.main", "--config=compat_r50", "--config.seed=x")
    print(f"Config error: {result}")


def measure_training(data):
    """Trains moco_small, and resumes it from the second-to-last checkpoint."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "cache"
    flags = ["--config=moco_small", f"--config.data.source={data}", "--config.total_steps=110"]
    measure_command("moco_jax.main", *flags, "--workdir=run")
    rows = [row for row in rj.read_metrics("run") if "loss" in row][-10:]
    save_fraction = statistics.mean(row["save_wait_share"] for row in rows)
    print(f"Saving blocks training for {save_fraction:.2%} of 100 steps.")
    shutil.rmtree("run/checkpoints/110")
    cache_entries = set(Path("cache").glob("*-cache"))
    measure_command("moco_jax.main", *flags, "--workdir=run")
    new_entries = set(Path("cache").glob("*-cache")) - cache_entries
    print("Compiled on resume:", sorted(new_entries) or "nothing")


def measure_scaling(data):
    """Uses the encoder that `measure_training` wrote."""
    source = rj.open_source(data)
    for count in (len(source) // 10, len(source)):
        manifest = Path(f"{count}.csv")
        manifest.write_text("\n".join(["path", *map(source.get_path, range(count))]))
        for subcommand, model_flags in (("prepare", []), ("embed", ["--model=run"])):
            flags = [*model_flags, f"--data={manifest}", f"--out={subcommand}{count}.parquet"]
            result = measure_command("retrieval_jax", subcommand, *flags)
            print(f"{subcommand}, {count:,} images: {result}")


def measure_evaluation(data):
    """Evaluates as many queries and gallery items as GLDv2 has."""
    for name, size in (("gallery", 761_757), ("queries", 117_577)):
        write_embeddings(f"{name}.parquet", _generate_labeled_blocks(name, size))
    flags = ["--gallery=gallery.parquet", "--queries=queries.parquet"]
    result = measure_command("retrieval_jax", "evaluate", *flags)
    print(f"evaluate, 117,577 against 761,757: {result}")


def _generate_labeled_blocks(name, size):
    seed_offset = 10**7 if name == "queries" else 0
    for start in range(0, size, vectors.BLOCK_SIZE):
        count = min(vectors.BLOCK_SIZE, size - start)
        ids = [f"{name}{start + row}" for row in range(count)]
        labels = [str(row % 2000) for row in range(count)]
        yield rj.Embeddings(ids, labels, vectors.generate_vectors(count, seed_offset + start))


def main():
    benchmarks = {
        "start_up": measure_start_up,
        "training": measure_training,
        "growth": measure_scaling,
        "evaluation": measure_evaluation,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budgets", description=__doc__)
    parser.add_argument("--data", required=True, type=os.path.abspath, help="many small images")
    parser.add_argument("--parts", nargs="+", choices=benchmarks, default=list(benchmarks))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in args.parts:
            benchmarks[name](args.data)


if __name__ == "__main__":
    main()
