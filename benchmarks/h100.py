"""Emulates an H100 for tracing, lowering and compiling on a machine without a GPU."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from retrieval_jax.base.mesh import BATCH_AXIS, Devices
from retrieval_jax.ops import accelerator

NAME = "NVIDIA H100 80GB HBM3"
_MEMORY_BYTES = 84_942_979_072
ALLOCATOR_BYTES = 0.75 * _MEMORY_BYTES  # JAX's default limit.
_DEVICE_INFO = {  # The fields of XLA's GpuDeviceInfoProto, for the SXM model.
    "name": f'"{NAME}"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": _MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.30.0"',
    "cub_version": '"3.1.2"',
}


@contextmanager
def select_h100_implementations(cudnn_attention=True):
    """Patches the GPU capability checks to report an H100. It needs no CUDA package."""
    patches = {
        (accelerator, "has_bfloat16_gpu"): lambda: cudnn_attention,
        (cudnn, "check_cudnn_version"): lambda: 93000,
        (cudnn, "check_compute_capability"): lambda minimum: float(minimum) <= 9,
        (cudnn, "is_cuda_compute_capability_equal"): lambda version: version == "9.0",
    }
    with ExitStack() as stack:
        for (module, name), function in patches.items():
            stack.enter_context(mock.patch.object(module, name, function))
        yield


def create_compile_only_devices():
    """Returns one H100 that XLA can compile for. It needs the extra `cuda`, and no driver."""
    device_info = " ".join(f"{name}: {value}" for name, value in _DEVICE_INFO.items())
    target_config = (
        f'gpu_device_info {{{device_info}}} platform_name: "CUDA" '
        f'dnn_version_info {{major: 9 minor: 30}} device_description_str: "{NAME}"'
    )
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=target_config, topology="1x1x1"
    )
    mesh = jax.sharding.Mesh(topology.devices, BATCH_AXIS)
    return Devices("gpu", mesh, ALLOCATOR_BYTES)
