"""What geometric verification adds to training: labels for unlabeled images, and kept labels."""

import numpy as np
import pytest

import landmark_jax
import retrieval_jax as rj
from landmark_jax import pseudo_labels
from landmark_jax.cleaning import mark_clean_labels
from landmark_jax.labels import LabeledImages
from retrieval_jax.base.workdirs import find_checkpoint
from retrieval_jax.checkpoints.reader import read_classifier
from tests.scenes import encode_photo, write_photos


def make_config(source, init):
    values = {"init": str(init), "data.source": str(source), "precision": "float32"}
    return rj.load_config("adapt", values | {"stages.1_layer.min_steps": 10})


def test_adapt_trains_on_the_clusters_of_unlabeled_photos(trained_workdir, tmp_path, monkeypatch):
    photos = write_photos(tmp_path / "photos", 4, range(4), labeled=False)
    (photos / "single.png").write_bytes(encode_photo(50))
    config = make_config(photos, trained_workdir)
    encoder = landmark_jax.train(config, tmp_path / "run")

    (clusters_path,) = (tmp_path / "run").glob("clusters-*.npy")
    assert np.load(clusters_path).tolist() == [*np.repeat(range(4), 4), -1]
    classifier = read_classifier(find_checkpoint(tmp_path / "run/stages/1_layer"))
    assert classifier.labels == [f"cluster-{index}" for index in range(4)]
    monkeypatch.delattr(pseudo_labels, "mine_clusters")  # A resumed run reads the stored clusters.
    assert landmark_jax.train(config, tmp_path / "run").identity == encoder.identity


def test_unrelated_photos_are_a_clear_error(trained_workdir, tmp_path):
    photos = write_photos(tmp_path / "photos", 3, [0], labeled=False)
    with pytest.raises(rj.UserError, match="verification found 0 object"):
        landmark_jax.train(make_config(photos, trained_workdir), tmp_path / "run")


def test_a_verified_match_to_its_own_class_keeps_a_flagged_image(tmp_path, caplog):
    photos = write_photos(tmp_path / "photos", 2, range(12))
    (photos / "0/wrong.png").write_bytes(encode_photo(1, 20))
    source = rj.open_source(photos)
    ids = source.get_ids().to_pylist()
    # The encoder places a correctly labeled photo among the other class, as well as the wrong one.
    is_near_class_1 = [name in ("0/0.png", "0/wrong.png") or name[0] == "1" for name in ids]
    vectors = np.eye(2)[np.array(is_near_class_1, int)]
    embeddings = rj.Embeddings(ids, source.get_labels().to_pylist(), vectors)

    images = mark_clean_labels(LabeledImages.from_source(source), lambda: embeddings, tmp_path)
    assert np.array(ids)[~images.clean_mask].tolist() == ["0/wrong.png"]
    assert "1 of 25 labels are probably wrong" in caplog.text
    assert "leaves those images out" in caplog.text
