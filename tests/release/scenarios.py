"""What a user does with stored artifacts, using public names only.

Each scenario runs in a directory that holds a copy of the artifacts, and returns JSON values.
write_artifacts.py records what a release returns, and test_artifacts.py compares with that.
"""

import json
import pickle
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from fastapi.testclient import TestClient
from PIL import Image

import compat_jax
import landmark_jax
import moco_jax
import retrieval_jax as rj

QUERY_IDS = ["0/00.png", "5/07.png", "11/39.png"]
QUERY_IMAGE = "images/3/03.png"
TINY_VIT = {
    "model.name": "vit_small",
    "model.image_size": 8,
    "model.crop_fraction": 1.0,
    "model.patch_size": 4,
    "model.width": 16,
    "model.depth": 1,
    "model.heads": 2,
}
_SHORT_RUN = {
    "batch_size": 32,
    "total_steps": 4,
    "log_every_steps": 2,
    "checkpoint_every_steps": 2,
    "precision": "float32",
    "optimizer.warmup_steps": 1,
}
_TRANSFER = {"init": "old", "data.source": "train.csv", "data.validation": "queries.csv"}
# For each workdir under runs/: the training function, the preset, and overrides.
TRAINING_RUNS = {
    "moco": (
        moco_jax.train,
        "moco_small",
        {**TINY_VIT, "data.source": "images", "moco.hidden_width": 16, "moco.output_width": 8},
    ),
    "probe": (moco_jax.linear_probe, "probe_small", {**_TRANSFER, "model.image_size": 8}),
    "finetune": (moco_jax.fine_tune, "finetune_small", {**_TRANSFER, "model.image_size": 8}),
    "landmark": (
        landmark_jax.train,
        "adapt",
        {
            "init": "old",
            "data.source": "packed",
            "eval.gallery": "train.csv",
            "eval.queries": "queries.csv",
            "stages.1_layer.min_steps": None,
            "stages.2_blocks.min_steps": None,
            "stages.2_blocks.blocks": 1,
        },
    ),
    "compat": (
        compat_jax.train,
        "compat_small",
        {"old_model": "old", "data.source": "train.csv", "compat.loss": "ract"}
        | {"head.width": 8, "model.image_size": 8},
    ),
}
_LAST_STAGES = {"landmark": "2_blocks", "compat": "1_all"}


def run_module(module, *arguments):
    """Runs `python -m module` in this process."""
    with mock.patch.object(sys, "argv", [module, *arguments]):
        runpy.run_module(module, run_name="__main__")


def read_json_output(module, *arguments):
    run_module(module, *arguments, "--json=output.json")
    return json.loads(Path("output.json").read_text())


def run_training(name, overrides=None):
    train, preset, run_overrides = TRAINING_RUNS[name]
    config = rj.load_config(preset, _SHORT_RUN | run_overrides | (overrides or {}))
    return train(config, f"runs/{name}")


def embed_query(model):
    return rj.embed(QUERY_IMAGE, model, precision="float32").vectors[0].tolist()


def search_scores(gallery):
    """Returns scores without ids, whose order rounding could change after an adapter is fitted."""
    return rj.Gallery(gallery).nearest("queries.csv", k=5, precision="float32").scores.tolist()


def resume_training(name):
    result = run_training(name)
    rows = [row for row in rj.read_metrics(f"runs/{name}") if "loss" in row]
    output = {
        "steps": [row["step"] for row in rows],
        "losses": [row["loss"] for row in rows],
        "metrics": dict.fromkeys(key for row in rows for key in row),
    }
    if isinstance(result, dict):
        return output | {"results": json.loads(Path("runs", name, "results.json").read_text())}
    if name in _LAST_STAGES:
        table = rj.stage_table(f"runs/{name}")
        columns = ("stage", "held_out/map@100", "held_out/new_class_map@100", "eval/map@100")
        output["stages"] = [{key: row[key] for key in columns if key in row} for row in table]
        output["last_stage_embedding"] = embed_query(f"runs/{name}/stages/{_LAST_STAGES[name]}")
    return output | {"embedding": embed_query(f"runs/{name}")}


def load_models():
    models = ["old", "new", "new-timm", "new.onnx", "runs/moco", "momentum:runs/moco"]
    return {model: embed_query(model) for model in [*models, "ensemble:old,0.5*new"]}


def evaluate_embeddings():
    both_sides = ["--gallery=old.parquet", "--queries=old.parquet", "--wanted-precision=0.3"]
    packed = rj.embed("packed", "old", precision="float32")
    return {
        "plain": read_json_output("retrieval_jax", "evaluate", *both_sides),
        "expanded": rj.evaluate("old.parquet", "old.parquet", expand=3, rerank=True),
        "packed": rj.evaluate("old.parquet", packed, ks=[3], method="exact", metric="cosine"),
    }


def use_gallery():
    flags = ["--gallery=gallery", "--precision=float32", "--k=3"]
    gallery = rj.Gallery("gallery")
    filtered = gallery.search(ids=QUERY_IDS, k=3, where=["brand=acme", "price<200"], rerank=True)
    # The ONNX export has its own fingerprint, and may search the gallery of its original.
    rj.index("images", "new-gallery", "new", precision="float32")
    (onnx_matches,) = rj.Gallery("new-gallery").search(QUERY_IMAGE, "new.onnx", k=2)
    output = {
        "search": read_json_output("retrieval_jax", "search", *flags, f"--queries={QUERY_IMAGE}"),
        "filtered": [[[m.id, m.label, m.score, m.fields] for m in row] for row in filtered],
        "onnx": [match.id for match in onnx_matches],
        "duplicates": read_json_output("retrieval_jax", "duplicates", flags[0], "--data=images"),
        "status": read_json_output("compat_jax.refresh", "status", flags[0]),
    }
    gallery.add(QUERY_IMAGE, id="copy", label="3", fields={"price": 1}, precision="float32")
    gallery.delete(QUERY_IDS)
    gallery.reindex(method="exact")
    item = gallery.item("copy")
    return output | {
        "item": [item.id, item.label, item.fields],
        "item_count": len(gallery.items()),
        "acme_count": len(gallery.items("brand=acme")),
        "scores": search_scores("gallery"),
    }


def serve_gallery():
    app = compat_jax.make_app("gallery", token="0123456789abcdef", page=True, precision="float32")
    authorization = {"Authorization": "Bearer 0123456789abcdef"}
    image = Path(QUERY_IMAGE).read_bytes()
    with TestClient(app, headers=authorization) as client:
        search = "/search?k=2&where=brand%3Dacme&min_score=-1&rerank=false"
        responses = {
            "search": client.post(search, content=image),
            "search_by_id": client.post("/search?k=2", json={"id": QUERY_IDS[0]}),
            "search_by_vector": client.post("/search?k=2", json={"vector": [1, 0] * 4}),
            "put": client.put("/items/copy?label=bag&field=price=20", content=image),
            "get": client.get("/items/copy"),
            "delete": client.delete("/items/copy"),
            "list": client.get("/items?where=brand%3Dacme&offset=1&limit=2"),
            "status": client.get("/status"),
            "health": client.get("/health"),
        }
        paths = ["/", "/metrics", "/openapi.json", "/picture?id=upload"]
        status_codes = {path: client.get(path).status_code for path in paths}
    return {name: response.json() for name, response in responses.items()} | status_codes


def finish_refresh(gallery):
    """Resumes in three calls, and records what is served before and after each."""
    statuses = [compat_jax.refresh_status(gallery)]
    scores = [search_scores(gallery)]
    for max_items in (0, 150, None):
        status = compat_jax.run_refresh(
            gallery, data="images", max_items=max_items, precision="float32"
        )
        statuses.append(status)
        scores.append(search_scores(gallery))
    compat_jax.finish(gallery)
    statuses.append(compat_jax.refresh_status(gallery))
    scores.append(search_scores(gallery))
    return {"statuses": statuses, "scores": scores}


def roll_back_refresh():
    compat_jax.rollback("after-switch")
    status = compat_jax.refresh_status("after-switch")
    return {"status": status, "scores": search_scores("after-switch")}


def simulate_refresh():
    models = ["--old=old", "--new=new", "--precision=float32"]
    data = ["--gallery=packed", "--queries=queries.csv"]
    # The default order is greedy, so rounding on another CPU could change it.
    options = ["--points=5", "--orders=random", "--force", "--wanted-precision=0.3"]
    return read_json_output("compat_jax.refresh", "simulate", *models, *data, *options)


def _write_jpegs(directory, image_count):
    directory.mkdir(parents=True)
    for index in range(image_count):
        image = Image.open(f"images/{index % 3}/{index:02d}.png")
        image.resize((16, 16)).save(directory / f"{index:016x}.jpg", quality=100, subsampling=0)
    return [f"{index:016x}" for index in range(image_count)]


def evaluate_benchmarks():
    ids = _write_jpegs(Path("gldv2/index"), 9)
    _write_jpegs(Path("gldv2/test"), 2)
    Path("gldv2/index.csv").write_text("\n".join(["id", *ids, "f" * 16]))
    Path("gldv2/test.csv").write_text("\n".join(["id", *ids[:2]]))
    solution = Path("gldv2/retrieval_solution_v2.1.csv")
    solution.write_text(f"id,images,Usage\n{ids[0]},{ids[3]},Public\n{ids[1]},{ids[4]},Private\n")
    _write_jpegs(Path("oxford/jpg"), 9)
    query = {"bbx": [0, 0, 16, 16], "easy": [3], "hard": [6], "junk": [0]}
    ground_truth = {"imlist": ids, "qimlist": ids[:1], "gnd": [query]}
    Path("oxford/gnd_roxford5k.pkl").write_bytes(pickle.dumps(ground_truth))
    options = {"predictions_out": "predictions.csv", "precision": "float32"}
    return {
        "gldv2": rj.evaluate_benchmark("partial:gldv2", "new", **options),
        "predictions": rj.evaluate_predictions("predictions.csv", solution),
        "oxford": rj.evaluate_benchmark("oxford", "new", precision="float32"),
    }


SCENARIOS = {
    "models": load_models,
    "embeddings": evaluate_embeddings,
    "benchmarks": evaluate_benchmarks,
    "gallery": use_gallery,
    "server": serve_gallery,
    "refresh_before_switch": partial(finish_refresh, "before-switch"),
    "refresh_after_switch": partial(finish_refresh, "after-switch"),
    "rollback": roll_back_refresh,
    "simulation": simulate_refresh,
    **{f"{name}_run": partial(resume_training, name) for name in TRAINING_RUNS},
}
