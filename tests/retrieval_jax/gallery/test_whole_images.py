import numpy as np
import pytest
from PIL import Image

import retrieval_jax as rj


@pytest.fixture(scope="module")
def embedder(trained_workdir):
    return rj.Embedder(trained_workdir)


@pytest.fixture
def panoramas(tmp_path):
    """Two classes of wide images that differ only outside of the center crop."""
    for color in ("red", "blue"):
        (tmp_path / "photos" / color).mkdir(parents=True)
        for width in (150, 160):
            image = Image.new("RGB", (width, 32), color)
            image.paste("gray", (40, 0, width - 40, 32))
            image.save(tmp_path / "photos" / color / f"{width}.png")
    return tmp_path / "photos"


def test_a_new_gallery_and_evaluate_see_the_borders_that_embed_crops(panoramas, embedder, tmp_path):
    assert np.ptp(embedder(panoramas).vectors, axis=0).max() < 1e-6
    assert rj.evaluate(panoramas, panoramas, embedder)["recall@1"] == 1
    gallery = rj.index(panoramas, tmp_path / "gallery", embedder)
    gallery.export(tmp_path / "export.parquet")
    imported = rj.index(tmp_path / "export.parquet", tmp_path / "imported", embedder)
    for results in (gallery.nearest(panoramas), imported.nearest(panoramas)):
        assert results.ids[:, 0].tolist() == results.queries.ids
        np.testing.assert_allclose(results.scores[:, 0], 1, atol=1e-3)


def test_a_gallery_of_cropped_embeddings_crops_its_queries(panoramas, embedder, tmp_path):
    gallery = rj.index(embedder(panoramas), tmp_path / "gallery", embedder)
    np.testing.assert_allclose(gallery.nearest(panoramas).scores, 1, atol=1e-3)
