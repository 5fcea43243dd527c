import json
import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFile

import retrieval_jax as rj
from retrieval_jax.data.images import decode_image
from retrieval_jax.data.readers.revisited import open_revisited_benchmark
from retrieval_jax.evaluation.metrics import compute_trapezoid_average_precision
from retrieval_jax.evaluation.revisited import score_rankings
from tests.examples import compute_absolute_difference, encode_image, make_test_image


def test_metrics_equal_those_of_the_official_evaluator(shared_directory):
    reference = json.loads((shared_directory / "reference/revisited_protocol.json").read_text())
    results = score_rankings(reference["ranks"], reference["gnd"])
    for protocol, expected in reference["expected"].items():
        actual = [results[protocol][key] for key in ("map", "mp@1", "mp@5", "mp@10")]
        assert actual == pytest.approx([expected["map"], *expected["mp_at_1_5_10"]], abs=1e-12)


def test_each_protocol_ignores_its_categories_in_a_worked_example():
    assert compute_trapezoid_average_precision(np.array([1]), 1) == 0.25
    results = score_rankings([[7, 2, 9, 1]], [{"easy": [1], "hard": [2], "junk": [7]}])
    maps = [results[protocol]["map"] for protocol in ("easy", "medium", "hard")]
    assert maps == pytest.approx([0.25, (1 + (1 / 2 + 2 / 3) / 2) / 2, 1])


@pytest.mark.parametrize("protocol", [2, 4])
def test_queries_are_cropped_to_their_box(shapes_directory, trained_workdir, tmp_path, protocol):
    (tmp_path / "jpg").mkdir()
    names = [f"{color}{i}" for color in ("red", "blue") for i in range(3)]
    for name in names:
        shutil.copy(shapes_directory / f"{name[:-1]}/0{name[-1]}.png", tmp_path / f"jpg/{name}.jpg")
    query = Image.open(shapes_directory / "red/09.png").resize((200, 200))
    query.paste(Image.open(shapes_directory / "blue/09.png"), (10, 150))
    query.save(tmp_path / "jpg/q.jpg")
    ground_truth = {
        "easy": [3, 4],
        "hard": np.array([5]),
        "junk": [],
        "bbx": np.array([10, 150, 50.2, 182]),
    }
    content = {"imlist": names, "qimlist": ["q"], "gnd": [ground_truth]}
    (tmp_path / "gnd_roxford5k.pkl").write_bytes(pickle.dumps(content, protocol))
    results = rj.evaluate_benchmark(tmp_path, trained_workdir, per_query=True)
    assert [result["hit_ranks"] for result in results["per_query"]] == [[1, 2, 3]]
    assert results["map@100"] == results["easy"]["map"] == results["hard"]["map"] == 1
    assert len(rj.open_source(tmp_path)) == 6  # Queries are not in the gallery.


def test_the_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "jpg").mkdir()
    (tmp_path / "gnd_rparis6k.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(rj.UserError, match=r"would run posix\.mkdir"):
        rj.open_source(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_jpeg_is_decoded_as_by_the_official_loader(tmp_path, monkeypatch):
    (tmp_path / "jpg").mkdir()
    (tmp_path / "jpg/a.jpg").write_bytes(encode_image(make_test_image(), "JPEG")[:-400])
    ground_truth = {"easy": [0], "hard": [], "junk": [], "bbx": [0, 0, 96, 64]}
    content = {"imlist": ["a"], "qimlist": ["a"], "gnd": [ground_truth]}
    (tmp_path / "gnd_rparis6k.pkl").write_bytes(pickle.dumps(content))
    benchmark = open_revisited_benchmark(tmp_path)
    decoded = [decode_image(source[0].data) for source in (benchmark.gallery, benchmark.queries)]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert compute_absolute_difference(decoded, Image.open(tmp_path / "jpg/a.jpg")).max() == 0
