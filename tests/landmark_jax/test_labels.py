import numpy as np
import pytest

import retrieval_jax as rj
from benchmarks.cleaner import generate_labeled_vectors
from landmark_jax import cleaning
from landmark_jax.labels import LabeledImages
from landmark_jax.settings import StageSettings
from landmark_jax.validation import has_plateaued
from retrieval_jax.data.augmentation import apply_affine_warp


def make_images(classes, clean_flags):
    return LabeledImages(
        parent=None,
        rows=np.arange(len(classes)),
        class_names=[str(index) for index in range(max(classes) + 1)],
        classes=np.array(classes),
        clean_mask=np.array(clean_flags, bool),
    )


def flag_noisy_labels(vectors, classes):
    support = cleaning.compute_neighbor_support(vectors, classes, np.bincount(classes))
    return cleaning.flag_label_noise(support)


@pytest.mark.parametrize(
    ("stage", "relative_weights"),
    [
        (StageSettings(noisy_weight=0.5), np.array([1, 1, 0.5, 1]) / np.log([4, 4, 4, 2])),
        # The class with one image counts as having two.
        (StageSettings(class_weight="log"), 1 / np.log([3, 3, 3, 2])),
        (StageSettings(class_weight="equal"), np.ones(4)),
    ],
)
def test_loss_weights_depend_on_class_size_and_noise_and_have_mean_one(stage, relative_weights):
    images = make_images(classes=[0, 0, 0, 1], clean_flags=[1, 1, 0, 1])
    expected = relative_weights / relative_weights.mean()
    assert images.compute_loss_weights(stage) == pytest.approx(expected)


def test_validation_takes_one_clean_image_from_each_class_with_at_least_four():
    images = make_images(classes=[0] * 9 + [1] * 4 + [2] * 5, clean_flags=[1] * 16 + [0] * 2)
    training_images, validation_images = images.hold_out_images(per_class=1, seed=0)
    assert validation_images.class_names == ["0", "1"]
    assert validation_images.clean_mask.tolist() == [True, True]
    assert sorted([*training_images.rows, *validation_images.rows]) == list(range(18))
    rows_by_seed = [tuple(images.hold_out_images(1, seed)[1].rows) for seed in range(4)]
    assert rows_by_seed[0] == tuple(validation_images.rows)
    assert len(set(rows_by_seed)) > 1


def test_unlabeled_images_are_rejected_with_their_count(shapes_directory):
    with pytest.raises(rj.UserError, match=r"16 of the 16 images .* no label, such as '00\.png'"):
        LabeledImages.from_source(rj.open_source(shapes_directory / "red"))


def test_clean_manifest_is_matched_by_id(shapes_directory, tmp_path):
    source = rj.open_source(shapes_directory)
    manifest = tmp_path / "clean.csv"
    manifest.write_text(f"path,id\n{shapes_directory}/blue/01.png,blue/01.png\n")
    assert np.flatnonzero(LabeledImages.from_source(source, manifest).clean_mask).tolist() == [1]
    manifest.write_text(f"path\n{shapes_directory}/blue/01.png\n")
    with pytest.raises(rj.UserError, match="the same ids"):
        LabeledImages.from_source(source, manifest)


def test_label_support_is_relative_to_the_class_size():
    support = cleaning.compute_class_support(
        classes=np.array([1, 2, 3]),
        neighbor_classes=np.array([[1] + [0] * 9, [0] * 10, [0] * 10]),
        class_sizes=np.array([50, 2, 1, 50]),
    )
    assert support.label_support.tolist() == [1, 1, 0]
    assert support.likely_class.tolist() == [0, 0, 0]
    assert support.likely_support.tolist() == [0.9, 1, 1]


@pytest.mark.parametrize(
    ("losses", "expected"), [([3, 2], False), ([3, 2, 2.5], False), ([3, 2, 2.5, 2], True)]
)
def test_plateau_is_detected_after_two_validations_without_a_new_minimum(losses, expected):
    assert has_plateaued([{"loss": loss} for loss in losses], patience=2) == expected


def test_affine_warp_moves_the_center_only_by_its_translation():
    pixels = np.zeros((21, 21, 3), np.uint8)
    pixels[10, 10] = 255
    assert apply_affine_warp(pixels, np.array([[0.2, 0.1, 0], [-0.1, 0.2, 0]]))[10, 10, 0] == 255
    assert apply_affine_warp(pixels, np.array([[0, 0, 0.2], [0, 0, 0]]))[10, 12, 0] == 255


def test_approximate_search_flags_the_same_labels_as_exact_search(monkeypatch):
    vectors, classes, is_mislabeled = generate_labeled_vectors(
        1500, np.random.default_rng(0), dimension=128
    )
    exact_flags = flag_noisy_labels(vectors, classes)
    monkeypatch.setattr(cleaning, "_MAX_EXACT_SEARCH_IMAGES", 1000)
    monkeypatch.delattr(cleaning, "ExactIndex")
    approximate_flags = flag_noisy_labels(vectors, classes)
    assert (approximate_flags == exact_flags).mean() > 0.99
    assert approximate_flags[is_mislabeled].mean() > 0.8


def test_cleaning_never_flags_an_entire_class(shapes_directory, tmp_path):
    source = rj.open_source(shapes_directory)
    classes = np.array([0] * 23 + [1] * 23 + [2] * 2)
    # Image 22 lies in the other class's cluster, and class 2 has one image in each cluster.
    vectors = np.eye(2)[[0] * 22 + [1] * 24 + [0, 1]] + np.arange(48)[:, None] / 1e4
    images = LabeledImages(source, np.arange(48), ["a", "b", "c"], classes, clean_mask=None)
    embeddings = rj.Embeddings(source.get_ids().to_pylist(), None, vectors)
    cleaned_images = cleaning.mark_clean_labels(images, lambda: embeddings, tmp_path)
    assert np.flatnonzero(~cleaned_images.clean_mask).tolist() == [22]
    assert np.load(tmp_path / "suspect_rows.npy").tolist() == [22]
