"""A gallery with unusual inputs, and one that is emptied, recreated or out of disk space."""

import json
import resource
import shutil
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from retrieval_jax.gallery.storage.backends import open_database
from retrieval_jax.indexes.methods import get_approximate_index_class
from tests.examples import make_clustered_vectors, make_embeddings, make_test_image
from tests.legacy_galleries import execute_sql

ITEMS = make_embeddings(make_clustered_vectors(300, 8), labels="abc" * 100)
QUERY = ITEMS.select_rows(np.arange(1))


def find_best_id(gallery, query):
    return gallery.search(query)[0][0].id


@pytest.mark.parametrize("model_type", ["single", "ensemble", "multi_scale"])
def test_a_gallery_stores_its_encoder_and_needs_no_checkpoint(
    shapes_directory, trained_workdir, tmp_path, make_gallery_uri, model_type
):
    workdir = shutil.copytree(trained_workdir, tmp_path / "run")
    is_ensemble = model_type == "ensemble"
    model = rj.load_encoder(f"ensemble:{workdir},0.5*{workdir}" if is_ensemble else workdir)
    if model_type == "multi_scale":
        model = rj.multi_scale(model, [1, 2])
    rj.index(shapes_directory, tmp_path / "built", model)
    shutil.rmtree(workdir)
    uri = make_gallery_uri("copy")
    rj.copy((tmp_path / "built").rename(tmp_path / "moved"), uri)
    (match,) = rj.Gallery(uri).search(shapes_directory / "red/03.png", k=1)[0]
    assert (match.id, match.label) == ("red/03.png", "red")
    assert match.score == pytest.approx(1.25 if is_ensemble else 1, abs=0.01)
    assert rj.evaluate(uri, shapes_directory)["queries_in_gallery"] == 48


def test_a_non_finite_vector_is_never_stored(make_gallery_uri):
    gallery = rj.index(ITEMS, make_gallery_uri("g"))
    for value in (np.nan, np.inf, 1e30):
        with pytest.raises(rj.UserError, match=r"'new0000'.*not finite"):
            gallery.add(make_embeddings(np.full((1, 8), value), prefix="new"))
        mutated = make_embeddings(make_clustered_vectors(1, 8), prefix="new")
        mutated.vectors[0, 0] = value
        with pytest.raises(rj.UserError, match="not finite"):
            gallery.add(mutated)
    assert len(gallery) == 300


def test_a_stored_non_finite_vector_is_skipped_and_logged(tmp_path, method, caplog):
    extra_items = make_embeddings(make_clustered_vectors(2, 8, seed=1), prefix="x")
    rj.index(ITEMS, tmp_path / "g", method=method).add(extra_items)
    for row, value in {300: np.nan, 301: 1e30}.items():
        blob = np.full(8, value, "<f4").tobytes()
        execute_sql(tmp_path / "g", "UPDATE vectors SET vector = ? WHERE row = ?", [blob, row])
    gallery = rj.Gallery(tmp_path / "g")
    assert sorted(gallery.nearest(QUERY, k=1000).ids[0]) == ITEMS.ids
    assert "'x0000', 'x0001'" in caplog.text
    assert gallery.embeddings().ids == ITEMS.ids
    gallery.delete(["x0000", "x0001"])
    assert len(gallery) == 300


def test_an_id_from_a_file_name_replaces_only_the_same_file(
    shapes_directory, trained_workdir, tmp_path, make_gallery_uri
):
    uri = make_gallery_uri("g")
    gallery = rj.index(shapes_directory, uri, trained_workdir)
    shoe_path = tmp_path / "shoes/front.jpg"
    bag_path = tmp_path / "bags/front.jpg"
    for seed, path in enumerate([shoe_path, bag_path]):
        path.parent.mkdir()
        make_test_image(seed=seed).save(path)
    gallery.add(shoe_path)
    bag_embeddings = rj.embed(bag_path, trained_workdir)
    packed_bag = rj.prepare(bag_path, tmp_path / "packed")
    for conflicting_data in (bag_path, bag_path.parent, bag_embeddings, packed_bag):
        with pytest.raises(rj.UserError, match=r"another item.*'front\.jpg'"):
            gallery.add(conflicting_data)
    make_test_image(seed=2).save(shoe_path)
    (tmp_path / "link").symlink_to(shoe_path.parent)
    gallery.add(tmp_path / "link")
    assert find_best_id(gallery, shoe_path) == "front.jpg"
    assert len(gallery) == 49

    arguments = ["add", f"--gallery={uri}", f"--data={bag_path}"]
    for _ in range(2):
        main([*arguments, "--id=bag 1", "--label=bag"])
    match = gallery.search(bag_path)[0][0]
    assert (match.id, match.label) == ("bag 1", "bag")
    assert len(gallery) == 50
    main([*arguments, "--replace"])
    assert {match.id for match in gallery.search(bag_path, k=2)[0]} == {"bag 1", "front.jpg"}
    with pytest.raises(rj.UserError, match=r"id.* one item"):
        gallery.add(shapes_directory, id="all")


def test_identical_bytes_replace_an_item_whose_file_is_unknown(
    shapes_directory, trained_workdir, make_gallery_uri
):
    items = rj.embed(shapes_directory, trained_workdir)
    gallery = rj.index(items, make_gallery_uri("g"), trained_workdir)
    assert gallery.add(shapes_directory) == 48
    assert len(gallery) == 48


def test_reindex_ignores_a_stray_file_and_a_zero_query_finds_items(tmp_path, approximate_method):
    gallery = rj.index(ITEMS, tmp_path / "g", method=approximate_method)
    (tmp_path / "g" / approximate_method / ".DS_Store").touch()
    gallery.reindex()
    result = gallery.nearest(make_embeddings(np.zeros((1, 8))), k=3)
    assert len(set(result.ids[0])) == 3
    assert result.scores.tolist() == [[0, 0, 0]]


def test_generated_ids_never_replace_an_item(tmp_path, make_gallery_uri):
    np.save(tmp_path / "v.npy", make_clustered_vectors(3))
    gallery = rj.index(tmp_path / "v.npy", make_gallery_uri("g"))
    with pytest.raises(rj.UserError, match=r"another item.*'0'"):
        gallery.add(tmp_path / "v.npy")


def test_a_query_is_matched_to_its_item_by_digest_despite_rounding(
    shapes_directory, trained_workdir
):
    items = rj.embed(shapes_directory, trained_workdir)
    vectors = items.vectors + np.random.default_rng(0).normal(0, 0.02, items.vectors.shape)
    cases = [
        (items.ids, 48, 0),
        ([f"x/{item_id}" for item_id in items.ids], 48, 0),
        ([f"copy{item_id.replace('/', '')}" for item_id in items.ids], 0, 48),
    ]
    for ids, expected_in_gallery, expected_with_copy in cases:
        queries = rj.Embeddings(ids, items.labels, vectors, items.encoder, digests=items.digests)
        results = rj.evaluate(items, queries)
        assert results["queries_in_gallery"] == expected_in_gallery
        assert results["queries_with_copy"] == expected_with_copy


def test_external_vectors_of_equal_dimension_do_not_mix_once_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vectors = make_clustered_vectors(9)
    np.save("v.npy", vectors)
    main(["index", "--data=v.npy", "--out=g", "--encoder-name=clip"])
    main(["search", "--gallery=g", "--queries=v.npy", "--encoder-name=clip", "--k=1"])
    assert "1.0000  8" in capsys.readouterr().out
    gallery = rj.Gallery("g")
    for encoder_name in ("dino", None):
        for operation in (gallery.search, gallery.add):
            with pytest.raises(rj.UserError, match=r"'clip'.*--encoder-name"):
                operation("v.npy", encoder_name=encoder_name)
    gallery.embeddings().save("out.parquet")
    assert find_best_id(gallery, "out.parquet") == "0"
    assert find_best_id(gallery, rj.Embeddings("q", None, vectors[:1], "clip")) == "0"


def test_a_large_norm_ranks_first_only_under_the_dot_product(make_gallery_uri):
    items = rj.Embeddings(["near", "long", "far"], "abb", [[1, 0.1], [30, 30], [0, 1]])
    cosine_gallery = rj.index(items, make_gallery_uri("a"))
    dot_gallery = rj.index(items, make_gallery_uri("b"), metric="dot")
    (match,) = cosine_gallery.search([2, 0], k=1)[0]
    assert (match.id, match.label) == ("near", "a")
    assert match.score == pytest.approx(0.995, abs=1e-3)
    (match,) = dot_gallery.search([2, 0], k=1)[0]
    assert (match.id, match.label, match.score) == ("long", "b", 60)
    np.testing.assert_array_equal(cosine_gallery.embeddings().vectors, items.vectors)
    query = rj.Embeddings(["q"], ["a"], [[2, 0]])
    assert rj.evaluate(cosine_gallery, query)["recall@1"] == 1
    assert rj.evaluate(dot_gallery, query)["recall@1"] == 0
    assert rj.evaluate(items, query)["recall@1"] == 0
    assert rj.evaluate(items, query, metric="cosine")["recall@1"] == 1


def test_embeddings_accept_lists_arrays_tensors_and_numeric_ids(make_gallery_uri):
    def to_list_of_arrays(rows):
        return [np.array(row) for row in rows]

    for number, convert in enumerate([list, np.array, jnp.array, to_list_of_arrays]):
        vectors = convert([[1, 0], [0, 1], [1, 1]])
        items = rj.Embeddings(np.array([7, 8, 9]), [0, np.int64(1), np.nan], vectors)
        gallery = rj.index(items, make_gallery_uri(f"g{number}"))
        result = gallery.nearest(convert([[1, 0.1]]))
        assert result.ids.tolist() == [["7", "9", "8"]]
        assert result.labels.tolist() == [["0", None, "1"]]
        gallery.delete(np.array([7]))
        assert json.dumps(gallery.embeddings().ids) == '["8", "9"]'


def test_invalid_embeddings_are_rejected_with_the_cause(make_gallery_uri):
    gallery = rj.index(rj.Embeddings(["x"], None, [[1, 0]]), make_gallery_uri("g"))
    cases = [
        (["a", "a"], [[1, 0], [0, 1]], "repeated ids, such as 'a'"),
        (["a", None], [[1, 0], [0, 1]], "an empty one"),
        (["a"], [[1, 0], [0, 1]], "1 ids for 2 vectors"),
        (["a", "b"], [[1, 0], [0]], "one length"),
        (["a", "b"], [1, 0], r"\[rows, dimension\]"),
        (["a"], [[1, 0, 0]], "3 dimensions and the gallery has 2"),
    ]
    for ids, vectors, expected_message in cases:
        with pytest.raises(rj.UserError, match=expected_message):
            gallery.add(rj.Embeddings(ids, [None] * len(vectors), vectors))


@pytest.mark.parametrize("was_written", [False, True])
def test_an_open_gallery_follows_its_uri_when_the_gallery_is_recreated(
    make_gallery_uri, was_written
):
    uri = make_gallery_uri("g")
    gallery = rj.index(ITEMS, uri)
    if was_written:
        gallery.delete("0001")
    assert find_best_id(gallery, QUERY) == "0000"
    make_gallery_uri.remove("g")
    with pytest.raises(rj.UserError, match="not a gallery"):
        gallery.search(QUERY)
    writer = rj.index(make_embeddings(ITEMS.vectors, prefix="new"), uri)
    writer.delete("new0299")
    assert find_best_id(gallery, QUERY) == "new0000"
    assert len(gallery) == 299
    gallery.delete("new0000")
    assert len(writer) == len(rj.Gallery(uri)) == 298


def test_a_full_disk_while_saving_an_index_gives_an_error_and_loses_nothing(
    tmp_path, approximate_method, monkeypatch
):
    index_class = get_approximate_index_class(approximate_method)
    save_to_directory = index_class.save_to_directory

    def save_with_file_size_limit(index, directory):
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # Python's default.
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, hard_limit))
        try:
            save_to_directory(index, directory)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    rj.index(ITEMS, tmp_path / "g", method=approximate_method)
    monkeypatch.setattr(index_class, "save_to_directory", save_with_file_size_limit)
    with pytest.raises(SystemExit, match=r"error: .*index.*saved"):
        main(["reindex", f"--gallery={tmp_path}/g"])
    assert len(list((tmp_path / "g" / approximate_method).iterdir())) == 1
    assert find_best_id(rj.Gallery(tmp_path / "g"), QUERY) == "0000"


def test_an_emptied_gallery_returns_no_matches_and_can_be_refilled(
    tmp_path, make_gallery_uri, method
):
    uri = make_gallery_uri("g")
    reader = rj.index(ITEMS, uri, method=method)
    queries = ITEMS.select_rows(np.arange(2))
    reader.search(queries)
    rj.Gallery(uri).delete(ITEMS.ids)
    for gallery in (reader, rj.Gallery(uri)):
        assert gallery.search(queries) == [[], []]
    reader.embeddings().save(tmp_path / "empty.parquet")
    with pytest.raises(rj.UserError, match="is empty"):
        rj.evaluate(reader, queries)
    reader.add(queries)
    assert reader.nearest(queries).ids.tolist() == [["0000", "0001"], ["0001", "0000"]]


def test_replacing_and_deleting_items_does_not_grow_the_gallery(tmp_path, method):
    def measure_size():
        return sum(path.stat().st_size for path in (tmp_path / "g").rglob("*"))

    # With smaller vectors, the fixed size of the tables would hide a leak.
    items = make_embeddings(make_clustered_vectors(1000, dimension=128))
    gallery = rj.index(items, tmp_path / "g", method=method)
    initial_size = measure_size()
    for seed, prefix in enumerate(["", "a", "b"], start=1):
        if prefix:  # Otherwise the ids are the same, and the items are replaced.
            gallery.delete(items.ids)
        vectors = make_clustered_vectors(1000, dimension=128, seed=seed)
        items = make_embeddings(vectors, prefix=prefix)
        gallery.add(items)
    assert len(gallery) == 1000
    assert open_database(tmp_path / "g").read_state().next_row == 1000
    assert measure_size() < 1.3 * initial_size


def test_adding_one_item_takes_the_same_sql_steps_in_a_larger_gallery(tmp_path):
    def count_sql_steps(item_count):
        items = make_embeddings(make_clustered_vectors(item_count, 8))
        gallery = rj.index(items, tmp_path / str(item_count), method="exact")
        new_item = make_embeddings(make_clustered_vectors(1, 8, seed=1), prefix="new")
        gallery.search(new_item)
        steps = []
        for connection in gallery._database._pool._idle_connections:
            connection.set_progress_handler(lambda: steps.append(1), 1)
        gallery.add(new_item)
        assert find_best_id(gallery, new_item) == "new0000"
        return len(steps)

    assert 0 < count_sql_steps(10_000) < 1.1 * count_sql_steps(300)
