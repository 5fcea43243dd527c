import json
import shutil
import tarfile

import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main

SOLUTION = (
    "id,images,Usage\nq1,a b c,Public\nq2,a,Private\nq3,b,Private\nq4,None,Private\nq5,a,Ignored\n"
)


def score_predictions(tmp_path, predictions, solution=SOLUTION):
    (tmp_path / "p.csv").write_text("id,images\n" + predictions)
    (tmp_path / "s.csv").write_text(solution)
    return rj.evaluate_predictions(tmp_path / "p.csv", tmp_path / "s.csv")


def make_image_id(split, color, number):
    return f"{number:02d}{split}{color}e1"  # Each one also reads as a number.


@pytest.fixture
def gldv2_directory(shapes_directory, tmp_path):
    """The shapes as GLDv2, with 4 images per color and split, and one unscored query."""
    root = tmp_path / "gld"
    ids = {}
    for s, split in enumerate(["train", "index", "test"]):
        ids[split] = {make_image_id(s, c, n): (c, n) for c in range(3) for n in range(4)}
        for name, (c, n) in ids[split].items():
            file = root.joinpath(split, *name[:3], f"{name}.jpg")
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(
                shapes_directory / ["red", "green", "blue"][c] / f"{4 * s + n:02d}.png", file
            )
        (root / f"{split}.csv").write_text("\n".join(["id", *ids[split]]))
    train = (f"{name},http://x,{c}" for name, (c, _) in ids["train"].items())
    (root / "train.csv").write_text("\n".join(["id,url,landmark_id", *train]))
    (root / "train_clean.csv").write_text("landmark_id,images\n2,0002e1 0102e1\n0,0300e1\n")
    relevant_ids = [" ".join(make_image_id(1, c, n) for n in range(4)) for c in range(3)]
    solution_rows = [
        f"{name},{relevant_ids[c]},{'Public' if n else 'Private'}"
        for name, (c, n) in ids["test"].items()
    ]
    solution_rows[-1] = "0322e1,None,Ignored"
    (root / "retrieval_solution_v2.1.csv").write_text(
        "\n".join(["id,images,Usage", *solution_rows])
    )
    return root


def read_records(name):
    source = rj.open_source(name)
    return [source[i] for i in range(len(source))]


def test_repeated_missing_and_ignored_queries_score_as_in_a_worked_example(tmp_path):
    results = score_predictions(tmp_path, "q1,a x b \nq2,x x a a\nq4,\nq5,a\n")
    assert results["public"]["map@100"] == pytest.approx(0.5556, abs=1e-4)
    assert results["private"]["map@100"] == pytest.approx((1 / 3 + 0) / 2)
    assert results["map@100"] == pytest.approx((5 / 9 + 1 / 3) / 3)
    assert (results["queries_scored"], results["median_first_hit"], results["mean_first_hit"]) == (
        3,
        3,
        35,
    )


@pytest.mark.parametrize(
    ("predictions", "solution", "message"),
    [
        ("q1,a\nq1,b\n", SOLUTION, "'q1' twice"),
        ("q9,a\n", SOLUTION, "'q9' though"),
        ("q1,a\n", "id,images,Usage\nq1,a,Secret\n", "Public, Private or Ignored"),
        ("q1,a\n", "id,images\nq1,a\n", "columns id, images, Usage"),
    ],
)
def test_invalid_predictions_or_solutions_are_rejected(tmp_path, predictions, solution, message):
    with pytest.raises(rj.UserError, match=message):
        score_predictions(tmp_path, predictions, solution)


def test_the_directory_and_each_manifest_are_sources(gldv2_directory, shapes_directory):
    assert read_records(gldv2_directory)[5] == (
        "0101e1",
        "1",
        (shapes_directory / "green/01.png").read_bytes(),
    )
    clean = [record[:2] for record in read_records(gldv2_directory / "train_clean.csv")]
    assert clean == [("0002e1", "2"), ("0102e1", "2"), ("0300e1", "0")]
    assert read_records(gldv2_directory / "index.csv")[0][:2] == ("0010e1", None)


def test_tars_read_and_pack_as_their_unpacked_files_do(gldv2_directory, tmp_path):
    expected = read_records(gldv2_directory)
    fingerprint = rj.open_source(gldv2_directory).fingerprint
    for number, leaf in enumerate(sorted(gldv2_directory.glob("train/0/?"))):
        with tarfile.open(gldv2_directory / f"train/images_{number:03d}.tar", "w") as archive:
            archive.add(leaf, f"0/{leaf.name}")
    shutil.rmtree(gldv2_directory / "train/0")
    assert rj.open_source(gldv2_directory).fingerprint == fingerprint
    assert read_records(rj.prepare(gldv2_directory, tmp_path / "packed")) == expected


def test_missing_shards_are_counted_and_need_the_partial_prefix(gldv2_directory, trained_workdir):
    shutil.rmtree(gldv2_directory / "index/0/3")
    with pytest.raises(rj.UserError, match=r"3 of the 12 images .* partial:"):
        rj.evaluate_benchmark(gldv2_directory, trained_workdir)
    results = rj.evaluate_benchmark(f"partial:{gldv2_directory}", trained_workdir)
    assert (results["gallery_missing"], results["map@100"]) == (3, 0.75)


def test_written_predictions_score_as_the_model_did(
    gldv2_directory, trained_workdir, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = [
        f"--data={gldv2_directory}",
        f"--model={trained_workdir}",
        "--scales",
        "1",
        "1.5",
        "--expand=2",
    ]
    main(["evaluate", *flags, "--predictions-out=p.csv", "--json=a.json", "--per-query-out=q.csv"])
    solution = f"--solution={gldv2_directory}/retrieval_solution_v2.1.csv"
    main(["evaluate", "--predictions=p.csv", solution, "--json=b.json"])
    direct, from_file = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "ab")
    assert len((tmp_path / "q.csv").read_text().splitlines()) == 1 + direct["queries_scored"]
    assert from_file.items() <= direct.items()
    assert (direct["map@100"], direct["public"]["queries_scored"]) == (1, 8)
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 13
    with pytest.raises(SystemExit, match="holds no predictions"):
        main(["evaluate", *flags, f"--predictions-out={gldv2_directory}/train.csv"])
    with pytest.raises(SystemExit, match="evaluate takes"):
        main(["evaluate", *flags, "--predictions=p.csv"])


@pytest.mark.parametrize(
    "text",
    [
        'id,images\nq1,"a,b,c"\nq2,"a, x"\nq3,b\n',
        "id,images\nq1,\"['a', 'b', 'c']\"\nq2,a;x\nq3,b|x\n",
        "\ufeffMy run\r\n\r\nID;Images\r\n q1 ;a b c\r\n;\r\nq2;a\r\nq3;b;\r\nq4",
        "images\tid\n" + "a b c" + " x" * 100_000 + "\tq1\na\tq2\nb\tq3\n",
    ],
    ids=["commas", "lists", "spreadsheet", "long"],
)
def test_predictions_and_solutions_score_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "p.csv").write_bytes(text.encode())
    (tmp_path / "s.csv").write_text("Solution\n" + SOLUTION.lower().replace(",", ";") + "\n;;\n")
    results = rj.evaluate_predictions(tmp_path / "p.csv", tmp_path / "s.csv")
    assert (results["map@100"], results["private"]["queries_scored"]) == (1, 2)


def test_predictions_without_any_image_of_the_solution_log_a_warning(tmp_path, caplog):
    assert score_predictions(tmp_path, "q1,a.jpg\n")["map@100"] == 0
    assert "look like 'a'" in caplog.text
    with pytest.raises(rj.UserError, match=r"Line 2 .* put quotes"):
        score_predictions(tmp_path, "q1,a,b\n")


def test_a_flat_copy_reads_and_splits_as_the_nested_one_does(gldv2_directory, tmp_path):
    expected = read_records(gldv2_directory)
    sizes = rj.split(gldv2_directory, tmp_path / "nested")
    for file in list(gldv2_directory.glob("train/?/?/?/*.jpg")):
        file.rename(gldv2_directory / "train" / file.name)
    shutil.rmtree(gldv2_directory / "train/0")
    manifest_text = (
        (gldv2_directory / "train.csv")
        .read_text()
        .replace(",", " ;")
        .replace("landmark", "Landmark")
    )
    (gldv2_directory / "train.csv").write_text(f"Export\n{manifest_text}\n;;\n;\n")
    assert read_records(gldv2_directory) == expected
    assert rj.split(gldv2_directory, tmp_path / "flat") == sizes
    assert {*read_records(tmp_path / "flat/train.csv")} < {*expected}


def test_a_stray_quote_in_a_gldv2_manifest_is_rejected(gldv2_directory):
    manifest = gldv2_directory / "train.csv"
    manifest.write_text(manifest.read_text().replace("http://x,1", 'http://x,"1', 1))
    with pytest.raises(rj.UserError, match="check its quotes"):
        rj.open_source(manifest)
