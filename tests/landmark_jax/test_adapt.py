"""The preset `adapt`: cached activations, closed-form initialization and model selection."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import landmark_jax
import retrieval_jax as rj
from landmark_jax import activation_cache, stage
from landmark_jax.activation_cache import ActivationCache
from landmark_jax.head_init import fit_whitening
from landmark_jax.labels import LabeledImages
from landmark_jax.model_selection import ModelSelector
from landmark_jax.settings import LandmarkSettings
from landmark_jax.validation import split_validation_set
from retrieval_jax.base.workdirs import find_checkpoint
from retrieval_jax.checkpoints.reader import read_classifier, read_meta
from retrieval_jax.config.files import parse_config
from retrieval_jax.encoders.split_points import get_weight_names_after_split
from tests.examples import write_patterns
from tests.retrieval_jax.encoders.reference_models import save_reference_model


class AdaptedRun(NamedTuple):
    workdir: Path
    frozen_block_inputs: list[bytes]  # The pixels of each image that entered the backbone.


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """The training images, the test images and the initial model."""
    directory = tmp_path_factory.mktemp("adapt")
    write_patterns(directory / "train", per_class=16, seed=0)
    write_patterns(directory / "test", per_class=6, seed=1)
    save_reference_model(directory / "init", "dinov2")
    return directory


def make_config(data_directory, overrides=None):
    values = {
        "init": str(data_directory / "init"),
        "data.source": str(data_directory / "train"),
        "eval.gallery": str(data_directory / "test"),
        "eval.queries": str(data_directory / "test"),
        "precision": "float32",
        "stages.1_layer.min_steps": 30,
        "stages.2_blocks.min_steps": 4,
        "stages.2_blocks.min_images": 0,
        "stages.2_blocks.blocks": 1,
    }
    return rj.load_config("adapt", values | (overrides or {}))


def find_changed_layers(initial_encoder, trained_encoder):
    return {
        name.split("/")[1]
        for name, array in initial_encoder.weights.items()
        if not np.array_equal(array, trained_encoder.weights[name])
    }


def make_summary(seen_class_map, unseen_class_map):
    return {"held_out/map@100": seen_class_map, "held_out/new_class_map@100": unseen_class_map}


@pytest.fixture(scope="module")
def adapted_run(data_directory):
    jit_network = activation_cache._jit_network
    images = []

    def jit_recording_network(architecture_json, preprocessing, split, numerics):
        apply_network = jit_network(architecture_json, preprocessing, split, numerics)

        def record_and_apply(weights, inputs):
            if preprocessing:
                # Black images only pad a batch.
                images.extend(image.tobytes() for image in np.asarray(inputs) if image.any())
            return apply_network(weights, inputs)

        return record_and_apply

    workdir = data_directory / "run"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(activation_cache, "_jit_network", jit_recording_network)
        landmark_jax.train(make_config(data_directory), workdir)
    return AdaptedRun(workdir, images)


def test_stage_table_starts_with_init_and_ends_with_a_better_model(data_directory, adapted_run):
    table = rj.stage_table(adapted_run.workdir)
    assert [row["stage"] for row in table] == ["start", "1_layer", "2_blocks", "2_blocks-result"]
    assert set(table[0]) == {
        *("stage", "step", "held_out/map@100", "held_out/new_class_map@100"),
        *("eval/map@100", "eval/recall@1", "eval/knn_accuracy"),
    }

    def compute_test_map(model):
        images = data_directory / "test"
        return rj.evaluate(images, images, model, precision="float32")["map@100"]

    initial_map = compute_test_map(data_directory / "init")
    final_map = compute_test_map(adapted_run.workdir)
    assert table[0]["eval/map@100"] == pytest.approx(initial_map, abs=1e-3)
    assert table[-1]["eval/map@100"] == pytest.approx(final_map, abs=1e-3)
    assert final_map > initial_map + 0.02
    assert len(read_classifier(find_checkpoint(adapted_run.workdir)).labels) == 12


def test_each_image_passes_through_the_frozen_blocks_once(adapted_run):
    images = adapted_run.frozen_block_inputs
    assert len(images) == len(set(images)) == 12 * (16 + 6)


@pytest.mark.parametrize(
    ("stage_name", "expected_layers"), [("1_layer", set()), ("2_blocks", {"blocks.1", "norm"})]
)
def test_only_layers_after_the_split_are_trained(
    data_directory, adapted_run, stage_name, expected_layers
):
    initial_encoder = rj.load_encoder(data_directory / "init")
    trained_encoder = rj.load_encoder(adapted_run.workdir / "stages" / stage_name)
    assert find_changed_layers(initial_encoder, trained_encoder) == expected_layers
    uncropped = dataclasses.replace(initial_encoder.preprocessing, crop_fraction=None)
    assert trained_encoder.preprocessing == uncropped


def test_run_resumes_in_a_stage_with_cached_activations(data_directory, adapted_run, tmp_path):
    workdir = shutil.copytree(adapted_run.workdir, tmp_path / "run")
    shutil.rmtree(workdir / "stages/2_blocks-result")
    shutil.rmtree(workdir / "stages/2_blocks/checkpoints")
    encoder = landmark_jax.train(make_config(data_directory), workdir)
    assert encoder.identity == rj.load_encoder(adapted_run.workdir).identity


def test_init_is_returned_if_no_stage_outperforms_it(data_directory, tmp_path, caplog):
    overrides = {"head.width": 2, "eval.gallery": None, "eval.queries": None}
    config = make_config(data_directory, overrides)
    config.stages = {"1_layer": stage(blocks=0, total_steps=1)}
    with caplog.at_level(logging.WARNING):
        for _ in range(2):  # The second call resumes the finished run.
            encoder = landmark_jax.train(config, tmp_path)
    assert encoder.identity == rj.load_encoder(data_directory / "init").identity
    assert "No stage outperformed the starting model" in caplog.text
    assert "training images or their clean list" in read_meta(find_checkpoint(tmp_path))["inputs"]


def test_activations_are_recomputed_if_they_do_not_fit_in_memory(
    data_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(activation_cache, "get_total_memory_bytes", lambda: 0)
    overrides = {"keep_best": False, "eval.gallery": None, "eval.queries": None}
    config = make_config(data_directory, overrides)
    config.stages = {"only": stage(blocks=1, total_steps=2, batch_size=16)}
    encoder = landmark_jax.train(config, tmp_path)
    assert find_changed_layers(rj.load_encoder(config.init), encoder) == {"blocks.1", "norm"}


@pytest.mark.parametrize("family", ["dinov3", "siglip", "convnext", "resnet"])
def test_cached_activations_give_the_same_embeddings_as_pixels(family, shapes_directory, tmp_path):
    images = shapes_directory / "red"
    encoder = rj.load_encoder(save_reference_model(tmp_path, family))
    cache = ActivationCache(trainable_block_count=1, precision="float32")
    cache.make_embedder(encoder)(images)

    weights = dict(encoder.weights)
    for name in get_weight_names_after_split(encoder.architecture, encoder.preprocessing.size, 1):
        weights[name] = weights[name] * np.float32(1.1)
    tuned_encoder = rj.Encoder(encoder.architecture, encoder.preprocessing, weights)
    expected = rj.embed(images, tuned_encoder, precision="float32").vectors
    actual = cache.make_embedder(tuned_encoder)(images).vectors
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_held_out_classes_and_images_are_disjoint_from_training(data_directory):
    settings = parse_config(make_config(data_directory), LandmarkSettings)
    images = LabeledImages.from_source(rj.open_source(data_directory / "train"))
    training_images, validation_set = split_validation_set(images, settings, hold_out_classes=True)
    unseen_images = validation_set.unseen_class_images
    subsets = [training_images, validation_set.seen_class_images, unseen_images]
    assert [len(subset) for subset in subsets] == [10 * 13, 10 * 3, 2 * 16]
    assert len({row for subset in subsets for row in subset.rows}) == len(images)
    assert set(training_images.class_names).isdisjoint(unseen_images.class_names)


def test_gain_on_seen_classes_does_not_offset_a_regression_on_unseen_ones():
    summaries = [
        make_summary(0.5, 0.5),
        make_summary(0.6, 0.52),
        make_summary(0.9, 0.45),
        make_summary(0.55, 0.55),
    ]
    selector = ModelSelector(seen_image_count=200, unseen_image_count=400, unseen_class_count=20)
    assert selector.select_best(summaries) is summaries[1]


def test_init_is_selected_without_validation_images():
    summaries = [{}, {}]
    assert ModelSelector(0, 0, 0).select_best(summaries) is summaries[0]


@pytest.mark.parametrize(("image_count", "expected_index"), [(5, 0), (500, 1)])
def test_smaller_validation_set_requires_a_larger_gain(image_count, expected_index):
    summaries = [{"held_out/map@100": 0.75}, {"held_out/map@100": 0.77}]
    assert ModelSelector(image_count, 0, 0).select_best(summaries) is summaries[expected_index]


@pytest.mark.parametrize(("class_count", "expected_rate"), [(3, 3e-5), (30, 3e-4), (300, 3e-4)])
def test_learning_rate_is_reduced_for_few_classes(class_count, expected_rate):
    settings = parse_config(rj.load_config("adapt"), LandmarkSettings)
    stage_settings = settings.resolve_stage("1_layer", image_count=1000, class_count=class_count)
    assert stage_settings.optimizer.learning_rate == pytest.approx(expected_rate)


def test_whitening_attenuates_only_within_class_variance():
    classes = np.arange(400) % 4
    features = np.zeros((400, 12), np.float32)
    features[:, 0] = np.random.default_rng(0).normal(size=400)
    features[:, 1] = classes
    kernel, bias = fit_whitening(features, classes, dimension=12)
    np.testing.assert_allclose(kernel, np.diag([0.5] + [1] * 11), atol=1e-5)
    np.testing.assert_allclose((features @ kernel + bias).mean(axis=0), 0, atol=1e-5)
    narrow_kernel, _ = fit_whitening(features, classes, dimension=1)
    assert abs(narrow_kernel[1, 0]) == pytest.approx(1, abs=0.01)
