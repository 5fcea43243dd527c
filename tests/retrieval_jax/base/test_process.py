import mmap
import platform
from pathlib import Path

import numpy as np
import pytest

from retrieval_jax.base.process import release_memory


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="only glibc is tuned to retain memory"
)
def test_freed_memory_stays_resident_until_it_is_released():
    array = np.ones(200_000_000, np.uint8)
    peak_megabytes = get_resident_megabytes()
    del array
    assert get_resident_megabytes() > peak_megabytes - 50
    release_memory()
    assert get_resident_megabytes() < peak_megabytes - 150
