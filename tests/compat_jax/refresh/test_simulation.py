import json

import numpy as np
import pytest

import compat_jax
import retrieval_jax as rj
from compat_jax.embedding_pair import EmbeddingPair
from compat_jax.refresh.evaluation import UpgradeEvaluator
from compat_jax.refresh.uncertainty_order import compute_uncertainties, compute_uncertainty_order
from retrieval_jax.checkpoints.reader import ClassifierWeights
from retrieval_jax.cli.main import main
from retrieval_jax.evaluation.ground_truth import build_label_ground_truth
from retrieval_jax.search.score_fusion import ScoreFusion
from tests.examples import make_embeddings


def test_a_refreshed_irrelevant_item_flips_a_query_until_the_relevant_one_is_refreshed():
    gallery = EmbeddingPair(
        old=make_embeddings([[1, 0], [0, 1]], labels="ab"),
        new=make_embeddings([[0.8, 0.6], [0.96, 0.28]], labels="ab"),
    )
    queries = EmbeddingPair(
        old=make_embeddings([[1, 0]], labels="a", prefix="q"),
        new=make_embeddings([[0.8, 0.6]], labels="a", prefix="q"),
    )
    ground_truth = build_label_ground_truth(gallery.new, queries.new)
    evaluator = UpgradeEvaluator(gallery, queries, ground_truth)
    curve = []
    for refreshed_rows in ([], [1], [1, 0]):
        metrics = evaluator.evaluate_fusion(ScoreFusion("direct"), np.array(refreshed_rows))
        curve.append(evaluator.summarize_metrics(metrics))
    assert [point["map@100"] for point in curve] == [1, 0.5, 1]
    assert [point["nfr@1"] for point in curve] == [0, 1, 0]
    assert curve[1]["negative_flips@1"] == 1
    assert curve[1]["old_right@1"] == 1


def test_the_uncertainty_measures_match_their_definitions():
    measures = compute_uncertainties(np.log([[0.5, 0.25, 0.25]]))
    expected = {"least_confidence": 0.5, "margin": 0.75, "entropy": 1.5 * np.log(2)}
    assert {name: float(values[0]) for name, values in measures.items()} == pytest.approx(expected)


@pytest.mark.parametrize("order", ["least_confidence", "margin", "entropy"])
def test_an_uncertainty_order_starts_with_items_near_a_class_boundary(order):
    classifier = ClassifierWeights(["a", "b"], 3 * np.eye(2, dtype=np.float32)[:, None], 5.0)
    chunks = [np.array([[1, 0], [0.6, 0.8]], np.float32), np.array([[0.7, 0.7]], np.float32)]
    assert compute_uncertainty_order(order, 3, chunks, classifier).tolist() == [2, 1, 0]


@pytest.mark.parametrize(("name", "value"), [("points", 1), ("ks", [101]), ("seed", -1)])
def test_an_out_of_range_option_of_simulate_is_reported_by_name(name, value):
    with pytest.raises(rj.UserError, match=f"{name} must be"):
        compat_jax.simulate("old", "new", **{name: value})


def test_the_command_outputs_a_curve_whose_endpoints_match_evaluate(scenario, tmp_path, capsys):
    main(
        [
            "refresh",
            "simulate",
            f"--old={scenario.old_model}",
            f"--new={scenario.adapter_model}",
            f"--gallery={scenario.images}",
            f"--queries={scenario.queries}",
            "--k=5",
            "--points=3",
            f"--json={tmp_path}/results.json",
            f"--plot={tmp_path}/plot.png",
        ]
    )
    results = json.loads((tmp_path / "results.json").read_text())
    old_metrics = rj.evaluate(scenario.images, scenario.queries, scenario.old_model)
    old_map = old_metrics["map@100"]
    new_map = rj.evaluate(scenario.images, scenario.queries, scenario.adapter_model)["map@100"]
    assert results["old_to_old"]["map@100"] == pytest.approx(old_map)
    assert results["curve"][-1]["map@100"] == pytest.approx(new_map)
    assert [point["fraction"] for point in results["curve"]] == [0, 0.5, 1]
    midpoint_gain = (results["curve"][1]["map@100"] - old_map) / (new_map - old_map)
    assert results["area"] == pytest.approx(midpoint_gain / 2 + 1 / 4)
    assert results["strategy"] == "blend"
    assert len(results["curves"]) == 5
    old_correct_count = round(old_metrics["recall@5"] * old_metrics["queries_scored"])
    assert f"of {old_correct_count}" in capsys.readouterr().out

    compat_jax.plot_refresh(results, tmp_path / "plot.png")  # It may overwrite its own plot.
    (tmp_path / "other.png").write_bytes(b"user data")
    with pytest.raises(rj.UserError, match="not a plot"):
        compat_jax.plot_refresh(results, tmp_path / "other.png")


def test_a_rejected_upgrade_is_reported_and_simulated_to_the_end(scenario):
    results = compat_jax.simulate(
        scenario.adapter_model,
        scenario.old_model,
        scenario.images,
        scenario.queries,
        orders=["informative"],
        points=2,
    )
    assert results["refused"]
    assert results["curve"][-1]["map@100"] == results["new_to_new"]["map@100"]


def test_each_generation_upgrades_from_the_previous_one(scenario):
    results = compat_jax.simulate(
        scenario.old_model,
        [scenario.ract_model, scenario.ract_model],
        scenario.images,
        scenario.queries,
        orders=["random"],
        points=2,
    )
    (second_upgrade,) = results["later"]
    assert results["strategy"] == "direct"
    assert second_upgrade["old"] == results["new"]
    assert second_upgrade["old_to_old"]["map@100"] == results["curve"][-1]["map@100"]


def test_the_strategy_direct_rejects_different_dimensions(scenario):
    with pytest.raises(rj.UserError, match="have 16 dimensions"):
        compat_jax.simulate(
            scenario.ract_model,
            scenario.adapter_model,
            scenario.queries,
            scenario.queries,
            strategy="direct",
        )
