"""Each option of `run` does one thing, also when the run is resumed."""

import pytest
from PIL import Image

import compat_jax
import retrieval_jax as rj
from compat_jax.refresh.driver import RefreshDriver
from retrieval_jax.cli.main import main


class InterruptError(Exception):
    pass


@pytest.fixture
def unlabeled_gallery(scenario, tmp_path):
    """The directory of a gallery without labels, whose encoder is better than the old model."""
    embeddings = rj.embed(scenario.images, scenario.adapter_model).replace_labels([None] * 360)
    rj.index(embeddings, tmp_path / "gallery", scenario.adapter_model)
    return tmp_path / "gallery"


def raise_interrupt(_driver):
    raise InterruptError


def begin_without_embedding(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(RefreshDriver, "run_until_switch", raise_interrupt)
        with pytest.raises(InterruptError):
            compat_jax.run_refresh(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("max_rate", 0),
        ("max_rate", float("nan")),
        ("max_items", -1),
        ("seed", -1),
    ],
)
def test_an_out_of_range_option_of_run_is_reported_with_its_value(tmp_path, name, value):
    with pytest.raises(rj.UserError, match=f"{name} must be .*, got {value}"):
        compat_jax.run_refresh(tmp_path, **{name: value})


def test_allowing_changed_images_does_not_skip_the_quality_gate(
    scenario, image_directory, tmp_path
):
    rj.index(image_directory, tmp_path / "gallery", scenario.adapter_model)
    for file in image_directory.glob("*/*.png"):
        Image.open(file).save(file, "BMP")
    command = ["refresh", "run", f"--gallery={tmp_path}/gallery", f"--new={scenario.old_model}"]
    with pytest.raises(SystemExit, match="pass --allow-changed-images"):
        main(command)
    with pytest.raises(SystemExit, match="does not pass the quality gate"):
        main([*command, "--allow-changed-images"])


def test_labeled_queries_reject_a_worse_model_for_an_unlabeled_gallery(scenario, unlabeled_gallery):
    def run_with_queries(queries):
        compat_jax.run_refresh(
            unlabeled_gallery, scenario.old_model, scenario.images, queries=queries
        )

    with pytest.raises(rj.UserError, match=r"mAP@100 .* does not pass the quality gate"):
        run_with_queries(scenario.queries)
    with pytest.raises(rj.UserError, match="cannot be scored"):
        run_with_queries(scenario.queries / "0")
    assert compat_jax.refresh_status(unlabeled_gallery)["state"] == "idle"


def test_a_resumed_run_rejects_options_that_differ_from_its_plan(
    scenario, unlabeled_gallery, monkeypatch
):
    gallery = unlabeled_gallery
    worse_model = scenario.old_model
    begin_without_embedding(monkeypatch, gallery, worse_model, scenario.images)
    options = {"bridge_data": scenario.queries, "queries": scenario.queries, "seed": 2}
    for name, value in options.items():
        with pytest.raises(rj.UserError, match=f"different --{name.replace('_', '-')}"):
            compat_jax.run_refresh(gallery, data=scenario.images, **{name: value})
    compat_jax.rollback(gallery)

    begin_without_embedding(monkeypatch, gallery, worse_model, scenario.images, **options)
    with pytest.raises(rj.UserError, match="different --queries"):
        compat_jax.run_refresh(gallery, data=scenario.images, queries=scenario.images)
    # The original command resumes, and gets as far as the gate.
    with pytest.raises(rj.UserError, match=r"mAP@100 .* does not pass the quality gate"):
        compat_jax.run_refresh(gallery, worse_model, scenario.images, **options)
