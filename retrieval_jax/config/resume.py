"""Migrates a stored run description, and compares it with the run that is about to resume.

A run description is the JSON object in run.json, which each checkpoint's `meta` also contains.
This module reads its keys `trainer`, `config` and `inputs`. The settings class of each trainer
declares the keys that it added over time, and those that may change.
"""

import copy
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.checkpoints.schema import check_stored_keys
from retrieval_jax.config.settings import TrainSettings


def list_config_keys(section_class: Any) -> list[str]:
    """Returns the dotted keys of a settings class, with `*` for each entry of a dict field."""
    keys = []
    for field in dataclasses.fields(section_class):
        if dataclasses.is_dataclass(field.type):
            keys += [f"{field.name}.{key}" for key in list_config_keys(field.type)]
        elif typing.get_origin(field.type) is dict:
            _, entry_class = typing.get_args(field.type)
            keys += [f"{field.name}.*.{key}" for key in list_config_keys(entry_class)]
        else:
            keys.append(field.name)
    return keys


def migrate_config(
    stored_config: Mapping[str, Any], settings_class: type[TrainSettings], location: object
) -> dict[str, Any]:
    """Returns a copy of a nested stored config that has exactly the keys of `settings_class`.

    Raises:
      UserError: a key is unknown, or is missing and not in `ADDED_KEYS`. It names `location`.
    """
    config = copy.deepcopy(dict(stored_config))
    for pattern, legacy_value in settings_class.ADDED_KEYS.items():
        for key in _expand_pattern(pattern, config):
            *section_names, name = key.split(".")
            section = config
            for section_name in section_names:
                section = section.setdefault(section_name, {})
            section.setdefault(name, legacy_value)

    expected_keys = []
    for pattern in list_config_keys(settings_class):
        expected_keys += _expand_pattern(pattern, config)
    check_stored_keys(flatten_dict(config), expected_keys, f"The stored config of {location}")
    return config


def find_run_changes(
    stored_run: Mapping[str, Any],
    current_run: Mapping[str, Any],
    settings_class: type[TrainSettings],
    location: object,
) -> list[str]:
    """Returns a message for each difference that prevents `current_run` from resuming.

    Raises:
      UserError: the config of `stored_run`, read from `location`, has an unknown or missing key.
    """
    if stored_run["trainer"] != current_run["trainer"]:
        return [f"the trainer was {stored_run['trainer']}"]
    stored_config = migrate_config(stored_run["config"], settings_class, location)
    changes = _find_config_changes(stored_config, current_run["config"], settings_class)
    return changes + _find_input_changes(stored_run, current_run["inputs"], settings_class)


def _expand_pattern(pattern: str, config: Mapping[str, Any]) -> list[str]:
    """Replaces the `*` of "section.*.key" with each entry name that `config` has in the section."""
    section_name, wildcard, key = pattern.partition(".*.")
    if not wildcard:
        return [pattern]
    entry_names = config.get(section_name) or ["*"]  # A missing section is reported by pattern.
    return [f"{section_name}.{entry_name}.{key}" for entry_name in entry_names]


def _find_config_changes(
    stored_config: Mapping[str, Any],
    current_config: Mapping[str, Any],
    settings_class: type[TrainSettings],
) -> list[str]:
    stored_values = flatten_dict(stored_config)
    current_values = flatten_dict(current_config)
    changes = []
    for key, value in current_values.items():
        # After migration, only a new entry of a dict field, such as an appended stage, is absent.
        if key not in stored_values or stored_values[key] == value:
            continue
        if not settings_class.is_change_allowed(key, stored_values, current_values):
            changes.append(f"{key} was {stored_values[key]!r} and is now {value!r}")
    return changes


def _find_input_changes(
    stored_run: Mapping[str, Any],
    current_inputs: Mapping[str, str],
    settings_class: type[TrainSettings],
) -> list[str]:
    stored_inputs = stored_run["inputs"]
    unrecorded_keys = settings_class.list_unrecorded_inputs(stored_run)
    changes = []
    for key, fingerprint in current_inputs.items():
        if key in stored_inputs:
            if stored_inputs[key] != fingerprint:
                changes.append(f"the {key} are not the same")
        elif key not in unrecorded_keys:
            changes.append(f"the stored input {key!r} is missing")
    for key in stored_inputs:
        if key not in settings_class.INPUT_KEYS:
            changes.append(f"the stored input {key!r} is unknown")
        elif key not in current_inputs and key not in settings_class.OPTIONAL_INPUT_KEYS:
            changes.append(f"the stored input {key!r} is no longer used")
    return changes
