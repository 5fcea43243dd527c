import sqlite3
from contextlib import closing

import numpy as np
import pytest

import retrieval_jax as rj
from tests.examples import make_clustered_vectors, make_embeddings, run_python

ITEMS = make_embeddings(make_clustered_vectors(600), labels="abc" * 200)


@pytest.fixture
def gallery(make_gallery_uri):
    return rj.index(ITEMS, make_gallery_uri("gallery"))


def test_a_moved_and_copied_gallery_finds_each_item(tmp_path, make_gallery_uri, method):
    rj.index(ITEMS, tmp_path / "built", method=method)
    gallery = rj.copy(
        (tmp_path / "built").rename(tmp_path / "moved here?"), make_gallery_uri("copy")
    )
    assert (gallery.tuning is None) == (method == "exact")
    matches = gallery.search(ITEMS, k=3)
    assert [results[0].id for results in matches] == ITEMS.ids
    assert matches[4][0][1:3] == ("b", pytest.approx(1))
    np.testing.assert_array_equal(gallery.embeddings().vectors, ITEMS.vectors)
    assert not list(tmp_path.rglob("*.pkl"))


def test_nearest_gives_the_best_matches_as_arrays(gallery):
    queries = ITEMS.select_rows(np.arange(7))
    results = gallery.nearest(queries, k=4)
    similarity = queries.vectors @ ITEMS.vectors.T
    best = np.argsort(-similarity)[:, :4]
    assert results.queries.ids == queries.ids
    np.testing.assert_array_equal(results.ids, np.array(ITEMS.ids)[best])
    np.testing.assert_array_equal(results.labels, np.array(ITEMS.labels)[best])
    np.testing.assert_allclose(results.scores, np.take_along_axis(similarity, best, 1), atol=1e-6)


def test_a_large_gallery_gets_an_approximate_index_by_default(tmp_path):
    assert rj.index(ITEMS, tmp_path / "small").tuning is None
    items = make_embeddings(make_clustered_vectors(20_000, 16))
    assert rj.index(items, tmp_path / "large").tuning.recall >= 0.95


def test_every_vector_is_stored_with_its_encoder_fingerprint(tmp_path):
    rj.index(ITEMS, tmp_path / "gallery")
    with closing(sqlite3.connect(tmp_path / "gallery/gallery.sqlite")) as connection:
        rows = connection.execute("SELECT encoder, count(*) FROM vectors GROUP BY 1").fetchall()
    assert rows == [("ours", 600)]


def test_queries_from_an_incompatible_encoder_are_rejected(gallery):
    for encoder in ("other", None):
        with pytest.raises(rj.UserError, match="not known to be compatible"):
            gallery.search(make_embeddings(make_clustered_vectors(2), encoder=encoder))
    successor = make_embeddings(ITEMS.vectors[:1], encoder="new", compatible_with=("ours",))
    assert gallery.search(successor)[0][0].id == "0000"


def test_a_newer_or_corrupt_database_is_rejected(tmp_path):
    rj.index(ITEMS, tmp_path / "gallery")
    database_path = tmp_path / "gallery/gallery.sqlite"
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("UPDATE header SET json = json_set(json, '$.version', 99)")
    with pytest.raises(rj.UserError, match="upgrade"):
        rj.Gallery(database_path.parent)
    database_path.write_bytes(b"junk" * 100)
    with pytest.raises(rj.UserError, match="damaged"):
        rj.Gallery(database_path.parent)


@pytest.mark.scann
def test_a_pickle_in_a_gallery_is_never_loaded(tmp_path):
    gallery = rj.index(ITEMS, tmp_path / "gallery", method="scann")
    (next(tmp_path.glob("gallery/scann/*")) / "scann_docids.pkl").write_bytes(b"")
    with pytest.raises(rj.UserError, match="pickle"):
        gallery.search(ITEMS)


def test_an_open_gallery_follows_additions_replacements_and_deletions(
    make_gallery_uri, method, monkeypatch
):
    monkeypatch.setattr("retrieval_jax.gallery.creation.SHARD_ROWS", 400)
    writer = rj.index(ITEMS, make_gallery_uri("gallery"), method=method)
    reader = rj.Gallery(make_gallery_uri("gallery"))
    rng = np.random.default_rng(0)
    expected = dict(zip(ITEMS.ids, ITEMS.vectors, strict=True))
    for step in range(6):
        ids = [f"{i:04d}" for i in rng.choice(800, 60, replace=False)]
        writer.add(
            rj.Embeddings(
                ids, [None] * 60, make_clustered_vectors(60, seed=step + 1), ITEMS.encoder
            )
        )
        expected |= dict(zip(ids, make_clustered_vectors(60, seed=step + 1), strict=True))
        deleted_ids = rng.choice(sorted(expected), 25, replace=False).tolist()
        writer.delete(deleted_ids)
        expected = {item: vector for item, vector in expected.items() if item not in deleted_ids}
        (results,) = reader.search(ITEMS.select_rows(np.array([step])), k=1000)
        assert len(results) == len(expected) == len(reader)
        scores = {item: vector @ ITEMS.vectors[step] for item, vector in expected.items()}
        assert {match.id: match.score for match in results} == pytest.approx(scores, abs=1e-5)
    writer.delete(expected)
    assert reader.search(ITEMS.select_rows(np.array([0]))) == [[]]


def test_a_very_large_gallery_gets_smaller_shards(gallery, make_gallery_uri, monkeypatch):
    monkeypatch.setattr("retrieval_jax.gallery.creation._LARGE_GALLERY_SIZE", len(ITEMS) - 1)
    sizes = [
        g.read_state().shard_rows for g in (gallery, rj.index(ITEMS, make_gallery_uri("large")))
    ]
    assert sizes == [1_048_576, 524_288]


def test_an_invalid_write_leaves_the_gallery_unchanged(gallery):
    with pytest.raises(rj.UserError, match="such as 'nobody'"):
        gallery.delete(["0001", "nobody"])
    with pytest.raises(rj.UserError, match="need vectors from ours"):
        gallery.add(
            make_embeddings(make_clustered_vectors(2), encoder="new", compatible_with=("ours",))
        )
    assert gallery.embeddings().ids == ITEMS.ids


def test_a_gallery_embeds_queries_with_its_stored_encoder(
    shapes_directory, trained_workdir, make_gallery_uri
):
    rj.index(shapes_directory, make_gallery_uri("gallery"), trained_workdir)
    assert (
        rj.Gallery(make_gallery_uri("gallery")).search(shapes_directory / "red/03.png")[0][0].id
        == "red/03.png"
    )


@pytest.mark.scann
def test_without_scann_a_gallery_that_has_its_index_is_searched_exactly(tmp_path):
    vectors = make_clustered_vectors(300)
    rj.index(make_embeddings(vectors), tmp_path / "g", method="scann")
    make_embeddings(vectors[7:8]).save(tmp_path / "q.parquet")
    code = "import sys; sys.modules['scann'] = None; "
    code += "from retrieval_jax.cli.main import main; main()"
    flags = [f"--gallery={tmp_path}/g", f"--queries={tmp_path}/q.parquet"]
    assert "1.0000  0007" in run_python("-c", code, "search", *flags)
    assert "FAISS visits" in run_python("-c", code, "reindex", flags[0])
    assert rj.Gallery(tmp_path / "g").search(tmp_path / "q.parquet")[0][0].id == "0007"


def test_a_vector_that_is_added_to_an_index_keeps_its_norm(make_gallery_uri, approximate_method):
    gallery = rj.index(
        make_embeddings(2 * make_clustered_vectors(600)),
        make_gallery_uri("g"),
        method=approximate_method,
    )
    added = make_embeddings(2 * make_clustered_vectors(20, seed=1), prefix="new")
    gallery.add(added)
    best = [matches[0] for matches in gallery.search(added)]
    assert [match.id for match in best] == added.ids
    assert [match.score for match in best] == pytest.approx([4] * 20, abs=1e-3)


def test_a_gallery_and_the_package_describe_themselves(gallery):
    assert repr(gallery) == f"Gallery({gallery.name!r})"
    assert {"Gallery", "index", "evaluate"} <= set(dir(rj))
    assert all(callable(getattr(rj, name)) for name in rj.__all__)


def test_the_read_lock_is_released_after_an_error(gallery):
    with pytest.raises(rj.UserError, match="no item"), gallery.read_view() as view:
        view.get_item("missing")
    gallery.delete("0000")  # This updates the view, and so needs the write lock.
    assert gallery.search(ITEMS, k=1)[0][0].id != "0000"
