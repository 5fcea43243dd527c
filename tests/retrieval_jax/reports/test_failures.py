import csv

import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from tests.examples import make_embeddings


def test_each_query_has_its_row_and_its_text_stays_text(tmp_path):
    labels = ["=1+1", "<b>", "=1+1"]
    make_embeddings([[1, 0], [0.8, 0.6], [0, 1]], labels).save(tmp_path / "items.parquet")
    make_embeddings([[1, 0], [1, 0]], labels[:2], "q").save(tmp_path / "queries.parquet")
    inputs = [f"--gallery={tmp_path}/items.parquet", f"--queries={tmp_path}/queries.parquet"]
    outputs = [f"--per-query-out={tmp_path}/queries.csv", f"--html={tmp_path}/errors.html"]
    for _ in range(2):  # The second run overwrites the first one's files.
        main(["evaluate", *inputs, *outputs])

    with (tmp_path / "queries.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["ap@100"]) for row in rows] == pytest.approx([5 / 6, 1 / 2])
    assert [row["first_hit_rank"] for row in rows] == ["1", "2"]
    assert [row["top_relevant"] for row in rows] == ["True", "False"]
    assert rows[0]["label"] == "'=1+1"
    page = (tmp_path / "errors.html").read_text()
    assert "<td>&lt;b&gt;</td><td>=1+1</td><td>1</td>" in page
    assert page.index("<h3>q0001") < page.index("<h3>q0000")


def test_the_page_shows_the_images_and_not_a_querys_own_item(
    shapes_directory, trained_workdir, tmp_path
):
    manifest = tmp_path / "mixed.csv"
    paths = sorted(shapes_directory.glob("*/0[01].png"))
    manifest.write_text("path,label\n" + "".join(f"{path},{path.stem}\n" for path in paths))
    results = rj.evaluate(manifest, manifest, trained_workdir, per_query=True)
    for result in results["per_query"]:
        assert result["query"] not in [match["id"] for match in result["matches"]]
    rj.write_failure_report(results, tmp_path / "errors.html", manifest, manifest)
    assert (tmp_path / "errors.html").read_text().count("data:image/jpeg") == 6 * (1 + 3)


def test_another_file_is_not_overwritten(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\n")
    with pytest.raises(SystemExit, match="exists and is not"):
        main(["evaluate", "--gallery=a", "--queries=b", f"--per-query-out={tmp_path}/labels.csv"])
