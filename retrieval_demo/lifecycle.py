"""The lifecycle of a tiny retrieval model: pre-train, fine-tune, index, search and upgrade."""

import hashlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import compat_jax
import landmark_jax
import moco_jax
import retrieval_jax as rj
from retrieval_demo.configs import DemoConfigs
from retrieval_demo.digits import write_digits
from retrieval_jax.base.formats import RESULTS
from retrieval_jax.base.paths import PathLike, to_local_path, write_json
from retrieval_jax.cli.console import escape_control_characters, print_table
from retrieval_jax.training.logs import START_STAGE

_EXAMPLE_QUERY_COUNT = 5


def run_demo(workdir: PathLike, image_directory: str | None, steps_per_stage: int) -> None:
    """Runs or resumes the demo on `image_directory`, or on MNIST digits if that is None."""
    root_directory = to_local_path(workdir)
    source = rj.open_source(image_directory or write_digits(root_directory / "digits"))
    # The same images and step count resume a run. Any others get a new directory.
    run_key = repr([source.fingerprint, str(Path(source.name).resolve()), steps_per_stage])
    output_directory = root_directory / hashlib.sha256(run_key.encode()).hexdigest()[:6]
    split_directory = output_directory / "lists"
    if not split_directory.exists():
        rj.split(source, split_directory)
    configs = DemoConfigs(split_directory, steps_per_stage, flip=bool(image_directory))
    _run_lifecycle(configs, output_directory)


def _run_lifecycle(configs: DemoConfigs, output_directory: Path) -> None:
    pretrained_workdir = output_directory / "pretrained"
    old_workdir = output_directory / "tuned"
    new_workdir = output_directory / "upgraded"
    gallery_directory = output_directory / "gallery"
    gallery_manifest = configs.split_directory / "gallery.csv"
    query_manifest = configs.split_directory / "queries.csv"

    _print_heading("1. Pre-train a ViT without labels")
    moco_jax.train(configs.make_pretraining_config(), pretrained_workdir)

    _print_heading("2. Fine-tune it on the labels, in stages")
    landmark_jax.train(configs.make_finetuning_config(pretrained_workdir), old_workdir)

    _print_heading("3. Index the gallery, and search it")
    if gallery_directory.exists():
        gallery = rj.Gallery(gallery_directory)
    else:
        gallery = rj.index(gallery_manifest, gallery_directory, old_workdir)
    _print_example_searches(gallery, query_manifest)

    _print_heading("4. Train a new encoder, and refresh the gallery while it is searched")
    new_encoder = compat_jax.train(configs.make_upgrade_config(old_workdir), new_workdir)
    simulation = compat_jax.simulate(
        old_workdir, new_workdir, gallery_manifest, query_manifest, orders=["informative"], points=6
    )
    write_json(new_workdir / "simulation.json", RESULTS, simulation)
    if gallery.encoder.fingerprint != new_encoder.identity.fingerprint:
        _refresh_gallery(gallery, gallery_directory, new_workdir, query_manifest)

    _print_heading("5. Results, on images that no model was trained on")
    workdirs = [pretrained_workdir, old_workdir, new_workdir]
    print_table(_collect_evaluation_rows(workdirs))
    print()
    curve_columns = ("fraction", "map@100", "nfr@1")
    print_table([{name: point[name] for name in curve_columns} for point in simulation["curve"]])
    report_path = output_directory / "report.html"
    rj.report(workdirs, report_path)

    # `retrieval-jax` is not on the PATH unless the virtual environment is activated.
    program = [sys.executable, "-m", "retrieval_jax"]
    serve_command = shlex.join([*program, "serve", f"--gallery={gallery_directory}", "--page"])
    print(f"\nOpen {report_path} in a browser. To search the gallery in one, run")
    print(f"  {serve_command}\nand open http://127.0.0.1:8000")


def _refresh_gallery(
    gallery: "rj.Gallery", gallery_directory: Path, new_workdir: Path, query_manifest: Path
) -> None:
    """Refreshes the gallery in two halves, and searches it in between."""
    try:
        compat_jax.run_refresh(gallery_directory, new_workdir, max_items=len(gallery) // 2)
    except rj.UserError as error:  # With few images, the new encoder may fail the quality gate.
        print(f"The gallery keeps its encoder. {error}")
        return
    print("Half of the gallery is refreshed:")
    _print_example_searches(gallery, query_manifest)
    compat_jax.run_refresh(gallery_directory, new_workdir)
    compat_jax.finish(gallery_directory)


def _collect_evaluation_rows(workdirs: Sequence[Path]) -> list[dict[str, Any]]:
    table = []
    for workdir in workdirs:
        for row in rj.read_metrics(workdir):
            # The start stage evaluates the previous run's encoder, which already has a row.
            if "eval/map@100" not in row or row.get("stage") == START_STAGE:
                continue
            name = f"{workdir.name} {row.get('stage', '')}" if row["step"] else "untrained"
            table.append(
                {"model": name, "map@100": row["eval/map@100"], "recall@1": row["eval/recall@1"]}
            )
    return table


def _print_example_searches(gallery: "rj.Gallery", query_manifest: Path) -> None:
    """Prints the labels of the top matches for a few evenly spaced queries."""
    nearest = gallery.nearest(query_manifest, k=5)
    results = list(zip(nearest.queries.ids, nearest.matches(), strict=True))
    stride = max(1, len(results) // _EXAMPLE_QUERY_COUNT)
    for query_id, matches in results[::stride][:_EXAMPLE_QUERY_COUNT]:
        labels = ", ".join(match.label or "" for match in matches)
        print(escape_control_characters(f"  {query_id} finds {labels}"))


def _print_heading(text: str) -> None:
    print(f"\n{text}\n{'-' * len(text)}", flush=True)
