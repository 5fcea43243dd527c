import dataclasses
import shutil
from pathlib import Path

import pytest

import compat_jax
import retrieval_jax as rj
from tests.examples import make_compat_config, write_patterns


@dataclasses.dataclass(frozen=True)
class UpgradeScenario:
    """Labeled images, a weak old model, and two better successors. Copy a path before changing it.

    Attributes:
      images: 360 gallery images in 12 classes.
      queries: 48 query images, whose ids also occur in `images`.
      ract_model: trained with the RACT loss at another resolution, with no adapter.
      adapter_model: trained with no compatibility loss and another dimension, with an adapter.
    """

    images: Path
    queries: Path
    old_model: Path
    ract_model: Path
    adapter_model: Path


def write_scenario(root):
    images = write_patterns(root / "images", per_class=30, seed=0)
    write_patterns(root / "queries", per_class=4, seed=1)
    compat_jax.train(make_compat_config(images, {"total_steps": 3}), root / "old")
    successor = {"old_model": str(root / "old"), "total_steps": 60, "seed": 1}
    compat_jax.train(make_compat_config(images, successor | {"head.width": 24}), root / "adapter")
    ract = {"compat.loss": "ract", "compat.bridge": False, "model.image_size": 12}
    compat_jax.train(make_compat_config(images, successor | ract), root / "ract")


@pytest.fixture(scope="session")
def scenario(build_once):
    root = build_once("upgrade_scenario", write_scenario)
    return UpgradeScenario(
        images=root / "images",
        queries=root / "queries",
        old_model=root / "old",
        ract_model=root / "ract",
        adapter_model=root / "adapter",
    )


@pytest.fixture(scope="session")
def old_embeddings(scenario):
    """The old model's embeddings of the gallery images."""
    return rj.embed(scenario.images, scenario.old_model)


@pytest.fixture(scope="session")
def gallery_template(scenario, tmp_path_factory):
    directory = tmp_path_factory.mktemp("template") / "gallery"
    rj.index(scenario.images, directory, scenario.old_model)
    return directory


@pytest.fixture
def gallery_directory(gallery_template, tmp_path):
    """A new gallery of the scenario's images, indexed with the old model."""
    return shutil.copytree(gallery_template, tmp_path / "gallery")


@pytest.fixture
def image_directory(scenario, tmp_path):
    """A copy of the scenario's gallery images, for a test to change."""
    return shutil.copytree(scenario.images, tmp_path / "images")
