"""Process-wide settings. Only the commands, the trainers and the user call `tune_process`."""

import ctypes
import functools
import gc
import importlib
import os
import platform
import sys
from pathlib import Path

_MAX_COMPILATION_CACHE_BYTES = 4 * 2**30
_THREAD_HEAP_BYTES = 2**26
# The parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4


@functools.cache
def tune_process() -> None:
    """Applies the process-wide performance settings that the commands and trainers use.

    It enables JAX's persistent compilation cache. Without an accelerator, it makes the allocator
    retain memory between steps. With one, it allows embedding to start worker processes, so a
    script needs the guard `if __name__ == "__main__":`.

    Call it before the first JAX computation. If it is called before NumPy and JAX are imported, it
    also shortens OpenBLAS's busy-waiting and calls `gc.freeze`. Repeated calls have no effect.
    """
    # OpenBLAS threads would busy-wait after each matmul, on the cores that XLA needs next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if "jax" not in sys.modules and gc.isenabled():
        _import_jax_without_gc()
    import jax

    _enable_compilation_cache()
    # The allocator retains blocks of any size only for the main thread, so a CPU executable must
    # run on the thread that calls it. JAX reads this option when its backend initializes.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu" and _has_glibc():
        _retain_freed_memory()


def _import_jax_without_gc() -> None:
    """Excludes JAX's module objects, which live until exit, from garbage collection.

    Scanning them during the import and again at exit would take 20% of a short command's time.
    """
    gc.disable()
    importlib.import_module("jax")
    gc.freeze()
    gc.enable()


def _enable_compilation_cache() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jax.config.update("jax_compilation_cache_dir", str(cache_home / "retrieval_jax" / "xla"))
    jax.config.update("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _retain_freed_memory() -> None:
    """Stops glibc from returning large freed blocks to the kernel.

    XLA frees a CPU executable's temporary buffers after each call, so by default the next call
    faults every page in again. With these settings glibc retains blocks of any size for the main
    thread, and up to the size of a heap for other threads.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def release_memory() -> None:
    """Returns retained memory to the kernel. Call it after a rare job with a high peak."""
    if is_process_tuned() and _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def is_process_tuned() -> bool:
    """Returns whether `tune_process` was called, which also permits starting worker processes."""
    return tune_process.cache_info().currsize > 0
