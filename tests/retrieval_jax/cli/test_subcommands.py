"""The built-in subcommands, run on a small directory of images."""

import json
from pathlib import Path

import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from tests.examples import run_python


def run_command(command):
    main(command.split())


def read_json(path):
    return json.loads(Path(path).read_text())


def test_each_subcommand_reads_the_output_of_the_previous_one(
    shapes_directory, trained_workdir, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    model_flag = f"--model={trained_workdir}"
    query_path = shapes_directory / "red/00.png"
    run_command(f"prepare --data={shapes_directory} --out=packed --short-side=24 --shard-size=20")
    run_command(f"embed {model_flag} --data=packed --out=e.parquet")
    run_command("index --data=e.parquet --out=gallery")
    run_command(f"search --gallery=gallery {model_flag} --queries={query_path} --k=3")
    assert capsys.readouterr().out.count("(red)") == 3

    run_command("search --gallery=e.parquet --queries=e.parquet --k=2 --json=out.json")
    matches_by_query = read_json("out.json")["matches"]
    assert [len(matches) for matches in matches_by_query.values()] == [2] * 48
    assert all(matches[0]["id"] == query_id for query_id, matches in matches_by_query.items())

    metrics = []
    inputs = [("packed", "e.parquet"), ("e.parquet", "e.parquet"), ("gallery", "packed")]
    for gallery, queries in inputs:  # None of these resizes the images whole.
        run_command(
            f"evaluate {model_flag} --gallery={gallery} --queries={queries} --k 3 --json=out.json"
        )
        metrics.append(read_json("out.json"))
    assert metrics[0] == metrics[1] == metrics[2]
    assert metrics[0]["recall@1"] == metrics[0]["recall@3"] == metrics[0]["knn_accuracy"] == 1

    run_command(f"add --gallery=gallery {model_flag} --data={query_path} --id=new --label=blue")
    run_command("delete --gallery=gallery --ids red/00.png red/01.png")
    assert len(rj.Gallery("gallery")) == 47
    assert rj.Gallery("gallery").item("new").label == "blue"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("embed --model=nowhere --data={images} --out=e.parquet", "nowhere does not exist"),
        ("embed --model={images} --data={images} --out=e.parquet", "no checkpoint"),
        ("embed --model={model} --data={images} --out=e.npy", "must end in .parquet"),
        ("index --data={images} --model={model} --out=g --method=scann", "ScaNN"),
        ("index --data=missing.parquet --out=g", "does not exist"),
        ("search --gallery={images} --queries={images}", "name a model"),
        ("evaluate --gallery={images} --queries={images} --json=/dev/null", "another name"),
        (
            "evaluate --gallery={images} --queries={images} --json={images}/red/00.png",
            "another name",
        ),
        ("evaluate --model={model} --gallery={images}/red --queries={images}", "shares a label"),
    ],
)
def test_user_error_exits_with_one_line_and_writes_nothing(
    shapes_directory, trained_workdir, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run_command(command.format(images=shapes_directory, model=trained_workdir))
    assert not list(tmp_path.iterdir())


def test_repeated_search_imports_neither_training_libraries_nor_other_packages(
    shapes_directory, trained_workdir, tmp_path
):
    rj.index(shapes_directory, tmp_path, trained_workdir)
    flags = [f"--gallery={tmp_path}", f"--queries={shapes_directory}/red"]
    command = ["-m", "retrieval_jax", "search", *flags]
    first_lines = run_python(*command).splitlines()
    second_lines = run_python("-X", "importtime", *command).splitlines()

    import_lines = [line for line in second_lines if line.startswith("import time")]
    imported_packages = {line.split()[-1].split(".")[0] for line in import_lines}
    assert "jax" in imported_packages
    assert not imported_packages & {"flax", "grain", "orbax", "optax", "ml_collections"}
    assert not imported_packages & {"moco_jax", "landmark_jax", "compat_jax", "retrieval_demo"}
    assert [line for line in second_lines if not line.startswith("import time")] == first_lines


def test_index_without_a_model_uses_and_logs_the_default_model(
    shapes_directory, trained_workdir, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("retrieval_jax.gallery.creation.DEFAULT_MODEL", str(trained_workdir))
    main(["index", f"--data={shapes_directory}", f"--out={tmp_path}/gallery"])
    assert f"the default is used: {trained_workdir}" in capsys.readouterr().err
    assert rj.Gallery(tmp_path / "gallery").encoder == rj.load_encoder(trained_workdir).identity
