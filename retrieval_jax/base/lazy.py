"""Imports that are deferred until first use.

With them, `--help` and input workers do not import JAX, and a train step does not import Grain.
"""

import importlib
import time
from collections.abc import Callable, Mapping
from typing import Any

IMPORTED_AT = time.time()  # The package imports this module before any other.


def make_lazy_getattr(package: str, modules_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that imports each public name on first access.

    Args:
      package: the `__name__` of the package, against which relative modules are resolved.
      modules_by_name: the module that defines each name.
    """

    def import_attribute(name: str) -> Any:
        if name not in modules_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules_by_name[name], package), name)

    return import_attribute


class LazyModule:
    """A module that is imported when one of its attributes is first read."""

    def __init__(self, name: str):
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._name), name)
