"""The stored keys of each trainer's config and inputs, their migration, and their comparison.

The literals are those of releases that users have run. Extend them, but never edit them.
"""

import dataclasses
import json

import pytest

import retrieval_jax as rj
from compat_jax.settings import CompatSettings
from landmark_jax.settings import LandmarkSettings
from moco_jax.settings import MocoSettings
from moco_jax.transfer.settings import FinetuneSettings, ProbeSettings
from retrieval_jax.config.files import parse_config
from retrieval_jax.config.resume import find_run_changes, list_config_keys, migrate_config
from retrieval_jax.config.settings import SETTINGS_CLASSES, TrainSettings
from tests.examples import run_python

CORE_KEYS = """
    trainer seed batch_size shrink_batch_to_data epochs total_steps init precision log_every_steps
    checkpoint_every_steps checkpoint_every_minutes keep_checkpoints shard_weights profile_at_step
    data.source data.workers data.max_broken_share
    model.name model.image_size model.crop_fraction model.patch_size model.width model.depth
    model.heads model.positions model.last_norm model.mlp_norm model.pooling model.remat
    optimizer.name optimizer.base_learning_rate optimizer.learning_rate optimizer.decay
    optimizer.weight_decay optimizer.decay_kernels_only optimizer.warmup_epochs
    optimizer.warmup_steps optimizer.clip_norm
    eval.gallery eval.queries eval.data eval.every_steps plan.tpu plan.images plan.classes
"""
MOCO_KEYS = """
    chunk_size moco.objective moco.temperature moco.momentum moco.constant_momentum
    moco.hidden_width moco.output_width moco.head_norm moco.predictor moco.prototypes
    moco.freeze_patches augment.min_area augment.blur augment.flip
    monitor.enabled monitor.every_steps monitor.bank_size
"""
TRANSFER_KEYS = " data.validation validate_every_epochs augment.min_area augment.flip "
PROBE_KEYS = " rates rate_ratio "
FINETUNE_KEYS = """
    augment.randaugment augment.erase augment.mixup augment.cutmix augment.repeats
    drop_path label_smoothing
"""
LANDMARK_KEYS = """
    data.clean frozen_norm head.width head.swish
    classifier.scale classifier.dynamic_scale classifier.margin_kind classifier.margin
    classifier.min_margin classifier.centres augment.flip augment.min_area augment.warp
    validation.per_class validation.every_epochs
    stages.*.subset stages.*.find_clean stages.*.noisy_weight stages.*.class_weight
    stages.*.image_size stages.*.batch_size stages.*.epochs stages.*.total_steps stages.*.patience
    stages.*.rate_factor stages.*.start_from stages.*.carry
"""
COMPAT_KEYS = """
    old_model compat.loss compat.weight compat.temperature compat.negatives
    compat.gradient_through_negatives compat.bridge split.kind split.old_share split.seed
"""
# The keys that every release has stored.
ORIGINAL_KEYS = {
    "moco_jax.main": CORE_KEYS + MOCO_KEYS,
    "moco_jax.probe": CORE_KEYS + TRANSFER_KEYS + PROBE_KEYS,
    "moco_jax.finetune": CORE_KEYS + TRANSFER_KEYS + FINETUNE_KEYS,
    "landmark_jax.main": CORE_KEYS + LANDMARK_KEYS,
    "compat_jax.main": CORE_KEYS + LANDMARK_KEYS + COMPAT_KEYS,
}
# The keys that later releases added, with the values that reproduce the earlier behavior.
LANDMARK_ADDED_KEYS = {
    "full_rate_classes": 1,
    "keep_best": False,
    "revision": 1,
    "mine_labels": False,
    "whole_images": False,
    "head.fitted": False,
    "stages.*.size_factor": None,
    "stages.*.min_steps": None,
    "stages.*.max_steps": None,
    "stages.*.min_images": 0,
    "stages.*.blocks": None,
}
ADDED_KEYS = {
    "landmark_jax.main": LANDMARK_ADDED_KEYS,
    "compat_jax.main": LANDMARK_ADDED_KEYS | {"compat.from_old": False},
}

CORE_MUTABLE_KEYS = """
    data.source data.workers data.max_broken_share log_every_steps checkpoint_every_steps
    checkpoint_every_minutes keep_checkpoints profile_at_step precision model.remat shard_weights
    eval.gallery eval.queries eval.data eval.every_steps plan.tpu plan.images plan.classes
"""
MUTABLE_KEYS = {
    "moco_jax.main": CORE_MUTABLE_KEYS + "chunk_size",
    "moco_jax.probe": CORE_MUTABLE_KEYS + "data.validation",
    "moco_jax.finetune": CORE_MUTABLE_KEYS + "data.validation",
    "landmark_jax.main": CORE_MUTABLE_KEYS + "data.clean",
    "compat_jax.main": CORE_MUTABLE_KEYS + "data.clean old_model",
}

CORE_INPUTS = {"images or labels in data.source", "contents of the backbone's file"}
TRANSFER_INPUTS = {"images of data.validation", "weights of init"}
LANDMARK_INPUTS = {
    "training images or their clean list",
    "images of the stage",
    "weights it started from",
}
INPUTS = {
    "moco_jax.main": CORE_INPUTS | {"contents of the objective's file"},
    "moco_jax.probe": CORE_INPUTS | TRANSFER_INPUTS,
    "moco_jax.finetune": CORE_INPUTS | TRANSFER_INPUTS,
    "landmark_jax.main": CORE_INPUTS | LANDMARK_INPUTS,
    "compat_jax.main": CORE_INPUTS | LANDMARK_INPUTS | {"weights or vectors of old_model"},
}

for_each_trainer = pytest.mark.parametrize(
    "settings_class",
    [MocoSettings, ProbeSettings, FinetuneSettings, LandmarkSettings, CompatSettings],
)


def make_description(settings):
    """Returns a run description as it is after a JSON round trip, with every input."""
    description = {
        "trainer": settings.trainer,
        "config": dataclasses.asdict(settings),
        "inputs": dict.fromkeys(INPUTS[settings.trainer], "fingerprint"),
    }
    return json.loads(json.dumps(description))


def locate_key(config, pattern):
    """Returns the section of `config` that has a dotted key, and the key's last component."""
    *section_names, name = pattern.replace("*", "1_all").split(".")
    for section_name in section_names:
        config = config[section_name]
    return config, name


def make_legacy_description(settings):
    """Returns the description as the releases before 0.2.0 stored it."""
    description = make_description(settings)
    for pattern in ADDED_KEYS.get(settings.trainer, ()):
        section, name = locate_key(description["config"], pattern)
        del section[name]
    return description


def find_changes(stored_run, current_run):
    return find_run_changes(
        stored_run, current_run, SETTINGS_CLASSES[current_run["trainer"]], "DIR"
    )


@for_each_trainer
def test_config_and_input_keys_keep_their_stored_names(settings_class):
    trainer = settings_class.trainer
    expected_keys = [*ORIGINAL_KEYS[trainer].split(), *ADDED_KEYS.get(trainer, ())]
    assert sorted(list_config_keys(settings_class)) == sorted(expected_keys)
    assert set(settings_class.INPUT_KEYS) == INPUTS[trainer]


@for_each_trainer
def test_every_key_is_compared_on_resume_except_the_mutable_ones(settings_class):
    # With distinct values, `init` is not exempt as an alias of `old_model`.
    settings = settings_class(init="model")
    compared_keys = set()
    all_keys = set(list_config_keys(settings_class))
    for pattern in all_keys:
        stored_run = make_description(settings)
        section, name = locate_key(stored_run["config"], pattern)
        section[name] = "previous"
        changes = find_changes(stored_run, make_description(settings))
        if changes:
            assert changes[0].startswith(f"{pattern.replace('*', '1_all')} was 'previous'")
            compared_keys.add(pattern)
    assert all_keys - compared_keys == set(MUTABLE_KEYS[settings.trainer].split())


@for_each_trainer
def test_every_input_is_compared_on_resume(settings_class):
    for key in INPUTS[settings_class.trainer]:
        stored_run = make_description(settings_class())
        stored_run["inputs"][key] = "previous"
        changes = find_changes(stored_run, make_description(settings_class()))
        assert changes == [f"the {key} are not the same"]


@pytest.mark.parametrize("settings_class", [LandmarkSettings, CompatSettings])
def test_legacy_config_migrates_to_the_values_of_its_behavior(settings_class):
    stored_run = make_legacy_description(settings_class())
    config = migrate_config(stored_run["config"], settings_class, "DIR")
    for pattern, expected_value in ADDED_KEYS[settings_class.trainer].items():
        section, name = locate_key(config, pattern)
        assert section[name] == expected_value, pattern
    assert "keep_best" not in stored_run["config"]
    assert find_changes(stored_run, make_description(settings_class())) == []


def test_added_key_is_compared_with_a_legacy_checkpoint():
    stored_run = make_legacy_description(LandmarkSettings())
    changes = find_changes(stored_run, make_description(LandmarkSettings(keep_best=True)))
    assert changes == ["keep_best was False and is now True"]


@for_each_trainer
def test_missing_original_key_is_an_error(settings_class):
    for pattern in ORIGINAL_KEYS[settings_class.trainer].split():
        stored_run = make_description(settings_class())
        section, name = locate_key(stored_run["config"], pattern)
        del section[name]
        key = pattern.replace("*", "1_all")
        with pytest.raises(rj.UserError, match=rf"config of DIR has missing keys: {key}\."):
            find_changes(stored_run, make_description(settings_class()))


@pytest.mark.parametrize("key", ["extra", "model.extra", "stages.1_all.extra"])
def test_unknown_key_is_an_error(key):
    stored_run = make_description(LandmarkSettings())
    section, name = locate_key(stored_run["config"], key)
    section[name] = 1
    with pytest.raises(rj.UserError, match=f"config of DIR has unknown keys: {key}"):
        find_changes(stored_run, make_description(LandmarkSettings()))


def test_renamed_input_is_reported_as_missing_and_unknown():
    stored_run = make_description(MocoSettings())
    stored_run["inputs"]["images"] = stored_run["inputs"].pop("images or labels in data.source")
    assert find_changes(stored_run, make_description(MocoSettings())) == [
        "the stored input 'images or labels in data.source' is missing",
        "the stored input 'images' is unknown",
    ]


def test_only_weights_of_init_may_be_absent_from_either_side_of_a_probe():
    complete_run = make_description(ProbeSettings())
    for key in INPUTS["moco_jax.probe"]:
        incomplete_run = make_description(ProbeSettings())
        del incomplete_run["inputs"][key]
        expected_count = 0 if key == "weights of init" else 1
        assert len(find_changes(complete_run, incomplete_run)) == expected_count
        assert len(find_changes(incomplete_run, complete_run)) == expected_count


@pytest.mark.parametrize(("step", "expected_count"), [(0, 0), (2, 2)])
def test_only_the_saved_copy_of_init_may_lack_the_run_level_inputs(step, expected_count):
    current_run = make_description(CompatSettings())
    stored_run = make_description(CompatSettings()) | {"step": step}
    del stored_run["inputs"]["training images or their clean list"]
    del stored_run["inputs"]["weights or vectors of old_model"]
    assert len(find_changes(stored_run, current_run)) == expected_count


def test_init_may_move_only_together_with_old_model():
    stored_run = make_description(CompatSettings(init="a", old_model="a"))
    assert find_changes(stored_run, make_description(CompatSettings(init="b", old_model="b"))) == []
    changes = find_changes(stored_run, make_description(CompatSettings(init="b", old_model="a")))
    assert changes == ["init was 'a' and is now 'b'"]


def test_different_trainer_is_reported_without_comparing_keys():
    changes = find_changes(make_description(MocoSettings()), make_description(ProbeSettings()))
    assert changes == ["the trainer was moco_jax.main"]


def test_base_class_declares_only_its_own_keys():
    core_keys = CORE_KEYS.split()
    assert sorted(list_config_keys(TrainSettings)) == sorted(core_keys)
    assert {key for pair in TrainSettings.CLEARED_BY_OVERRIDE for key in pair} <= set(core_keys)
    assert set(TrainSettings.MUTABLE_ON_RESUME) <= {*core_keys, "eval.*", "plan.*"}


def test_override_clears_stage_keys_even_if_the_trainer_is_not_imported(tmp_path):
    config = rj.load_config("landmark_small")
    assert parse_config(config, LandmarkSettings).stages["1_clean"].batch_size == 128
    path = tmp_path / "config.py"
    path.write_text(
        "from ml_collections import ConfigDict\n"
        f"get_config = lambda: ConfigDict({config.to_dict()})"
    )
    code = (
        "import retrieval_jax as rj;"
        f"print(rj.load_config({str(path)!r}, {{'batch_size': 8}}).stages['1_clean'].batch_size)"
    )
    assert run_python("-c", code).strip() == "None"
