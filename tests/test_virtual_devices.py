import pytest

from retrieval_jax.base.mesh import create_global_mesh, create_local_mesh
from tests.virtual_devices import EIGHT_DEVICE_PATHS


@pytest.fixture(scope="module")
def module_mesh():
    return create_global_mesh()


@pytest.fixture
def default_device_count(pytestconfig):
    return 8 if pytestconfig.getoption("--eight-devices") else 1


@pytest.mark.eight_devices
def test_marker_applies_to_the_test_but_not_to_module_fixtures(module_mesh, default_device_count):
    assert create_global_mesh().size == 8
    assert create_local_mesh().size == 8
    assert module_mesh.size == default_device_count


def test_unmarked_test_has_the_default_device_count(default_device_count):
    assert create_global_mesh().size == default_device_count


@pytest.mark.parametrize("path", EIGHT_DEVICE_PATHS, ids=lambda path: path.name)
def test_eight_device_path_exists(path):
    """A renamed file would otherwise run on one device without any failure."""
    assert path.exists()
