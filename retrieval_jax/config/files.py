"""Loads config files and presets, applies overrides, and validates the result."""

import dataclasses
import difflib
import fnmatch
import importlib.metadata
import importlib.resources
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pydantic
from ml_collections import ConfigDict

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.nested_dicts import flatten_dict
from retrieval_jax.base.paths import PathLike, to_local_path
from retrieval_jax.config.settings import SETTINGS_CLASSES, ConfigSection, TrainSettings

_TRAINER_GROUP = "retrieval_jax.planners"  # Each installed trainer has an entry point in it.


def to_config_dict(settings: ConfigSection) -> ConfigDict:
    """Converts settings to the locked `ConfigDict` that config files edit.

    It rejects new keys. Types are checked later, by `parse_config`.
    """
    return ConfigDict(dataclasses.asdict(settings), type_safe=False).lock()


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a training config from a file or an installed preset.

    Args:
      name: the path of a Python file that defines `get_config()`, or a preset such as "adapt".
      overrides: new values by dotted key, such as `{"optimizer.name": "sgd"}`. Keys that would
        take precedence over an override are reset to None: `epochs` resets `total_steps`.

    Returns:
      The config, which can be edited further and passed to its trainer's `train`.

    Raises:
      UserError: `name` does not exist, its `get_config()` fails, or a key is unknown.
    """
    path = _resolve_config_path(name)
    try:
        config = runpy.run_path(str(path))["get_config"]()
        flat_config = flatten_dict(config.to_dict())
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"{path} must define get_config(), which returns a ConfigDict; running it raised "
            f"{type(error).__name__}: {reason}"
        ) from error
    if not overrides:
        return config

    updates = dict.fromkeys(_find_cleared_keys(flat_config, overrides))
    updates.update(overrides)
    for key, value in updates.items():
        _check_key_exists(key, flat_config)
        config.update_from_flattened_dict({key: value})
    return config


def parse_config[S: ConfigSection](config: ConfigDict, settings_class: type[S]) -> S:
    """Validates a config and returns it as typed settings. Command-line strings are converted.

    Raises:
      UserError: the config belongs to another trainer, or has an unknown key or invalid value.
    """
    trainer = config.get("trainer")
    if trainer != getattr(settings_class, "trainer", None):
        if trainer:
            raise UserError(f"This config is for python -m {trainer}; run that command.")
        raise UserError(
            "Config key trainer is not set; start from a trainer's default_config(), or a preset."
        )
    try:
        return pydantic.TypeAdapter(settings_class).validate_python(config.to_dict())
    except pydantic.ValidationError as error:
        messages = [_format_validation_error(details) for details in error.errors()]
        raise UserError(" ".join(messages)) from None


def _resolve_config_path(name: PathLike) -> Path:
    path = to_local_path(name)
    if path.is_file():
        return path
    preset_directory = Path(str(importlib.resources.files("retrieval_jax.presets")))
    presets = {file.stem: file for file in sorted(preset_directory.glob("[!_]*.py"))}
    preset_name = str(name).removesuffix(".py")
    if preset_name not in presets:
        raise UserError(f"{name} is neither a config file nor a preset ({', '.join(presets)}).")
    return presets[preset_name]


def _find_settings_class(trainer: Any) -> type[TrainSettings]:
    """Returns the settings class of a trainer module, or the base class if there is none."""
    if not isinstance(trainer, str):
        return TrainSettings
    if trainer not in SETTINGS_CLASSES:
        # A config that was built from a plain dict has not imported its trainer's settings.
        # Loading the trainer's entry point imports them.
        for entry_point in importlib.metadata.entry_points(group=_TRAINER_GROUP, name=trainer):
            entry_point.load()
    return SETTINGS_CLASSES.get(trainer, TrainSettings)


def _find_cleared_keys(flat_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """Returns the keys of `flat_config` that would take precedence over an override."""
    settings_class = _find_settings_class(overrides.get("trainer", flat_config.get("trainer")))
    cleared_keys = []
    for key, pattern in settings_class.CLEARED_BY_OVERRIDE:
        if key in overrides:
            cleared_keys += fnmatch.filter(flat_config, pattern)
    return cleared_keys


def _check_key_exists(key: str, known_keys: Collection[str]) -> None:
    if key in known_keys:
        return
    suggestions = [known_key for known_key in known_keys if key in known_key.split(".")]
    if not suggestions:
        suggestions = difflib.get_close_matches(key, known_keys, n=1)
    hint = f"did you mean {' or '.join(suggestions)}?" if suggestions else "--help lists the keys."
    raise UserError(f"Unknown config key {key}; {hint}")


def _format_validation_error(details: Any) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "value_error":  # Raised by a section's `__post_init__`.
        return f"{details['ctx']['error']}."
    if details["type"] == "unexpected_keyword_argument":
        return f"Unknown config key {key}; --help lists the keys."
    return f"Config key {key} cannot be {details['input']!r}: {details['msg']}."
