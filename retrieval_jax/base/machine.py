"""Queries the CPU and the memory of this machine without importing JAX."""

import functools
import os
import sys
from pathlib import Path
from typing import Literal

Precision = Literal["auto", "bfloat16", "float32"]


def get_usable_core_count() -> int:
    """Returns the number of cores that this process may be scheduled on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_total_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@functools.cache
def has_cpu_flag(flag: str) -> bool:
    """Returns whether /proc/cpuinfo lists `flag`, such as "avx512_bf16"."""
    cpuinfo_path = Path("/proc/cpuinfo")
    return cpuinfo_path.exists() and flag in cpuinfo_path.read_text().split()
