"""Every name in public_names.py still exists. test_artifacts.py checks most JSON keys."""

import importlib.metadata
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import landmark_jax
import retrieval_jax as rj
from tests.release import public_names, scenarios

_SIGNATURES = dict(re.findall(r"([\w.]+)(?:\(([^)]*)\))?", public_names.PYTHON_SIGNATURES))
_SUBCOMMANDS = public_names.SUBCOMMANDS | {
    command.removeprefix("retrieval_jax "): command
    for command in public_names.FLAGS
    if command.startswith("retrieval_jax ")
}


def assert_help_lists_flags(help_text, command):
    assert set(public_names.FLAGS[command].split()) <= set(re.findall(r"--[\w-]+", help_text))


@pytest.mark.parametrize("command", public_names.FLAGS)
def test_module_entry_point_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        scenarios.run_module(*command.split(), "--help")
    assert_help_lists_flags(capsys.readouterr().out, command)


@pytest.mark.parametrize("subcommand", _SUBCOMMANDS)
def test_subcommand_keeps_its_flags(subcommand, capsys):
    entry_points = importlib.metadata.entry_points(group="console_scripts")
    main = entry_points["retrieval-jax"].load()
    with pytest.raises(SystemExit, match="0"):
        main([*subcommand.split(), "--help"])
    assert_help_lists_flags(capsys.readouterr().out, _SUBCOMMANDS[subcommand])


@pytest.mark.parametrize("name", _SIGNATURES)
def test_python_name_keeps_its_parameters(name):
    value = pkgutil.resolve_name(name.replace(".", ":", 1))
    if not _SIGNATURES[name]:
        return
    positional_names, _, keyword_names = _SIGNATURES[name].partition("*")
    parameters = inspect.signature(value).parameters
    assert set(keyword_names.split()) <= parameters.keys()
    actual = [key for key, item in parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD]
    expected = positional_names.split()
    assert actual[: len(expected)] == expected


def test_results_keep_their_attributes(tmp_path):
    embeddings = rj.Embeddings(ids=["a", "b"], labels=["bag", None], vectors=[[1, 0], [0, 1]])
    gallery = rj.index(embeddings, tmp_path / "gallery", fields={"price": [5, 7]})
    options = {"k": 1, "where": "price<6", "min_score": 0.5, "rerank": False}
    options |= {"precision": "float32", "max_broken_share": 0, "encoder_name": None}
    nearest = gallery.nearest(ids=["a"], **options)
    assert nearest.queries.ids == ["a"]
    assert nearest.ids.tolist() == [["a"]]
    assert nearest.labels.tolist() == [["bag"]]
    assert nearest.scores.tolist() == [[1]]
    for ((match,),) in (nearest.matches(), gallery.search(ids=["a"], **options)):
        assert (match.id, match.label, match.score, match.fields) == ("a", "bag", 1, {"price": 5})
    stored = gallery.embeddings()
    assert (stored.ids, stored.labels) == (["a", "b"], ["bag", None])
    assert stored.vectors.tolist() == [[1, 0], [0, 1]]
    assert stored.encoder == embeddings.encoder
    assert not stored.broken
    assert len(stored) == len(gallery) == 2


@pytest.mark.parametrize("function_name", public_names.TRAINER_CONFIG_KEYS)
def test_default_config_keeps_its_keys(function_name):
    config = pkgutil.resolve_name(function_name.replace(".", ":"))()
    keys = public_names.SHARED_CONFIG_KEYS + public_names.TRAINER_CONFIG_KEYS[function_name]
    for key in keys.split():
        section, _, name = key.rpartition(".")
        assert name in (config[section] if section else config), key


def test_stage_keeps_its_keys():
    assert set(public_names.STAGE_KEYS.split()) <= set(landmark_jax.stage())


def test_presets_keep_their_names():
    for preset in public_names.PRESETS.split():
        assert rj.load_config(preset).trainer


@pytest.mark.usefixtures("artifacts_copy")
def test_example_with_a_custom_backbone_and_objective_still_trains():
    flags = [f"--config={Path(__file__).with_name('my_method_0_2_0.py')}", "--workdir=custom"]
    overrides = {"data.source": "queries.csv", "total_steps": 1, "batch_size": 8}
    overrides |= {"model.image_size": 8, "moco.hidden_width": 8, "moco.output_width": 8}
    flags += [f"--config.{key}={value}" for key, value in overrides.items()]
    flags += ["--config.precision=float32", "--config.monitor.enabled=False"]
    scenarios.run_module("moco_jax.main", *flags)
    assert rj.read_metrics("custom")[0]["loss"] > 0
