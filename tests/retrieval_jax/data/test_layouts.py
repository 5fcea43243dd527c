"""Directory layouts, WebDataset tars and Parquet files, as users and other tools write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retrieval_jax as rj
from retrieval_jax.data.columns import CsvCell, read_columns
from retrieval_jax.data.sources import open_subset
from tests.examples import encode_image, make_tar, make_test_image
from tests.retrieval_jax.data.source_files import read_labels, read_records, write_files

JPEGS = [encode_image(make_test_image(8, 8, seed), "JPEG") for seed in range(4)]


def add_huggingface_features(table, features):
    return table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )


@pytest.mark.parametrize(
    "expected",
    [
        {"train/bag/1.jpg": "bag", "Val/bag/2.jpg": "bag", "test/3.jpg": None},
        {"train/bag/1.jpg": "bag", "train/shoe/2.jpg": "shoe"},
        {"train/train/1.jpg": "train", "val/train/2.jpg": "train", "val/car/3.jpg": "car"},
        {"set/train/bag/1.jpg": "set/bag", "set/val/bag/2.jpg": "set/bag", "set/x/3.jpg": "set/x"},
        {"bag/train/1.jpg": "bag", "bag/test/2.jpg": "bag"},
        {"train/1.jpg": None, "test/2.jpg": None},
        {"train/1.jpg": "train", "car/2.jpg": "car", "test/3.jpg": "test"},
        {"train/steam/1.jpg": "train/steam", "car/van/2.jpg": "car/van"},
        {"train/1.jpg": "train"},
    ],
)
def test_split_names_are_removed_from_labels_but_a_class_may_be_named_train(tmp_path, expected):
    write_files(tmp_path, dict.fromkeys(expected, JPEGS[0]))
    assert read_labels(tmp_path) == expected
    parents = {path: path.rpartition("/")[0] for path in expected}
    assert read_labels(f"literal:{tmp_path}") == parents


@pytest.mark.parametrize(
    ("table_name", "text"),
    [
        ("metadata.csv", "file_name,label\n1.jpg,bag\n./x/2.jpg,007\nmissing.jpg,hat\n"),
        ("Metadata.CSV", "Title\nLabel;File_Name\nbag;1.jpg\n;\n007;x\\2.jpg\n"),
        (
            "metadata.jsonl",
            '{"file_name": "1.jpg", "label": "bag"}\n\n{"file_name": "x/2.jpg", "label": "007"}',
        ),
    ],
)
def test_a_metadata_table_labels_the_images_below_it(tmp_path, table_name, text, caplog):
    expected = {"train/1.jpg": "bag", "train/x/2.jpg": "007", "train/3.jpg": None}
    write_files(tmp_path, dict.fromkeys(expected, JPEGS[0]) | {f"train/{table_name}": text})
    assert read_labels(tmp_path) == expected
    assert "no label, such as 'train/3.jpg'" in caplog.text


def test_a_split_is_not_a_label_if_its_metadata_table_has_no_labels(tmp_path, caplog):
    table = "file_name,text\n1.jpg,a\n"
    write_files(tmp_path, {"train/1.jpg": JPEGS[0], "train/metadata.csv": table})
    assert read_labels(tmp_path) == {"train/1.jpg": None}
    assert "labels no image" in caplog.text


def test_a_metadata_table_that_matches_no_image_is_rejected(tmp_path):
    table = "file_name,label\nimages/1.jpg,a\n"
    write_files(tmp_path, {"train/1.jpg": JPEGS[0], "train/metadata.csv": table})
    with pytest.raises(rj.UserError, match="relative to its directory"):
        rj.open_source(tmp_path)


def test_system_directories_and_sidecar_files_are_skipped_without_a_warning(tmp_path, caplog):
    skipped_paths = [
        "a/@eaDir/1.jpg/THUMB.jpg",
        "#recycle/2.jpg",
        "__MACOSX/a/1.jpg",
        "$RECYCLE.BIN/3.jpg",
        "a/Thumbs.db",
        "a/1.xmp",
    ]
    write_files(tmp_path, dict.fromkeys(["a/1.jpg", *skipped_paths], JPEGS[0]))
    assert read_labels(tmp_path) == {"a/1.jpg": "a"}
    assert caplog.text == ""


def test_images_are_detected_by_signature_and_other_files_are_logged(tmp_path, caplog):
    image = make_test_image()
    images = {"a.jpe": JPEGS[0], "b.jp2": encode_image(image, "JPEG2000"), "8f3a1c": JPEGS[1]}
    other_files = {"c.nef": encode_image(image, "TIFF"), "d.psd": "8BPS", "BMW": "BMW cars"}
    write_files(tmp_path, images | other_files)
    assert len(rj.prepare(tmp_path, tmp_path / ".packed")) == 3
    assert "Skipping 3 files" in caplog.text
    assert ".nef, .psd" in caplog.text
    assert read_labels(tmp_path / "8f3a1c") == {"8f3a1c": None}


def test_image_files_take_precedence_over_tars_and_parquet_in_the_same_directory(tmp_path):
    pq.write_table(pa.table({"id": ["x"], "embedding": [[1.0]]}), tmp_path / "0.parquet")
    write_files(tmp_path, {"0.tar": make_tar({"x.jpg": JPEGS[1]}), "a/1.jpg": JPEGS[0]})
    assert read_labels(tmp_path) == {"a/1.jpg": "a"}


def test_webdataset_keys_are_ids_and_cls_or_json_members_are_labels(tmp_path):
    first_shard = make_tar(
        {"a/0.jpg": JPEGS[0], "a/0.cls": b"3\n", "1.json": b'{"label": 4}', "1.png": JPEGS[1]}
    )
    second_shard = make_tar({"2.left.jpg": JPEGS[2], "2.right.jpg": JPEGS[3], "2.txt": b"caption"})
    write_files(tmp_path, {"0.tar": first_shard, "1.tar": second_shard, "README.md": ""})
    assert read_records(tmp_path) == [
        ("a/0", "3", JPEGS[0]),
        ("1", "4", JPEGS[1]),
        ("2.left.jpg", None, JPEGS[2]),
        ("2.right.jpg", None, JPEGS[3]),
    ]
    assert read_labels(tmp_path / "0.tar") == {"a/0": "3", "1": "4"}


def test_ids_that_repeat_across_shards_are_prefixed_with_the_shard_name(tmp_path):
    shard = make_tar({"a/0.jpg": JPEGS[0], "1.png": JPEGS[1]})
    write_files(tmp_path, {"0.tar": shard, "1.tar": shard})
    assert list(read_labels(tmp_path)) == ["0/a/0", "0/1", "1/a/0", "1/1"]


def test_a_truncated_tar_is_rejected_by_name(tmp_path):
    shard = make_tar({"0.jpg": JPEGS[0], "1.jpg": JPEGS[1]})
    write_files(tmp_path, {"0.tar": shard, "1.tar": shard[:700]})
    with pytest.raises(rj.UserError, match=r"1\.tar is not a complete"):
        rj.open_source(tmp_path)


def test_the_output_of_img2dataset_is_read_from_its_tars(tmp_path):
    members = {"0.jpg": JPEGS[0], "0.json": b'{"label": "bag"}', "0.txt": b"caption"}
    write_files(tmp_path, {"00000.tar": make_tar(members), "00000_stats.json": "{}"})
    pq.write_table(pa.table({"key": ["0"], "status": ["success"]}), tmp_path / "00000.parquet")
    rj.Embeddings(["x"], None, [[1.0]]).save(tmp_path / "embeddings.parquet")
    assert read_records(tmp_path) == [("0", "bag", JPEGS[0])]


def test_webdataset_masks_are_skipped_and_qualified_labels_are_read(tmp_path):
    members = {
        "a.jpg": JPEGS[0],
        "a.seg.png": JPEGS[1],
        "a.output.cls": b"7",
        "b.input.jpg": JPEGS[2],
        "b.json": b'{"labels": ["red", "bag"]}',
        "b.coarse.cls": b"1",
        "b.ocr.json": b"{",
    }
    write_files(tmp_path, {"0.tar": make_tar(members)})
    assert read_records(tmp_path) == [("a", "7", JPEGS[0]), ("b", "bag, red", JPEGS[2])]
    literal_labels = {"a.jpg": None, "a.seg.png": None, "b": "bag, red"}
    assert read_labels(f"literal:{tmp_path}") == literal_labels
    # A legacy gallery that has the mask as an item still finds its images.
    literal_ids = list(literal_labels)
    assert open_subset(str(tmp_path), literal_ids).get_ids().to_pylist() == literal_ids


@pytest.mark.parametrize(
    "feature", [[{"names": ["bag", "red"]}], {"feature": {"names": ["bag", "red"]}}]
)
def test_a_parquet_column_of_label_lists_is_decoded_to_class_names(tmp_path, feature):
    table = pa.table({"image": JPEGS[:3], "labels": [[0], [1, 0], []]})
    path = tmp_path / "images.parquet"
    pq.write_table(add_huggingface_features(table, {"labels": feature}), path)
    rj.Embeddings(["x"], None, [[1.0]]).save(tmp_path / "embeddings.parquet")
    assert read_labels(path) == {"0": "bag", "1": "bag, red", "2": None}
    assert len(rj.open_source(tmp_path)) == 3


@pytest.mark.parametrize(
    ("paths", "expected_ids"),
    [
        (["0.jpg", "1.jpg", "2.jpg", "3.jpg"], ["0.jpg", "1.jpg", "2.jpg", "3.jpg"]),
        ([None] * 4, ["data/0/0", "data/0/1", "data/1/0", "data/1/1"]),
    ],
)
def test_huggingface_parquet_is_read_with_its_class_names(tmp_path, paths, expected_ids):
    images = pa.StructArray.from_arrays(
        [pa.array(JPEGS), pa.array(paths, pa.string())], ["bytes", "path"]
    )
    table = add_huggingface_features(
        pa.table({"img": images, "label": [0, 1, -1, 1]}),
        {"label": {"names": ["bag", "shoe"], "_type": "ClassLabel"}},
    )
    (tmp_path / "data").mkdir()
    pq.write_table(table.slice(0, 2), tmp_path / "data/0.parquet", row_group_size=1)
    pq.write_table(table.slice(2, 2), tmp_path / "data/1.parquet", row_group_size=1)
    expected_labels = ["bag", "shoe", None, "shoe"]
    assert read_records(tmp_path) == list(zip(expected_ids, expected_labels, JPEGS, strict=True))
    pq.write_table(table.slice(0, 0), tmp_path / "data/2.parquet")
    assert len(rj.open_source(tmp_path)) == 4
    assert len(rj.prepare(tmp_path / "data/0.parquet", tmp_path / "packed")) == 2


@pytest.mark.parametrize(
    "image_files",
    [
        {"train/a/b/c/abc1.jpg": JPEGS[0], "train/d/e/f/def2.jpg": JPEGS[1]},
        {"train/abc1.jpg": JPEGS[0], "train/def2.jpg": JPEGS[1]},
        {
            "train/images_000.tar": make_tar(
                {"d/e/f/def2.jpg": JPEGS[1], "a/b/c/abc1.jpg": JPEGS[0]}
            )
        },
    ],
    ids=["nested", "flat", "tar"],
)
def test_every_gldv2_layout_gives_the_same_records(tmp_path, image_files):
    lists = {
        "train.csv": "id,landmark_id\nabc1,7\nmissing,7\ndef2,8\n",
        "train_clean.csv": "landmark_id,images\n8,def2\n",
    }
    source = rj.open_source(f"partial:{write_files(tmp_path, image_files | lists)}")
    assert read_records(source) == [("abc1", "7", JPEGS[0]), ("def2", "8", JPEGS[1])]
    assert source.get_clean_mask().tolist() == [False, True]


@pytest.mark.parametrize(
    ("source_name", "expected"),
    [("manifest.csv", CsvCell("9")), ("csv", CsvCell("9")), ("jsonl", 9), ("images.parquet", 9)],
)
def test_columns_are_read_case_insensitively_and_typed_except_in_csv(
    tmp_path, source_name, expected
):
    files = {
        "manifest.csv": "path,PRICE\n1.jpg,9\n",
        "csv/1.jpg": JPEGS[0],
        "csv/metadata.csv": "file_name,PRICE\n1.jpg,9\n",
        "jsonl/1.jpg": JPEGS[0],
        "jsonl/metadata.jsonl": '{"file_name": "1.jpg", "PRICE": 9}',
    }
    write_files(tmp_path, files)
    pq.write_table(pa.table({"image": JPEGS[:1], "PRICE": [9]}), tmp_path / "images.parquet")
    columns = read_columns(tmp_path / source_name, ["1.jpg"], ["Price"], optional_names=["brand"])
    assert columns == {"Price": [expected]}
    assert type(columns["Price"][0]) is type(expected)
