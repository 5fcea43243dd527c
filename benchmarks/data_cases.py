"""Cases that read images or vectors.

Their dependencies are imported inside the functions, because `step_cases` must run without them.
"""

import os
import subprocess
import sys

import numpy as np

from benchmarks.constants import TOP_K
from benchmarks.interleave import interleave_rounds, interleave_time_slices
from benchmarks.runner import RETAIN_MEMORY_PREFIX, build_program_command, print_row

_MODEL = "timm/tf_efficientnet_b0.ns_jft_in1k"
_RECIPES = {  # For each of `peer.recipes`: the trainer's module and its config.
    "compat_small": ("compat_jax.main", "compat_small"),
    "four_steps": ("landmark_jax.main", "benchmarks/configs/four_steps.py"),
    "moco_small": ("moco_jax.main", "moco_small"),
}


def benchmark_augmentation(runner, image_directory):
    """Measures images per second on one core, for two views of 224 px."""
    import retrieval_jax as rj

    packed_directory = str(runner.scratch_directory / "packed")
    rj.prepare(image_directory, packed_directory, short_side=256)
    factory = "inputs:make_augmentation_round"
    peer_command = runner.build_peer_command(factory, data=image_directory, image_size=224)
    for case, data, on_host, target_ratio in (
        ("Two views, all on the host", image_directory, True, 4),
        ("Feeding an accelerator from JPEGs", image_directory, False, 5),
        ("Feeding an accelerator from data packed at 256", packed_directory, False, 8),
    ):
        runner.compare_throughput(
            case,
            runner.build_jax_command(factory, data=data, image_size=224, on_host=on_host),
            {"torchvision": peer_command},
            target_ratio,
            cores={min(os.sched_getaffinity(0))},
        )


def benchmark_embedding(runner, image_directory):
    """Measures images per second from a directory to a file, with EfficientNet-B0 at 224 px."""
    from benchmarks.jax_workloads.inputs import write_resized_images

    scratch = runner.scratch_directory
    datasets = {
        "photos": image_directory,
        "12 MP": write_resized_images(image_directory, scratch / "camera", 40, (4000, 3000)),
        "small": write_resized_images(image_directory, scratch / "small", 4000, (105, 105)),
    }
    for name, data in datasets.items():
        peer_options = {
            f"timm, {count} workers": {"mode": runner.default_peer_mode, "worker_count": str(count)}
            for count in (0, 2)
        }
        _compare_embedding(
            runner,
            python_case=None if name == "small" else f"embed, {name}, Python",
            command_case=f"embed, {len(os.listdir(data)):,} {name}, command",
            model=_MODEL,
            data=str(data),
            peer_module="inputs",
            peer_options=peer_options,
        )


def benchmark_pretrained_models(runner, image_directory):
    """Measures images per second from a directory to a file, with each model's preprocessing."""
    image_count = len(os.listdir(image_directory))
    for model in ("facebook/dinov2-small", "google/siglip-base-patch16-224"):
        _compare_embedding(
            runner,
            python_case=f"embed, {model}, Python",
            command_case=f"embed, {model}, {image_count} photos, command",
            model=model,
            data=image_directory,
            peer_module="pretrained",
            peer_options={
                "transformers": {"mode": runner.default_peer_mode},
                "onnxruntime": {"mode": "onnxruntime"},
            },
        )


def benchmark_search_command(runner, image_directory):
    """Measures commands per second, each from an image file to the ids of its top 10."""
    import retrieval_jax as rj
    from benchmarks.jax_workloads.search import pad_with_random_vectors

    encoder = rj.load_encoder(f"hf:{_MODEL}")
    embeddings = rj.embed(image_directory, encoder)
    query_file = os.path.join(image_directory, embeddings.ids[0])
    for size in (len(embeddings), 50_000):
        items = pad_with_random_vectors(embeddings, size)
        gallery_directory = runner.scratch_directory / f"gallery{size}"
        rj.index(items, gallery_directory, encoder, method="exact")
        peer_file = f"{gallery_directory}.npz"
        np.savez(peer_file, ids=items.ids, vectors=items.vectors)
        peer_arguments = [_MODEL, peer_file, query_file, runner.default_peer_mode]
        runner.compare_programs(
            f"search, one photo among {size:,}, command",
            _build_cli_arguments("search", gallery=gallery_directory, queries=query_file, k=10),
            {"timm": ["-m", "benchmarks.peer.query", *peer_arguments]},
            item_count=1,
        )


def benchmark_vector_search(runner):
    """Measures queries per second, each to the ids and scores of its top 100 512-d vectors."""
    factory = "search:make_search_round"
    for size, method in ((100_000, "exact"), (100_000, "auto"), (761_757, "auto")):
        label = "Exact" if method == "exact" else "Approximate"
        directory = str(runner.scratch_directory / f"{method}{size}")
        for batch_size in (1000, 1):
            options = {"size": size, "method": method, "batch_size": batch_size}
            runner.compare_throughput(
                f"{label} top {TOP_K} of {size:,}, {batch_size:,} at a time",
                runner.build_jax_command(factory, directory=directory, **options),
                {"faiss": runner.build_peer_command(factory, directory=directory, **options)},
            )


def benchmark_peak_memory(runner, image_directory):
    """Measures the peak resident memory of one step: our whole trainer, and PyTorch's bare step."""
    arguments = [
        "-m",
        "moco_jax.main",
        "--config=vit_s",
        f"--workdir={runner.scratch_directory}/run",
        f"--config.data.source={image_directory}",
        "--config.batch_size=128",
        "--config.total_steps=1",
    ]
    commands = {
        "jax": build_program_command(sys.executable, arguments, item_count=128),
        "peer": runner.build_peer_command(
            "moco:make_moco_round", model="vit_s", batch_size=128, mode="bf16", retain_memory=False
        ),
    }
    peak_gib = {}
    for name, command in commands.items():  # Separately, as both may not fit in memory at once.
        (result,) = interleave_rounds({name: command}, round_count=0)[name]
        peak_gib[name] = result["gib"]
    print_row(
        "Peak memory, MoCo vit_s, batch 128",
        jax_result=f"{peak_gib['jax']:.1f} GiB",
        peer_result=f"{peak_gib['peer']:.1f} GiB",
        peer_mode="bf16",
        ratio=peak_gib["peer"] / peak_gib["jax"],
    )


def benchmark_training_recipes(runner, labeled_data):
    """Times each small preset's whole command, and then evaluates its encoder."""
    import retrieval_jax as rj
    from benchmarks.jax_workloads.inputs import read_peer_embeddings

    split_directory = runner.scratch_directory / "split"
    rj.split(labeled_data, split_directory)
    gallery_manifest = split_directory / "gallery.csv"
    query_manifest = split_directory / "queries.csv"
    for recipe, (trainer, config) in _RECIPES.items():
        if not runner.is_selected(recipe):
            continue
        workdir = runner.scratch_directory / recipe
        jax_command = [sys.executable, "-m", trainer, f"--config={config}", f"--workdir={workdir}"]
        jax_command.append(f"--config.data.source={split_directory / 'train.csv'}")
        if trainer != "moco_jax.main":
            jax_command.append("--config.validation.per_class=0")  # The peer does not validate.
        peer_command = [runner.peer_python, "-m", "benchmarks.peer.recipes", recipe]
        peer_command += [split_directory, f"{workdir}.pt", runner.default_peer_mode]
        seconds = interleave_time_slices(
            {"jax": jax_command, "peer": RETAIN_MEMORY_PREFIX + peer_command}
        )

        subprocess.run([*peer_command, "--embed"], check=True)
        jax_metrics = rj.evaluate(gallery_manifest, query_manifest, workdir)
        peer_metrics = rj.evaluate(
            read_peer_embeddings(gallery_manifest), read_peer_embeddings(query_manifest)
        )
        print_row(
            f"{recipe}, command",
            jax_result=f"{seconds['jax']:.0f} s",
            peer_result=f"{seconds['peer']:.0f} s",
            peer_mode=runner.default_peer_mode,
            ratio=seconds["peer"] / seconds["jax"],
            notes=f"mAP@100 {jax_metrics['map@100']:.3f} / {peer_metrics['map@100']:.3f}",
        )


def _compare_embedding(runner, python_case, command_case, model, data, peer_module, peer_options):
    """Compares the Python call, unless `python_case` is None, and then the whole command."""
    output_stem = str(runner.scratch_directory / "out")
    common_options = {"model": model, "data": data, "output_stem": output_stem}
    peer_options = {name: common_options | options for name, options in peer_options.items()}
    if python_case:
        peer_commands = {
            name: runner.build_peer_command(f"{peer_module}:make_embedding_round", **options)
            for name, options in peer_options.items()
        }
        jax_command = runner.build_jax_command("inputs:make_embedding_round", **common_options)
        runner.compare_throughput(python_case, jax_command, peer_commands)
    peer_arguments = {
        name: ["-m", f"benchmarks.peer.{peer_module}", *options.values()]
        for name, options in peer_options.items()
    }
    runner.compare_programs(
        command_case,
        _build_cli_arguments("embed", model=f"hf:{model}", data=data, out=f"{output_stem}.parquet"),
        peer_arguments,
        item_count=len(os.listdir(data)),
    )


def _build_cli_arguments(subcommand, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    return ["-m", "retrieval_jax", subcommand, *flags]
