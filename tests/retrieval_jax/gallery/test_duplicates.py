import csv
import json

import pytest
from fastapi.testclient import TestClient

import compat_jax
import retrieval_jax as rj
from retrieval_jax.cli.main import main
from tests.examples import make_clustered_vectors, make_embeddings, make_test_image


@pytest.fixture
def image_directory(tmp_path):
    """Twelve images in two classes, each with a smaller JPEG copy."""
    for seed in range(12):
        directory = tmp_path / "photos" / str(seed % 2)
        directory.mkdir(parents=True, exist_ok=True)
        image = make_test_image(192, 128, seed)
        image.save(directory / f"{seed}.png")
        image.resize((120, 80)).save(directory / f"{seed}.jpg", quality=60)
    return tmp_path / "photos"


@pytest.fixture
def vector_gallery(image_directory, tmp_path):
    """A gallery of three images with arbitrary vectors, which needs no encoder."""
    ids = ["0/0.jpg", "0/0.png", "1/1.png"]
    return rj.index(rj.Embeddings(ids, None, make_clustered_vectors(3)), tmp_path / "g")


def test_the_result_and_the_command_name_the_unreadable_images(
    vector_gallery, image_directory, tmp_path, capsys
):
    groups = rj.duplicates(vector_gallery, image_directory)
    assert (groups, groups.unreadable) == ([["0/0.jpg", "0/0.png"]], {})
    (image_directory / "0/0.jpg").write_bytes(b"corrupt")
    (image_directory / "1/1.png").unlink()
    groups = rj.duplicates(vector_gallery, image_directory)
    assert (groups, list(groups.unreadable)) == ([], ["0/0.jpg", "1/1.png"])

    flags = [f"--gallery={tmp_path}/g", f"--data={image_directory}", f"--json={tmp_path}/d.json"]
    main(["duplicates", *flags])
    assert "incomplete: 2 of the images could not be read" in capsys.readouterr().out
    assert json.loads((tmp_path / "d.json").read_text())["unreadable"] == groups.unreadable

    (image_directory / "0/0.png").write_bytes(b"corrupt")
    with pytest.raises(rj.UserError, match=r"cannot be read.*--data"):
        rj.duplicates(vector_gallery, image_directory)


def test_the_server_reports_unreadable_images_and_does_not_cache_that_result(
    image_directory, trained_workdir, tmp_path
):
    rj.index(image_directory, tmp_path / "g", trained_workdir)
    client = TestClient(compat_jax.make_app(tmp_path / "g", page=True))
    (image_directory / "0/0.jpg").rename(tmp_path / "moved.jpg")
    result = client.get("/duplicates").json()
    assert (len(result["groups"]), result["unreadable"]) == (11, ["0/0.jpg"])
    (tmp_path / "moved.jpg").rename(image_directory / "0/0.jpg")
    result = client.get("/duplicates").json()
    assert (len(result["groups"]), result["unreadable"]) == (12, [])


def test_resized_and_reencoded_images_are_grouped_and_a_grayscale_one_is_not(
    image_directory, trained_workdir, tmp_path
):
    make_test_image(192, 128, 0).convert("L").save(image_directory / "0/gray.png")
    gallery = rj.index(image_directory, tmp_path / "g", trained_workdir)
    gallery.add((image_directory / "1/3.png").read_bytes(), id="upload")
    main(["duplicates", f"--gallery={tmp_path}/g", f"--json={tmp_path}/d.json"])
    first, *others = json.loads((tmp_path / "d.json").read_text())["groups"]
    assert first == ["1/3.jpg", "1/3.png", "upload"]
    assert others == sorted([f"{n % 2}/{n}.jpg", f"{n % 2}/{n}.png"] for n in range(12) if n != 3)


def test_a_gallery_without_images_is_grouped_by_its_vectors(make_gallery_uri):
    gallery = rj.index(
        make_embeddings(make_clustered_vectors(9)[[0, 1, 2, 1, 3, 1, 3]]), make_gallery_uri("g")
    )
    gallery.delete("0000")
    assert rj.duplicates(make_gallery_uri("g"), min_score=0.99) == [
        ["0001", "0003", "0005"],
        ["0004", "0006"],
    ]
    with pytest.raises(rj.UserError, match="--min-score"):
        rj.duplicates(gallery)


def test_split_puts_near_duplicates_in_the_same_subset(image_directory, tmp_path):
    rj.split(image_directory, tmp_path / "lists")
    for file in (tmp_path / "lists").iterdir():
        ids = [row["id"] for row in csv.DictReader(file.read_text().splitlines())]
        assert len(ids) == 2 * len({item.partition(".")[0] for item in ids}) > 0
