"""The table of subcommands, the dispatcher, and the commands that are entry points to it."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from tests.examples import run_python

SUBCOMMAND_NAMES = {
    *("split", "prepare", "prepare-tfds", "embed", "export", "evaluate", "plan", "check", "report"),
    *("index", "search", "serve", "add", "delete", "duplicates", "reindex", "copy"),
    *("compare", "recognize"),
    *("demo", "pretrain", "probe", "classify", "train", "train-compatible"),
    *(f"refresh {name}" for name in ("simulate", "run", "status", "rollback", "finish")),
}


def parse_listed_names(help_text):
    return re.findall(r"(?m)^  (\S+(?: [a-z]+)?)  +[A-Z]", help_text)


def read_help(main_function, arguments, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main_function([*arguments, "--help"])
    return capsys.readouterr().out


def test_installed_command_lists_each_subcommand_once():
    command = [Path(sys.executable).with_name("retrieval-jax"), "--help"]
    listed_names = parse_listed_names(subprocess.check_output(command, text=True))
    assert sorted(listed_names) == sorted(SUBCOMMAND_NAMES)


@pytest.mark.parametrize("name", sorted(SUBCOMMAND_NAMES))
def test_each_subcommand_has_help(name, capsys):
    assert read_help(main, name.split(), capsys).startswith(f"usage: retrieval-jax {name} ")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("moco_jax.main", "pretrain"),
        ("moco_jax.probe", "probe"),
        ("moco_jax.finetune", "classify"),
        ("landmark_jax.main", "train"),
        ("compat_jax.main", "train-compatible"),
        ("retrieval_demo", "demo"),
        ("compat_jax.refresh run", "refresh run"),
        ("compat_jax.refresh add", "add"),
        ("compat_jax.refresh delete", "delete"),
        ("compat_jax.refresh serve", "serve"),
    ],
)
def test_module_command_has_the_flags_of_its_subcommand(command, name, capsys):
    module_name, *arguments = command.split()
    module = importlib.import_module(module_name)
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module_name}.__main__")
    usage, options = read_help(module.main, arguments, capsys).split("options:")
    assert usage.startswith(f"usage: python -m {command} ")
    assert options == read_help(main, name.split(), capsys).split("options:")[1]


def test_refresh_lists_its_nested_subcommands(capsys):
    main(["refresh", "--help"])
    expected = ["simulate", "run", "status", "rollback", "finish", "add", "delete", "serve"]
    assert parse_listed_names(capsys.readouterr().out) == expected


def test_version_flag_prints_the_package_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out == f"{rj.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "missing subcommand"),
        (["serach"], "unknown subcommand 'serach'"),
        (["refresh"], "missing subcommand"),
        (["refresh", "search"], "unknown subcommand 'search'"),
        (["search", "--gallery=g", "--index=g"], "unrecognized arguments: --index=g"),
        (["search", "--gallery=g", "--config.seed=1"], "unrecognized arguments: --config.seed=1"),
        (["search", "--gallery=g", "--k=0"], "--k: must be from 1 to 2,147,483,647, got 0"),
        (["split", "--held-out=2"], "--held-out: must be from 0 to 1, got 2.0"),
    ],
)
def test_usage_error_names_the_argument(arguments, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("module_name", ["retrieval_jax", "moco_jax.main"])
def test_help_does_not_import_jax(module_name):
    output = run_python("-X", "importtime", "-m", module_name, "--help")
    assert "usage:" in output
    assert "jaxlib" not in output
