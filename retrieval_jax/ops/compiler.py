"""XLA compiler options for networks."""

import functools
from typing import Any

import jax

from retrieval_jax.base.machine import has_cpu_flag
from retrieval_jax.base.user_code import has_loaded_user_code

# Without these, XLA's CPU backend runs convolutions and transposed matmuls in float32 or slower.
_ONEDNN_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_onednn_custom_call": True,
    # YNNPACK gets only the reductions, which leaves the other operations to oneDNN.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_prefer_vector_width": 512,
}


def get_compiler_options(platform: str) -> dict[str, Any]:
    """Returns the `compiler_options` for the outermost `jax.jit` around a network."""
    return _ONEDNN_OPTIONS if platform == "cpu" and uses_onednn() else {}


def uses_onednn() -> bool:
    """Returns whether this process compiles networks with oneDNN.

    XLA's oneDNN pass crashes on some valid computations, such as a bfloat16 matmul followed by a
    float32 sum. The built-in layers avoid those. User code may not, so loading any disables oneDNN.
    """
    return has_onednn() and not has_loaded_user_code()


@functools.cache
def has_onednn() -> bool:
    """Returns whether the CPU has bfloat16 instructions and XLA accepts the oneDNN options."""
    if not has_cpu_flag("avx512_bf16") or jax.__version_info__ < (0, 11):
        return False
    try:
        jax.jit(lambda: 0).lower().compile(_ONEDNN_OPTIONS)
    except jax.errors.JaxRuntimeError:  # Any XLA release may remove an experimental option.
        return False
    return True
