"""Loads a user-defined class from a reference of the form "path/to/file.py:Class".

A checkpoint stores the source code of its backbone's file, so that it loads on any machine. That
code is executed only if a config on this machine has referenced identical code, or if the user sets
TRUST_VARIABLE.
"""

import functools
import hashlib
import os
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import to_local_path

TRUST_VARIABLE = "RETRIEVAL_JAX_TRUST_CODE"


class UserClass(NamedTuple):
    """A class and the source code that defines it. A checkpoint stores the fields in this order."""

    file_name: str
    class_name: str
    source_code: str

    @classmethod
    def from_reference(cls, reference: str) -> "UserClass":
        """Reads the file of a "path/to/file.py:Class" reference, and marks its code as trusted."""
        path, _, class_name = reference.rpartition(":")
        source_path = to_local_path(path)
        if not source_path.is_file():
            raise UserError(f"{path} does not exist; reference a class as path/to/file.py:Class.")
        user_class = cls(Path(path).name, class_name, source_path.read_text("utf-8-sig"))
        user_class._trust_marker_path.parent.mkdir(parents=True, exist_ok=True)
        user_class._trust_marker_path.touch()
        return user_class

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source_code.encode()).hexdigest()

    def load_class(self, base_class: type) -> Any:
        """Executes the source code, and returns the class.

        Raises:
          UserError: the code is untrusted, raises, or defines no such subclass of `base_class`.
        """
        if not (self._trust_marker_path.exists() or os.environ.get(TRUST_VARIABLE) == "1"):
            raise UserError(
                f"This model would run its own code, from {self.file_name!r}. Review the code in "
                f"the checkpoint's meta/metadata, and if you trust it, set {TRUST_VARIABLE}=1."
            )
        loaded_class = getattr(_execute_module(self), self.class_name, None)
        if not (isinstance(loaded_class, type) and issubclass(loaded_class, base_class)):
            raise UserError(
                f"{self.file_name} must define {self.class_name} as a "
                f"{base_class.__module__}.{base_class.__name__}."
            )
        return loaded_class

    @property
    def _trust_marker_path(self) -> Path:
        state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return Path(state_home, "retrieval_jax", "trusted", self.digest)


def is_user_class_reference(name: str) -> bool:
    return ".py:" in name


def has_loaded_user_code() -> bool:
    """Returns whether this process has executed the source code of any `UserClass`."""
    return _execute_module.cache_info().currsize > 0


@functools.cache
def _execute_module(user_class: UserClass) -> types.ModuleType:
    module = types.ModuleType(f"_{user_class.digest}")
    sys.modules[module.__name__] = module
    try:
        exec(compile(user_class.source_code, user_class.file_name, "exec"), vars(module))
    except Exception as error:
        raise UserError(
            f"Running {user_class.file_name} raised {type(error).__name__}: {error}"
        ) from error
    return module
