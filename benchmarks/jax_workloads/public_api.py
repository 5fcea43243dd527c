"""The workloads of `benchmarks.checkout`. They use only the public API, and so run on any release.

Galleries and outputs go to the current directory, where later workloads reuse them.
"""

import itertools
import statistics
from dataclasses import dataclass
from pathlib import Path

import retrieval_jax as rj
from benchmarks import vectors
from benchmarks.worker import make_command_round

_TRAINING_BATCH_SIZE = 32


@dataclass(frozen=True)
class Inputs:
    checkout: Path
    image_directory: Path
    model: str
    size: int

    @property
    def image_files(self):
        return sorted(self.image_directory.iterdir())


def make_round(factory, checkout, image_directory, model, size, **options):
    """Returns the round of the function named `factory`, after checking which code is imported."""
    if not Path(rj.__file__).is_relative_to(checkout):
        raise SystemExit(f"retrieval_jax was imported from {rj.__file__}, not from {checkout}.")
    rj.tune_process()
    inputs = Inputs(Path(checkout), Path(image_directory), model, size)
    return globals()[factory](inputs, **options)


def make_embed_round(inputs):
    embedder = rj.Embedder(rj.load_encoder(inputs.model))
    return lambda: (len(rj.embed(inputs.image_directory, embedder)), {})


def make_embed_command_round(inputs):
    flags = [f"--model={inputs.model}", f"--data={inputs.image_directory}", "--out=out.parquet"]
    return make_command_round(["-m", "retrieval_jax", "embed", *flags], len(inputs.image_files))


def make_vector_search_round(inputs, method, batch_size):
    gallery = _open_gallery(inputs, method)
    queries = vectors.generate_vectors(1000, seed=inputs.size)
    batches = [
        rj.Embeddings(None, None, batch, encoder=gallery.encoder)
        for batch in vectors.split_queries(queries, batch_size)[:50]
    ]
    return lambda: (sum(len(gallery.search(batch)) for batch in batches), {})


def make_image_search_round(inputs):
    gallery = _open_gallery(inputs, "exact")
    images = [file.read_bytes() for file in inputs.image_files[:5]]
    return lambda: (sum(len(gallery.search(image)) for image in images), {})


def make_search_command_round(inputs):
    _open_gallery(inputs, "exact")
    flags = ["--gallery=exact", f"--queries={inputs.image_files[0]}"]
    return make_command_round(["-m", "retrieval_jax", "search", *flags], item_count=1)


def make_training_round(inputs):
    """A round is a short run, timed by its own log after the steps that include compilation."""
    import moco_jax

    overrides = {
        "data.source": str(inputs.image_directory),
        "batch_size": _TRAINING_BATCH_SIZE,
        "total_steps": 16,
        "log_every_steps": 4,
        "optimizer.warmup_steps": 1,
    }
    config = rj.load_config(inputs.checkout / "configs/moco_small.py", overrides)
    run_indices = itertools.count()

    def run_round():
        workdir = f"run{next(run_indices)}"
        moco_jax.train(config, workdir)
        rows = [row for row in rj.read_metrics(workdir) if "images_per_second" in row]
        rate = statistics.median(row["images_per_second"] for row in rows if row["step"] > 4)
        return _TRAINING_BATCH_SIZE, {"seconds": _TRAINING_BATCH_SIZE / rate}

    return run_round


def _open_gallery(inputs, method):
    """Opens the gallery in the directory named `method`, and first creates it if it is missing."""
    if not Path(method).exists():
        encoder = rj.load_encoder(inputs.model)
        item_vectors = vectors.generate_gallery_vectors(inputs.size)
        items = rj.Embeddings(range(inputs.size), None, item_vectors, encoder=encoder.identity)
        rj.index(items, method, encoder, method=method)
    return rj.Gallery(method)
