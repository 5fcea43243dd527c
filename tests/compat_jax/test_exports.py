import ast
from pathlib import Path

import compat_jax


def test_dir_and_type_checkers_see_every_public_name():
    module = ast.parse(Path(compat_jax.__file__).read_text())
    (type_checking_block,) = (node for node in module.body if isinstance(node, ast.If))
    static_modules_by_name = {
        alias.name: statement.module
        for statement in type_checking_block.body
        for alias in statement.names
    }
    runtime_modules_by_name = {
        name: getattr(compat_jax, name).__module__ for name in compat_jax.__all__
    }
    assert static_modules_by_name == runtime_modules_by_name
    assert dir(compat_jax) == sorted(static_modules_by_name)
