"""Cases that time one step on random pixels, in images per second.

This project needs only JAX, Flax and Optax for them. The peers need torch and timm, and in the mode
`library` also lightly and pytorch-metric-learning.
"""

from benchmarks.constants import BATCH_MULTIPLIER

_MOCO_CASES = [("small", 96), ("vit_s", 6), ("vit_s", 24), ("vit_b", 6), ("resnet50", 12)]


def benchmark_moco_steps(runner):
    for model, batch_size in _MOCO_CASES:
        case = f"MoCo step, {model}"
        _compare_step(runner, case, "moco:make_moco_round", batch_size, model=model)


def benchmark_landmark_steps(runner):
    for variant, image_size, batch_size in (("b0", 128, 40), ("b3", 300, 10)):
        for class_count in (81, 81_313):
            _compare_step(
                runner,
                f"Landmark step, {variant} at {image_size}, {class_count:,} classes",
                "landmark:make_landmark_round",
                batch_size,
                model=f"tf_efficientnet_{variant}",
                image_size=image_size,
                class_count=class_count,
            )


def benchmark_compatible_step(runner):
    _compare_step(
        runner,
        "Compatible step, resnet50",
        "landmark:make_landmark_round",
        batch_size=12,
        model="resnet50",
        image_size=224,
        class_count=1000,
        compatible=True,
    )


def benchmark_inference(runner):
    _compare_step(
        runner,
        "Inference, b0 at 128",
        "landmark:make_inference_round",
        batch_size=40,
        model="tf_efficientnet_b0",
        image_size=128,
    )


def benchmark_overheads(runner):
    """Times the MoCo step with and without a feature. The monitor needs all dependencies."""
    options = {"factory": "steps:make_moco_round", "model": "vit_s", "batch_size": 32}
    runner.compare_throughput(
        "MoCo vit_s, batch 32 in chunks of 8",
        runner.build_jax_command(**options, chunk_size=8),
        {"JAX, unchunked": runner.build_jax_command(**options)},
        target_ratio=0.74,
    )
    options = {"factory": "monitor:make_step_round", "preset": "moco_small", "image_count": 50_000}
    runner.compare_throughput(
        "moco_small with the monitor",
        runner.build_jax_command(**options, monitor_enabled=True),
        {"JAX, no monitor": runner.build_jax_command(**options, monitor_enabled=False)},
        target_ratio=0.97,
    )


def _compare_step(runner, case, peer_factory, batch_size, **options):
    """Compares `peer_factory` with the function of the same name in `jax_workloads.steps`."""
    options["batch_size"] = BATCH_MULTIPLIER * batch_size
    peer_commands = {
        mode: runner.build_peer_command(peer_factory, **options, mode=mode)
        for mode in runner.peer_modes
    }
    function_name = peer_factory.partition(":")[2]
    jax_command = runner.build_jax_command(f"steps:{function_name}", **options)
    runner.compare_throughput(f"{case}, batch {options['batch_size']}", jax_command, peer_commands)
