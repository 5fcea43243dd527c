"""Which images and encoders a refresh reads after the gallery has been changed or moved."""

import shutil

import numpy as np
import pytest
from PIL import Image

import compat_jax
import retrieval_jax as rj
from tests.legacy_galleries import execute_sql


@pytest.fixture(scope="module")
def permuted_images(scenario, tmp_path_factory):
    """The gallery's file names, each with the contents of another image."""
    directory = shutil.copytree(scenario.images, tmp_path_factory.mktemp("permuted") / "images")
    files = sorted(directory.glob("*/*.png"))
    contents = [file.read_bytes() for file in reversed(files)]
    for file, data in zip(files, contents, strict=True):
        file.write_bytes(data)
    return directory


def get_vector(embeddings, item_id):
    return embeddings.vectors[embeddings.ids.index(item_id)]


def test_an_added_or_replaced_item_is_refreshed_from_its_own_image(scenario, gallery_directory):
    gallery = rj.Gallery(gallery_directory)
    gallery.add(scenario.queries, replace=True)  # They have the ids of 48 other images.
    gallery.add(rj.Embeddings(["0/00.png"], None, np.ones((1, 16)), gallery.encoder))
    status = compat_jax.run_refresh(gallery_directory, scenario.adapter_model, force=True)
    assert list(status["unreadable"]) == ["0/00.png"]  # The indexed image is not this item's.
    compat_jax.finish(gallery_directory)
    expected = get_vector(rj.embed(scenario.queries, scenario.adapter_model), "3/01.png")
    np.testing.assert_allclose(get_vector(gallery.embeddings(), "3/01.png"), expected, atol=0.02)
    assert list(compat_jax.refresh_status(gallery_directory)["unreadable"]) == ["0/00.png"]
    gallery.add(scenario.queries, replace=True)
    assert "unreadable" not in compat_jax.refresh_status(gallery_directory)


def test_a_refresh_without_the_old_encoder_stores_only_an_accepted_source(
    scenario, old_embeddings, tmp_path
):
    directory = tmp_path / "gallery"
    new_model = scenario.adapter_model
    gallery = rj.index(old_embeddings, directory)
    status = compat_jax.run_refresh(directory, new_model, scenario.images, force=True, max_items=5)
    assert status["strategy"] == "bridge"
    with pytest.raises(rj.UserError, match=r"is missing \d+ of the gallery's 360 items"):
        compat_jax.run_refresh(directory, new_model, scenario.queries, allow_changed_images=True)
    assert compat_jax.run_refresh(directory, new_model)["refreshed"] == 360
    gallery.add(scenario.queries / "0/00.png")
    with pytest.raises(rj.UserError, match="1 items have only the new"):
        gallery.embeddings()


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_resumed_refresh_rejects_other_images_under_the_same_ids(
    scenario, gallery_directory, permuted_images, has_digests
):
    compat_jax.run_refresh(gallery_directory, scenario.adapter_model, max_items=250, force=True)
    if not has_digests:  # As in a gallery from before version 3.
        execute_sql(gallery_directory, "DELETE FROM digests")
    with pytest.raises(rj.UserError, match="not those that were indexed"):
        compat_jax.run_refresh(gallery_directory, scenario.adapter_model, permuted_images)
    assert compat_jax.refresh_status(gallery_directory)["refreshed"] == 250
    assert compat_jax.run_refresh(gallery_directory)["refreshed"] == 360


def test_a_changed_image_is_skipped_until_changes_are_allowed(scenario, image_directory, tmp_path):
    directory = tmp_path / "gallery"
    rj.index(image_directory, directory, scenario.old_model)
    Image.open(image_directory / "3/07.png").save(image_directory / "3/07.png", "BMP")
    status = compat_jax.run_refresh(directory, scenario.adapter_model)
    assert list(status["unreadable"]) == ["3/07.png"]
    assert "indexed" in status["unreadable"]["3/07.png"]
    assert compat_jax.run_refresh(directory, force=True)["refreshed"] == 359
    assert compat_jax.run_refresh(directory, allow_changed_images=True)["refreshed"] == 360


def test_a_missing_file_does_not_affect_the_other_items_of_its_manifest(
    scenario, gallery_directory, tmp_path
):
    images = shutil.copytree(scenario.queries / "0", tmp_path / "images")
    (images / "manifest.csv").write_text("path,id\n00.png,a\n01.png,b\n02.png,c\n")
    gallery = rj.Gallery(gallery_directory)
    gallery.add(images / "manifest.csv")
    gallery.add(images / "03.png", id="named")
    gallery.add((scenario.queries / "5/00.png").read_bytes(), id="uploaded")
    (images / "01.png").unlink()
    status = compat_jax.run_refresh(gallery_directory, scenario.adapter_model, force=True)
    assert status["refreshed"] == 364
    assert list(status["unreadable"]) == ["b"]
    compat_jax.finish(gallery_directory)
    for item_id, file_name in {"named": "0/03.png", "uploaded": "5/00.png"}.items():
        assert gallery.search(scenario.queries / file_name)[0][0].id == item_id


def test_every_item_may_be_deleted_during_a_refresh(scenario, old_embeddings, tmp_path):
    directory = tmp_path / "gallery"
    query = scenario.queries / "0/00.png"
    gallery = rj.index(scenario.images, directory, scenario.old_model, method="faiss")
    compat_jax.run_refresh(directory, scenario.adapter_model, max_items=100, force=True)
    gallery.delete(old_embeddings.ids)
    assert gallery.search(query) == [[]]
    assert compat_jax.run_refresh(directory, scenario.adapter_model)["state"] == "ready to finish"
    compat_jax.finish(directory)
    gallery.add(scenario.queries)
    assert gallery.search(query)[0][0].id == "0/00.png"


def test_a_few_refreshed_items_suffice_to_detect_other_images(
    scenario, old_embeddings, permuted_images, tmp_path, monkeypatch
):
    monkeypatch.setattr("compat_jax.refresh.image_checks._SAMPLE_SIZE", 4)
    directory = tmp_path / "gallery"
    without_digests = rj.Embeddings(
        old_embeddings.ids, None, old_embeddings.vectors, old_embeddings.encoder
    )
    rj.index(without_digests, directory)
    compat_jax.run_refresh(
        directory, scenario.adapter_model, scenario.images, max_items=0, force=True
    )
    with pytest.raises(rj.UserError, match="not those that were indexed"):
        compat_jax.run_refresh(directory, data=permuted_images)


def test_a_rollback_discards_the_digests_of_changed_images(
    scenario, gallery_directory, permuted_images
):
    new_model = scenario.adapter_model
    compat_jax.run_refresh(
        gallery_directory, new_model, permuted_images, force=True, allow_changed_images=True
    )
    compat_jax.rollback(gallery_directory)
    assert compat_jax.run_refresh(gallery_directory, new_model, scenario.images)["refreshed"] == 360


def test_an_item_with_the_vector_of_another_image_does_not_revert_to_its_old_image(
    scenario, gallery_directory
):
    other_item = rj.embed(scenario.queries, scenario.old_model).select_rows(np.array([0]))
    rj.Gallery(gallery_directory).add(other_item, replace=True)
    status = compat_jax.run_refresh(
        gallery_directory, scenario.adapter_model, force=True, allow_changed_images=True
    )
    assert list(status["unreadable"]) == ["0/00.png"]


@pytest.mark.parametrize("has_digests", [True, False])
def test_adding_the_vectors_of_existing_items_keeps_their_images(
    scenario, gallery_directory, tmp_path, has_digests
):
    gallery = rj.Gallery(gallery_directory)
    gallery.add((scenario.queries / "0/00.png").read_bytes(), id="uploaded")
    items = gallery.embeddings()
    digests = items.digests if has_digests else None
    path = tmp_path / "items.parquet"
    rj.Embeddings(items.ids, None, items.vectors, items.encoder, digests=digests).save(path)
    gallery.add(path)
    status = compat_jax.run_refresh(gallery_directory, scenario.adapter_model, force=True)
    assert status["refreshed"] == 361


def test_the_error_for_missing_images_names_items_that_were_added_as_vectors(
    scenario, gallery_directory
):
    items = rj.embed(scenario.queries, scenario.old_model)
    new_ids = [f"new/{item_id}" for item_id in items.ids]
    rj.Gallery(gallery_directory).add(rj.Embeddings(new_ids, None, items.vectors, items.encoder))
    with pytest.raises(rj.UserError, match=r"48 of the gallery's 408 items.* added as vectors"):
        compat_jax.run_refresh(gallery_directory, scenario.adapter_model)


def test_a_restored_image_is_embedded_by_finish_or_by_a_later_run(
    scenario, image_directory, tmp_path
):
    directory = tmp_path / "gallery"
    gallery = rj.index(image_directory, directory, scenario.old_model)
    first_id = "0/00.png"
    second_id = "1/00.png"
    (image_directory / first_id).unlink()
    (image_directory / second_id).unlink()
    compat_jax.run_refresh(directory, scenario.adapter_model, force=True)
    shutil.copy(scenario.images / first_id, image_directory / first_id)
    assert list(compat_jax.finish(directory)) == [second_id]
    shutil.copy(scenario.queries / second_id, image_directory / second_id)  # Another image.
    assert list(compat_jax.run_refresh(directory)["unreadable"]) == [second_id]
    shutil.copy(scenario.images / second_id, image_directory / second_id)
    assert "unreadable" not in compat_jax.run_refresh(directory, scenario.adapter_model)
    expected = rj.embed(scenario.images, scenario.adapter_model).vectors
    np.testing.assert_allclose(gallery.embeddings().vectors, expected, atol=0.02)
