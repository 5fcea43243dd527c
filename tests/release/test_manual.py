"""The manual's examples run, and its links resolve.

A block that needs other data or machines is marked `shell`, and only its flags are checked.
"""

import importlib.metadata
import json
import re
import runpy

import pytest

import compat_jax
from tests.examples import run_python
from tests.release import public_names
from tests.release.run_manual import PAGES, ROOT


def test_examples_of_release_0_2_0_and_of_the_current_manual_run(release_artifacts, tmp_path):
    run_python("-m", "tests.release.run_manual", release_artifacts, tmp_path)
    default_encoder = compat_jax.refresh_status(tmp_path / "0.2.0/first-gallery")["encoder"]
    for name in ("0.2.0", "current"):
        status = compat_jax.refresh_status(tmp_path / name / "gallery")
        assert status["state"] == "idle"
        assert status["encoder"] != default_encoder
    plan = json.loads((tmp_path / "0.2.0/plan.json").read_text())
    assert set(public_names.PLAN_JSON_KEYS.split()) <= {*plan, *plan["stages"][0]}


def test_every_command_in_the_manual_has_the_flags_that_it_is_given(capsys):
    main = importlib.metadata.entry_points(group="console_scripts")["retrieval-jax"].load()
    manual = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    blocks = "".join(re.findall(r"(?s)```(?:sh|shell)\n(.*?)```", manual))
    commands = re.findall(r"(?m)^retrieval-jax ((?:refresh )?[\w-]+)(.*)", blocks)
    assert commands
    for subcommand, arguments in commands:
        with pytest.raises(SystemExit, match="0"):
            main([*subcommand.split(), "--help"])
        known_flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert set(re.findall(r"--[\w-]+", arguments)) <= known_flags, subcommand


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_resolves_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), f"{path}#{anchor}"


def test_api_reference_matches_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    is_current = generator["OUTPUT_PATH"].read_text() == generator["generate_page"]()
    assert is_current, "docs/api.md is out of date; run `python docs/generate_api.py`."
