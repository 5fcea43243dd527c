import json
import shutil

import pytest
from PIL import ExifTags, Image

import retrieval_jax as rj
from retrieval_jax.data.images import decode_image
from tests.examples import compute_absolute_difference, make_test_image
from tests.retrieval_jax.data.source_files import read_records


def test_packed_records_are_identical_after_sharding_and_moving(shapes_directory, tmp_path):
    rj.prepare(shapes_directory, tmp_path / "packed", shard_size=20)
    moved_directory = (tmp_path / "packed").rename(tmp_path / "moved")
    assert len(list(moved_directory.glob("*.array_record"))) == 3
    assert read_records(moved_directory) == read_records(shapes_directory)


def test_short_side_downscales_and_orients_large_images_only(tmp_path):
    input_directory = tmp_path / "input"
    input_directory.mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large_image = make_test_image(300, 200)
    large_image.rotate(90, expand=True).save(input_directory / "large.jpg", exif=exif, quality=95)
    make_test_image(60, 40).save(input_directory / "small.png")
    packed = rj.prepare(input_directory, tmp_path / "packed", short_side=100)
    large_record, small_record = read_records(packed)
    expected = large_image.resize((150, 100))
    assert compute_absolute_difference(decode_image(large_record.data), expected).mean() < 4
    assert small_record.data == (input_directory / "small.png").read_bytes()


def test_a_corrupt_image_is_logged_recorded_and_skipped(shapes_directory, tmp_path, caplog):
    input_directory = shutil.copytree(shapes_directory, tmp_path / "input")
    (input_directory / "red/03.png").write_bytes(b"")
    assert len(rj.prepare(input_directory, tmp_path / "packed")) == 47
    assert "red/03.png" in caplog.text
    manifest = json.loads((tmp_path / "packed/packed.json").read_text())
    assert list(manifest["broken"]) == ["red/03.png"]


def test_too_many_corrupt_images_raise_and_leave_no_output(shapes_directory, tmp_path):
    input_directory = shutil.copytree(shapes_directory, tmp_path / "input")
    for index in range(3):
        (input_directory / f"red/0{index}.png").write_bytes(b"")
    with pytest.raises(rj.UserError, match="3 of the 48"):
        rj.prepare(input_directory, tmp_path / "packed")
    assert list(tmp_path.iterdir()) == [input_directory]
    assert len(rj.prepare(input_directory, tmp_path / "packed", max_broken_share=0.1)) == 45


def test_a_corrupt_record_in_a_shard_affects_only_its_image(shapes_directory, tmp_path):
    rj.prepare(shapes_directory, tmp_path / "packed")
    shard_path = tmp_path / "packed/images-00000.array_record"
    data = bytearray(shard_path.read_bytes())
    data[20_000:20_020] = bytes(20)
    shard_path.write_bytes(data)
    assert len(rj.prepare(tmp_path / "packed", tmp_path / "repacked")) == 47


def test_a_non_empty_output_directory_is_rejected(shapes_directory):
    with pytest.raises(rj.UserError, match="already exists"):
        rj.prepare(shapes_directory, shapes_directory)


@pytest.mark.parametrize("parameter", ["short_side", "shard_size"])
def test_a_non_positive_size_is_rejected_by_name(shapes_directory, tmp_path, parameter):
    with pytest.raises(rj.UserError, match=f"{parameter} must be at least 1, got 0"):
        rj.prepare(shapes_directory, tmp_path / "packed", **{parameter: 0})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images-00000.array_record", "short", "truncated"),
        ("packed.json", '{"format": "retrieval_jax.packed", "version": 99}', "upgrade"),
    ],
)
def test_a_truncated_shard_or_a_newer_version_is_rejected(
    shapes_directory, tmp_path, name, content, message
):
    rj.prepare(shapes_directory, tmp_path / "packed")
    (tmp_path / "packed" / name).write_text(content)
    with pytest.raises(rj.UserError, match=message) as error:
        rj.open_source(tmp_path / "packed")
    assert name in str(error.value)
