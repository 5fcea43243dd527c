import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release_artifacts(tmp_path_factory):
    """The directory of artifacts that release 0.2.0 wrote. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("artifacts")
    with tarfile.open(Path(__file__).with_name("artifacts_0_2_0.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def artifacts_copy(release_artifacts, tmp_path, monkeypatch):
    """A copy of the artifacts, which is the current directory."""
    directory = shutil.copytree(release_artifacts, tmp_path / "artifacts")
    monkeypatch.chdir(directory)
    return directory
