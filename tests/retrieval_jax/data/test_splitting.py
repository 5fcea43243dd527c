import csv
import shutil

import pytest
from PIL import Image

import retrieval_jax as rj
from tests.examples import write_patterns
from tests.retrieval_jax.data.source_files import read_labels


def read_splits(directory):
    """Returns the label by image id, for each split."""
    return {
        name: read_labels(directory / f"{name}.csv") for name in ("train", "gallery", "queries")
    }


@pytest.fixture
def image_directory(tmp_path):
    """12 classes of 15 images."""
    return write_patterns(tmp_path / "images", per_class=15, seed=0)


def test_a_split_by_image_is_seeded_and_stratified(image_directory, tmp_path):
    for name, seed in [("first", 0), ("same_seed", 0), ("other_seed", 1)]:
        sizes = rj.split(image_directory, tmp_path / name, seed=seed)
        assert sizes == {"train": 12 * 9, "gallery": 12 * 4, "queries": 12 * 2}
    splits = read_splits(tmp_path / "first")
    assert read_splits(tmp_path / "same_seed") == splits
    assert read_splits(tmp_path / "other_seed") != splits
    assert len({image_id for labels in splits.values() for image_id in labels}) == 180
    assert all(len(set(labels.values())) == 12 for labels in splits.values())


def test_a_split_by_class_holds_out_classes_that_are_not_in_training(image_directory, tmp_path):
    rj.split(image_directory, tmp_path / "out", by="class", held_out=0.25)
    classes = {name: set(labels.values()) for name, labels in read_splits(tmp_path / "out").items()}
    assert len(classes["train"]) == 9
    assert len(classes["queries"]) == 3
    assert classes["gallery"] == classes["queries"]
    assert classes["train"].isdisjoint(classes["gallery"])


def test_non_ascii_file_names_are_preserved(image_directory, tmp_path):
    name = "0/Screenshot 9.41\u202fAM\u3000写真.png"
    (image_directory / "0/00.png").rename(image_directory / name)
    rj.split(image_directory, tmp_path / "out")
    assert any(labels.get(name) == "0" for labels in read_splits(tmp_path / "out").values())


@pytest.mark.parametrize("by", ["image", "class"])
def test_duplicates_in_another_format_or_class_share_a_split(image_directory, tmp_path, by):
    original_ids = {}
    for path in list(image_directory.glob("*/0?.png")):
        duplicate_id = f"0/duplicate of {path.parent.name} {path.stem}.bmp"
        Image.open(path).save(image_directory / duplicate_id)
        original_ids[duplicate_id] = f"{path.parent.name}/{path.name}"
    rj.split(image_directory, tmp_path / "out", by=by)
    split_by_id = {
        image_id: name
        for name, labels in read_splits(tmp_path / "out").items()
        for image_id in labels
    }
    for duplicate_id, original_id in original_ids.items():
        assert split_by_id[duplicate_id] == split_by_id[original_id]


def test_a_formula_like_name_is_escaped_in_the_csv_and_read_back(image_directory, tmp_path):
    (image_directory / "0").rename(image_directory / "=1+1")
    rj.split(image_directory, tmp_path / "out")
    assert ",'=1+1,'=1+1/" in (tmp_path / "out/train.csv").read_text()
    assert "=1+1" in read_splits(tmp_path / "out")["train"].values()


def test_the_standard_csv_reader_finds_the_columns(image_directory, tmp_path):
    rj.split(image_directory, tmp_path / "out")
    with (tmp_path / "out/train.csv").open(encoding="utf-8") as file:
        assert csv.DictReader(file).fieldnames == ["path", "label", "id"]


def test_too_few_images_raise_and_leave_no_output(image_directory, tmp_path):
    for name in ("small/a", "small/b"):
        (tmp_path / name).mkdir(parents=True)
        shutil.copy(image_directory / "0/00.png", tmp_path / name)
    with pytest.raises(rj.UserError, match="too small"):
        rj.split(tmp_path / "small", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("parameter", "value"), [("by", "size"), ("held_out", 1), ("seed", -1)])
def test_an_invalid_argument_is_rejected_by_name(shapes_directory, tmp_path, parameter, value):
    with pytest.raises(rj.UserError, match=f"^{parameter} must be .*, got {value!r}"):
        rj.split(shapes_directory, tmp_path / "out", **{parameter: value})
