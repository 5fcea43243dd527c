"""Opening directories and CSV manifests."""

import os
import shutil

import pytest

import retrieval_jax as rj
from tests.examples import encode_image, make_test_image
from tests.retrieval_jax.data.source_files import read_labels, write_files

PNG = encode_image(make_test_image(8, 8))


def write_images(directory, *paths):
    write_files(directory, dict.fromkeys(paths, PNG))


def read_ids_and_labels(source):
    return list(read_labels(source).items())


def test_an_image_is_labeled_by_its_parent_path_and_hidden_files_are_skipped(tmp_path):
    write_images(tmp_path, "top.PNG", "a/b/猫 1.jpeg", "a/2.png")
    write_images(tmp_path, "a/._2.png", ".cache/3.png", "a/Thumbs.db")
    expected = [("a/2.png", "a"), ("a/b/猫 1.jpeg", "a/b"), ("top.PNG", None)]
    assert read_ids_and_labels(tmp_path) == expected


def test_unicode_and_whitespace_in_labels_are_normalized(tmp_path):
    write_images(tmp_path, "cafe\u0301 noir/1.png", "caf\xe9\xa0noir/2.png")
    assert set(read_labels(tmp_path).values()) == {"caf\xe9 noir"}


def test_symbolic_links_are_followed_except_in_cycles(tmp_path):
    write_images(tmp_path, "other/1.png", "images/2.png")
    (tmp_path / "images/link").symlink_to(tmp_path / "other")
    (tmp_path / "images/cycle").symlink_to(tmp_path / "images")
    assert read_ids_and_labels(tmp_path / "images") == [("2.png", None), ("link/1.png", "link")]


def test_a_non_utf8_file_name_is_read_and_escaped_in_its_id(tmp_path):
    write_images(tmp_path, os.fsdecode(b"caf\xe9.png"))
    assert read_labels(tmp_path) == {"caf\\xe9.png": None}


def test_unsupported_image_formats_are_reported(tmp_path, caplog, monkeypatch):
    for name in ("a.png", "b.JXL", "c.HEIC"):
        (tmp_path / name).touch()
    assert len(rj.open_source(tmp_path)) == 2
    assert "b.JXL" in caplog.text
    monkeypatch.setattr("retrieval_jax.data.readers.files.IS_HEIC_AVAILABLE", False)
    with pytest.raises(rj.UserError, match="extra heic"):
        rj.open_source(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "path,label,id\nx/1.png,007,0012e345\nx/2.png,NA,2\n",
        "\ufeffPath;LABEL;Id\r\nx\\1.png;007;0012e345\r\n;;\r\n\r\nx\\2.png;NA;2",
        'My images, 2026\n\nid\tpath\tlabel\tnote\n0012e345\t"x/1.png"\t007\t\n2\tx/2.png\tNA\n',
        'path,label,id,note\nx/1.png,007,0012e345,"a, b\nc.jpg\nd.jpg" \nx/2.png,NA,2,"12" pizza\n',
        " path , label , id\n x/1.png , 007 , 0012e345\n x/2.png , NA , 2,,\n",
    ],
    ids=["standard", "windows_excel", "title_and_tabs", "multiline_cell", "extra_spaces"],
)
def test_csv_dialects_give_the_same_records(tmp_path, text):
    write_images(tmp_path, "x/1.png", "x/2.png")
    write_files(tmp_path, {"manifest.csv": text})
    assert read_ids_and_labels(tmp_path / "manifest.csv") == [("0012e345", "007"), ("2", "NA")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,label\n1.png,a\n", "no column named path"),
        (b"path,Path\n1.png,1.png\n", "two columns"),
        (b"path\n", "lists no images"),
        (b"path\n1.png\nmissing.png\n", "1 of the 2 files .* 'missing.png' on line 3"),
        (b"path\n1.png\n1.png\n", "Lines 2 and 3"),
        (b"path,label\n,a\n", "Line 2 .* no path"),
        (b"path,label\n1.png,a,b\n", "Line 2 .* more cells"),
        (b'path,label\n1.png,"a\n2.png,b\n', "quote on line 2.*check its quotes"),
        (b'path,name\n1.png,"Pizza 12 inch\n2.png,Shoe\n', "quote on line 2"),
        (b'path,name\n1.png,"Pizza\n2.png,"Shoe"\n3.png,Hat\n', "quote on line 2"),
        (b'path,name\n1.png,"Pizza\n2.png,Shoe 12"\n', "quote on line 2"),
        (b'path,name\n1.png,"big, red\n2.png,Screen 27"\n', "quote on line 2"),
        (b'name,path\n"Pizza,2.png\nShoe 12",1.png\n', "quote on line 2"),
        (b'path,name,label\n1.png,"Pizza,food', "quote on line 2"),
        (b"path,label\n1.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_an_invalid_manifest_is_rejected_with_the_cause(tmp_path, content, message):
    write_files(tmp_path, {"1.png": PNG, "manifest.csv": content})
    with pytest.raises(rj.UserError, match=message):
        rj.open_source(tmp_path / "manifest.csv")


@pytest.mark.parametrize(
    ("source", "message"),
    [(".", "holds no images"), ("missing", "does not exist"), ("s3://bucket", "not a local path")],
)
def test_a_path_without_images_is_rejected(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rj.UserError, match=message):
        rj.open_source(source)


def test_the_fingerprint_depends_on_contents_and_not_on_location(shapes_directory, tmp_path):
    original_fingerprint = rj.open_source(shapes_directory).fingerprint
    copy = shutil.copytree(shapes_directory, tmp_path / "copy")
    assert rj.open_source(copy).fingerprint == original_fingerprint
    assert rj.prepare(shapes_directory, tmp_path / "packed").fingerprint == original_fingerprint
    (copy / "red").rename(copy / "rose")
    assert rj.open_source(copy).fingerprint != original_fingerprint
    (copy / "rose").rename(copy / "red")
    write_images(copy, "red/03.png")
    assert rj.open_source(copy).fingerprint != original_fingerprint
