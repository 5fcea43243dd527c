import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from tests.examples import make_clustered_vectors, make_embeddings

ITEMS = make_embeddings(make_clustered_vectors(5), labels=["shoe", "shoe", "bag", "bag", None])
FIELDS = {
    "brand": ["acme", "acme", "a,b", "x' OR 1=1 --", None],
    "price": [5, 19.5, 20, None, 100],
    "sku": ["007", "7", "8", "9", "10"],
}


@pytest.fixture
def gallery(make_gallery_uri):
    return rj.index(ITEMS, make_gallery_uri("g"), fields=FIELDS)


def test_filters_keep_the_items_that_meet_every_condition(gallery):
    expected_ids = {
        ("brand=acme",): "01",
        ("Brand = acme", "price<19.5"): "0",
        ("price>=19.5", "price<=20"): "12",
        ("price in 5, 100",): "04",
        ('brand in "a,b",acme',): "012",
        ("brand!=acme",): "234",
        ("brand<>'acme'",): "234",
        ('brand="a,b"',): "2",
        ("brand NOT IN ('acme', \"a,b\")",): "34",
        ("brand=x' OR 1=1 --",): "3",
        ("brand>b",): "3",
        ("sku=007",): "0",
        ("label=bag", "price>0"): "2",
        ("label=hat",): "",
    }
    for where, digits in expected_ids.items():
        (matches,) = gallery.search(ids="0000", where=where)
        assert "".join(sorted(match.id[-1] for match in matches)) == digits, where
        assert "".join(item.id[-1] for item in gallery.items(where)) == digits


def test_a_match_has_typed_fields_and_prints_them(gallery):
    match = gallery.search(ITEMS, k=1)[0][0]
    assert match[:3] == ("0000", "shoe", pytest.approx(1))
    assert json.dumps(match.fields) == '{"brand": "acme", "price": 5, "sku": "007"}'
    assert "fields={'brand': 'acme'" in repr(match)
    assert gallery.item("0004") == ("0004", None, {"price": 100, "sku": "10"})


def test_matches_of_a_gallery_without_fields_share_no_mutable_state(tmp_path):
    match = rj.index(ITEMS, tmp_path / "g").search(ITEMS, k=1)[0][0]
    assert match.fields == {}
    assert list(match.to_json()) == ["id", "label", "score"]
    assert match in {match}
    with pytest.raises(TypeError, match="read-only"):
        match.fields["brand"] = "acme"


def test_an_invalid_filter_or_field_raises_an_error_with_the_cause(gallery):
    filter_errors = {
        "color=red": "no field 'color'; filter by label, brand, price, sku",
        "price<cheap": "holds numbers",
        "sku<9": "index it as sku:number",
        "brand": "not a condition",
        "brand=acme and price<20": "each condition",
        ("brand=a", "brand=b"): "brand in a,b",
    }
    for where, message in filter_errors.items():
        with pytest.raises(rj.UserError, match=message):
            gallery.search(ITEMS, where=where)
    for fields, message in {
        "price=n/a": "holds numbers",
        "price=007": "'007' is text",
        "price:text=1": "stored as number",
        "weight=1,5": "whose comma",
        "label=x": "Every item has its label",
        "size": "no column named 'size'",
    }.items():
        with pytest.raises(rj.UserError, match=message):
            gallery.add(make_embeddings(make_clustered_vectors(1), prefix="new"), fields=[fields])
    assert (len(gallery), list(gallery.fields)) == (5, [*FIELDS])
    with pytest.raises(rj.UserError, match="not a condition"):
        gallery.items("")


def test_a_filter_follows_additions_replacements_and_deletions(gallery, make_gallery_uri):
    def find_cheap_ids():
        return sorted(gallery.nearest(ids="0002", where="price<20").ids[0])

    assert find_cheap_ids() == ["0000", "0001"]
    writer = rj.Gallery(make_gallery_uri("g"))
    writer.add(
        make_embeddings(make_clustered_vectors(1), prefix="new"), fields=["price=3", "color=red"]
    )
    writer.add(ITEMS.select_rows(np.arange(1)), fields={"price": 50})
    writer.delete("0001")
    assert find_cheap_ids() == ["new0000"]
    assert gallery.items("color=red") == [("new0000", None, {"price": 3, "color": "red"})]
    assert gallery.item("0000").fields == {"brand": "acme", "price": 50, "sku": "007"}


def test_a_filtered_search_returns_k_matches_at_any_selectivity(tmp_path, method, monkeypatch):
    monkeypatch.setattr("retrieval_jax.indexes.subsets._SCANNED_ROWS_PER_RESULT", 2)
    vectors = make_clustered_vectors(3000, 30)
    query = make_clustered_vectors(1, 30, seed=1)
    nearest_first = np.argsort(-(vectors @ query[0]))
    columns = {"rank": np.argsort(nearest_first), "n": np.arange(3000)}
    gallery = rj.index(make_embeddings(vectors), tmp_path / "g", method=method, fields=columns)
    cases = {"rank<1500": nearest_first[:10], "rank>=1500": nearest_first[1500:1510]}
    cases |= {"rank>=100": nearest_first[100:110], "n<7": nearest_first[nearest_first < 7]}
    for where, rows in cases.items():
        matches = gallery.nearest(make_embeddings(query), where=where).ids[0].astype(int)
        assert len(matches) == len(rows), where
        assert len(set(rows) - set(matches)) <= 1, where


def test_min_score_drops_matches_and_evaluate_suggests_its_value(tmp_path):
    items = rj.Embeddings("ab", "ab", [[1, 0], [0, 1]])
    angles = np.radians([5, 20, 30, 40])
    queries = rj.Embeddings("wxyz", "aacb", np.c_[np.cos(angles), np.sin(angles)])
    metrics = rj.evaluate(items, queries, wanted_precision=0.9)
    assert (metrics["min_score"], metrics["answered"]) == (pytest.approx(np.cos(angles[1])), 0.5)
    results = rj.index(items, tmp_path / "g").search(queries, min_score=0.9)
    assert [[match.id for match in matches] for matches in results] == [["a"], ["a"], [], []]


@pytest.mark.parametrize("source_type", ["list", "metadata", "parquet"])
def test_the_commands_store_fields_and_escape_them_in_html(
    shapes_directory, trained_workdir, tmp_path, source_type, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name in ("red", "blue"):
        (tmp_path / f"in/{name}.png").write_bytes((shapes_directory / name / "00.png").read_bytes())
    data = {"list": "in/list.csv", "metadata": "in", "parquet": "v.parquet"}[source_type]
    text = 'Stock\nFile_Name;SKU;Price\nred.png;007;9.50\n\nblue.png;"<b>1</b>";30\n'
    (tmp_path / "in" / ("metadata.csv" if source_type == "metadata" else "list.csv")).write_text(
        text
    )
    if source_type == "parquet":
        rj.embed("in/list.csv", trained_workdir).save(data)
        table = pq.read_table(data).append_column("sku", pa.array(["007", "<b>1</b>"]))
        table = table.append_column("price", pa.array([9.5, 30]))
        pq.write_table(table.replace_schema_metadata(pq.read_metadata(data).metadata), data)
    main(
        [
            "index",
            f"--model={trained_workdir}",
            f"--data={data}",
            "--out=g",
            "--fields",
            "sku",
            "price",
        ]
    )
    search = ["search", "--gallery=g", "--queries=in/blue.png"]
    main([*search, "--where", "price<20", "--json=m.json"])
    (match,) = json.loads((tmp_path / "m.json").read_text())["matches"]["blue.png"]
    assert (match["id"], match["fields"]) == ("red.png", {"sku": "007", "price": 9.5})
    main([*search, "--html=m.html"])
    page = (tmp_path / "m.html").read_text()
    assert "sku: &lt;b&gt;1&lt;/b&gt;" in page
    assert "<b>1" not in page
    assert page.count("data:image/jpeg") == (1 if source_type == "parquet" else 3)
