"""A pytest plugin that selects the number of virtual devices for each test.

The process always has eight, and `jax.devices()` returns them all. The meshes that the project
creates span all eight only in the tests of sharded code, because each extra device costs CPU time
in every call. Elsewhere they have one device. `pytest --eight-devices` uses eight everywhere.
"""

import inspect
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import jax
import pytest

from retrieval_jax.base import mesh

# The files and directories that use eight devices. A single test uses the marker `eight_devices`.
EIGHT_DEVICE_PATHS = [
    Path(__file__).parent / path
    for path in (
        "compat_jax/refresh/test_simulation.py",
        "compat_jax/test_losses.py",
        "compat_jax/test_training.py",
        "conftest.py",
        "landmark_jax",
        "moco_jax",
        "retrieval_jax/encoders/test_embedding.py",
        "retrieval_jax/indexes",
        "retrieval_jax/planning",
        "retrieval_jax/training",
    )
]
_create_mesh = mesh._create_mesh

jax.config.update("jax_num_cpu_devices", 8)  # `start_python` sets the count of a subprocess.


def pytest_addoption(parser):
    parser.addoption(
        "--eight-devices", action="store_true", help="run every test on eight virtual devices"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "eight_devices: shard arrays over eight virtual devices")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with _select_devices(item, item.path):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """Makes a shared fixture's device count independent of the test that requests it first."""
    if fixturedef.scope == "function":
        context = nullcontext()
    elif fixturedef.scope in ("session", "package"):
        context = _select_devices(request.node, Path(inspect.getfile(fixturedef.func)))
    else:
        context = _select_devices(request.node, request.node.path)
    with context:
        return (yield)


def _select_devices(node, path):
    """Returns a context in which the project's meshes have the device count for `node`."""
    uses_eight_devices = (
        node.config.getoption("--eight-devices")
        or node.get_closest_marker("eight_devices")
        or any(map(path.is_relative_to, EIGHT_DEVICE_PATHS))
    )
    create_mesh = _create_mesh if uses_eight_devices else _create_single_device_mesh
    return mock.patch.object(mesh, "_create_mesh", create_mesh)


def _create_single_device_mesh(devices):
    return _create_mesh(devices[:1])
