"""What a write keeps of an existing item, and what `export` writes."""

import pyarrow.parquet as pq
import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from tests.examples import encode_image, make_clustered_vectors, make_test_image

FIELDS = {"price": [5, 19.5, None], "sku": ["007", "8", "9"]}


def make_items(labels=None):
    return rj.Embeddings(["a", "b", "c"], labels, make_clustered_vectors(3))


def test_a_write_keeps_the_label_and_fields_that_it_does_not_mention(make_gallery_uri):
    gallery = rj.index(make_items(["bag", "hat", "cap"]), make_gallery_uri("g"), fields=FIELDS)
    gallery.add(make_items([None, "shoe", None]), fields={"sku": ["1", "2", "3"]})
    assert gallery.items() == [
        ("a", "bag", {"price": 5, "sku": "1"}),
        ("b", "shoe", {"price": 19.5, "sku": "2"}),
        ("c", "cap", {"sku": "3"}),
    ]


def test_clearing_a_label_or_field_is_explicit(make_gallery_uri):
    gallery = rj.index(make_items(["bag", "hat", "cap"]), make_gallery_uri("g"), fields=FIELDS)
    gallery.add(make_clustered_vectors(1), id="a", label="", fields={"price": None})
    gallery.add(make_clustered_vectors(1), id="b", fields=["sku="])
    assert gallery.items()[:2] == [("a", None, {"sku": "007"}), ("b", "hat", {"price": 19.5})]


def test_a_deleted_item_leaves_no_values_to_the_next_item_in_its_row(make_gallery_uri):
    gallery = rj.index(make_items(["bag", "hat", "cap"]), make_gallery_uri("g"), fields=FIELDS)
    gallery.delete("a")
    gallery.add(make_clustered_vectors(1), id="a")
    assert gallery.item("a") == ("a", None, {})


def test_known_fields_are_read_from_their_columns(trained_workdir, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(encode_image(make_test_image(seed=seed)))
    manifest = tmp_path / "items.csv"
    manifest.write_text("path,price\n0.png,5\n1.png,6\n")
    gallery = rj.index(manifest, tmp_path / "g", trained_workdir, fields=["price"])
    manifest.write_text("path,PRICE,note\n0.png,7,x\n1.png,,y\n2.png,8,z\n")
    command = ["add", f"--gallery={tmp_path}/g", f"--data={manifest}"]
    main(command)
    assert [item.fields for item in gallery.items()] == [{"price": 7}, {"price": 6}, {"price": 8}]
    main([*command, "--fields", "price"])  # Now an empty cell clears the value.
    assert gallery.item("1.png").fields == {}


@pytest.mark.parametrize("extra_fields", [{}, {"digest": ["x", "y", "z"]}])
def test_export_writes_the_fields_and_index_reads_them_back(
    make_gallery_uri, tmp_path, extra_fields
):
    gallery = rj.index(make_items(), make_gallery_uri("g"), fields=FIELDS | extra_fields)
    gallery.delete("a")
    main(["export", f"--gallery={make_gallery_uri('g')}", f"--out={tmp_path}/items.parquet"])
    table = pq.read_table(tmp_path / "items.parquet", columns=["id", "price", "sku"])
    assert table.to_pydict() == {"id": ["b", "c"], "price": [19.5, None], "sku": ["8", "9"]}
    assert rj.index(tmp_path / "items.parquet", tmp_path / "copy").items() == gallery.items()
