"""The linear probe, fine-tuning, and the augmentations of the DeiT recipe."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import moco_jax
import retrieval_jax as rj
from moco_jax import probe
from moco_jax.transfer.mixing import erase_random_boxes, mix_image_pairs
from moco_jax.transfer.randaugment import OPERATIONS
from tests.examples import make_test_image, write_patterns


def make_config(preset, source, validation, overrides):
    defaults = {
        "data.source": str(source),
        "data.validation": str(validation),
        "batch_size": 16,
        "model.image_size": 16,
        "precision": "float32",
    }
    return rj.load_config(preset, defaults | overrides)


def test_probe_accuracy_matches_logistic_regression(trained_workdir, tmp_path):
    training_directory = write_patterns(tmp_path / "train", per_class=40, seed=0)
    validation_directory = write_patterns(tmp_path / "validation", per_class=40, seed=1)
    overrides = {
        "init": str(trained_workdir),
        "batch_size": 160,
        "epochs": 150,
        "validate_every_epochs": 150,
        "optimizer.base_learning_rate": 1.0,
    }
    config = make_config("probe_small", training_directory, validation_directory, overrides)
    metrics = moco_jax.linear_probe(config, tmp_path / "run")

    encoder = rj.load_encoder(trained_workdir)
    raw_encoder = dataclasses.replace(encoder, raw=True)
    training = rj.embed(training_directory, raw_encoder, precision="float32")
    validation = rj.embed(validation_directory, raw_encoder, precision="float32")
    reference = LogisticRegression(C=10, max_iter=3000).fit(training.vectors, training.labels)
    expected_top1 = reference.score(validation.vectors, validation.labels)
    assert metrics["top1"] == pytest.approx(expected_top1, abs=0.04)
    accuracies = [value for name, value in metrics.items() if name.startswith("top1_at_")]
    assert metrics["top1"] == max(accuracies) > 0.3
    assert rj.load_encoder(tmp_path / "run").identity == encoder.identity


def test_momentum_prefix_selects_the_momentum_encoder_and_is_recorded(
    shapes_directory, trained_workdir, tmp_path
):
    momentum_model = f"momentum:{trained_workdir}"
    overrides = {
        "init": momentum_model,
        "data.source": shapes_directory,
        "data.validation": shapes_directory,
        "model.image_size": 16,
        "model.crop_fraction": 1,
        "batch_size": 16,
        "total_steps": 2,
        "precision": "float32",
    }
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    probe.main(["--config=probe_vit", f"--workdir={tmp_path}", *flags])
    assert json.loads((tmp_path / "results.json").read_text())["encoder"] == "momentum"
    probed_identity = rj.load_encoder(tmp_path).identity
    assert probed_identity == rj.load_encoder(momentum_model).identity
    assert probed_identity != rj.load_encoder(trained_workdir).identity
    with pytest.raises(rj.UserError, match="no momentum encoder"):
        rj.load_encoder(f"momentum:{tmp_path}")


def test_probe_rejects_a_resume_after_the_weights_of_init_changed(
    shapes_directory, trained_workdir, tmp_path
):
    init_workdir = shutil.copytree(trained_workdir, tmp_path / "init")
    overrides = {"init": str(init_workdir), "total_steps": 2}
    config = make_config("probe_small", shapes_directory, shapes_directory, overrides)
    moco_jax.linear_probe(config, tmp_path / "run")
    shutil.rmtree(init_workdir / "checkpoints/6")
    with pytest.raises(rj.UserError, match="weights of init are not the same"):
        moco_jax.linear_probe(config, tmp_path / "run")


def test_deit_recipe_trains_every_weight_and_learns_the_classes(
    shapes_directory, trained_workdir, tmp_path
):
    overrides = {
        "init": str(trained_workdir),
        "total_steps": 60,
        "optimizer.learning_rate": 3e-3,
        "validate_every_epochs": 100,
    }
    config = make_config("finetune_vit_b", shapes_directory, shapes_directory, overrides)
    assert moco_jax.fine_tune(config, tmp_path)["top1"] > 0.9
    initial_weights = rj.load_encoder(trained_workdir).weights
    final_weights = rj.load_encoder(tmp_path).weights
    for name, initial_weight in initial_weights.items():
        assert not np.array_equal(initial_weight, final_weights[name]), name


def test_validation_labels_missing_from_the_training_data_are_rejected(shapes_directory, tmp_path):
    validation_directory = write_patterns(tmp_path / "validation", per_class=1, seed=0)
    config = make_config("finetune_small", shapes_directory, validation_directory, {})
    with pytest.raises(rj.UserError, match="12 labels of"):
        moco_jax.fine_tune(config, tmp_path / "run")


@pytest.mark.parametrize(("mixup_alpha", "cutmix_alpha"), [(0.8, 0), (0, 1)])
def test_mixed_targets_equal_the_pixel_fraction_of_each_image(mixup_alpha, cutmix_alpha):
    images = np.stack([np.zeros((32, 32, 3)), np.ones((32, 32, 3))])
    mix_batch = jax.jit(mix_image_pairs, static_argnums=(3, 4))
    mixed_images, targets = jax.device_get(
        mix_batch(jax.random.key(3), images, np.eye(2), mixup_alpha, cutmix_alpha)
    )
    assert 0 < targets[0, 1] < 1
    np.testing.assert_allclose(mixed_images.mean(axis=(1, 2, 3)), targets[:, 1], atol=1e-5)
    assert len(np.unique(mixed_images[0])) == (2 if cutmix_alpha else 1)


def test_erasing_has_the_given_probability_and_covers_up_to_a_third_of_an_image():
    erase_batch = jax.jit(erase_random_boxes, static_argnums=2)
    images = np.asarray(erase_batch(jax.random.key(0), np.zeros((800, 32, 32, 1)), 0.25))
    erased_fractions = (images != 0).mean(axis=(1, 2, 3))
    assert (erased_fractions > 0).mean() == pytest.approx(0.25, abs=0.05)
    assert 0.25 < erased_fractions.max() < 0.37


def test_each_randaugment_operation_changes_the_pixels_and_preserves_the_size():
    image = make_test_image().point(lambda value: value * 3 // 4)
    for operation in OPERATIONS:
        augmented = operation(image, 0.9)
        assert augmented.size == image.size
        assert augmented.tobytes() != image.tobytes()


@pytest.mark.parametrize(
    ("dataset", "weight_decay", "drop_path", "mixup", "cutmix"),
    [
        ("cifar10", 0.1, 0.1, 0.8, 1),
        ("cifar100", 0.1, 0.1, 0.5, 1),
        ("flowers", 0.3, 0.1, 0, 0),
        ("pets", 0.1, 0, 0.8, 0),
    ],
)
def test_transfer_preset_has_the_published_hyperparameters(
    dataset, weight_decay, drop_path, mixup, cutmix
):
    config = rj.load_config(f"transfer_{dataset}")
    assert config.optimizer.weight_decay == weight_decay
    assert config.drop_path == drop_path
    assert config.augment.mixup == mixup
    assert config.augment.cutmix == cutmix
    assert config.optimizer.base_learning_rate * config.batch_size / 256 == pytest.approx(6e-4)
