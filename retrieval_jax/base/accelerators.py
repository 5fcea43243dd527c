"""Memory and peak throughput of accelerators, from their vendors' specifications."""

import re
from typing import NamedTuple

from retrieval_jax.base.errors import UserError


class AcceleratorSpec(NamedTuple):
    """The specification of one JAX device.

    Attributes:
      device_kind_pattern: a regular expression that matches `jax.Device.device_kind`.
      memory_gib: device memory in GiB.
      teraflops: peak bfloat16 TFLOP/s.
      cores_per_device: the divisor that turns the number in a TPU's name into a device count.
    """

    device_kind_pattern: str
    memory_gib: float
    teraflops: float
    cores_per_device: int = 1


# A v2, v3 or TPU7x chip is two devices. The values for v3 and TPU7x are from JAX's own table.
_TPU_SPECS = {
    "v2": AcceleratorSpec("TPU v2", memory_gib=8, teraflops=23),
    "v3": AcceleratorSpec("TPU v3", memory_gib=16, teraflops=70),
    "v4": AcceleratorSpec("TPU v4", memory_gib=32, teraflops=275, cores_per_device=2),
    "v5e": AcceleratorSpec("TPU (v5 lite|v5e)", memory_gib=16, teraflops=197),
    "v5p": AcceleratorSpec("TPU v5p?", memory_gib=95, teraflops=459, cores_per_device=2),
    "v6e": AcceleratorSpec("TPU (v6 lite|v6e)", memory_gib=32, teraflops=920),
    "tpu7x": AcceleratorSpec("TPU7x?", memory_gib=95, teraflops=1155),
}
_GPU_SPECS = (
    AcceleratorSpec("NVIDIA H100 80GB.*", memory_gib=80, teraflops=989),
    AcceleratorSpec("NVIDIA H200.*", memory_gib=141, teraflops=989),
    AcceleratorSpec("NVIDIA A100.*", memory_gib=40, teraflops=312),
)


def parse_tpu_name(name: str) -> tuple[AcceleratorSpec, int]:
    """Returns the specification and the device count of a TPU type such as v2-8 or v5e-64."""
    match = re.fullmatch(r"(\w+)-([1-9]\d{0,4})", name.replace("v5litepod", "v5e"))
    if match and match[1] in _TPU_SPECS:
        spec = _TPU_SPECS[match[1]]
        device_count, remainder = divmod(int(match[2]), spec.cores_per_device)
        if not remainder:
            return spec, device_count
    raise UserError(
        f"{name} is not a TPU type; use VERSION-SIZE, such as v2-8 or v5e-1, where VERSION is one "
        f"of {', '.join(_TPU_SPECS)}."
    )


def get_peak_teraflops(device_kind: str) -> float | None:
    """Returns the peak bfloat16 TFLOP/s of one device, or None if `device_kind` is unknown."""
    for spec in (*_TPU_SPECS.values(), *_GPU_SPECS):
        if re.fullmatch(spec.device_kind_pattern, device_kind):
            return spec.teraflops
    return None
