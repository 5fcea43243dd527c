"""The stability monitor: its alerts, its memory bank, and what a run logs."""

import numpy as np
import pytest

import moco_jax
import retrieval_jax as rj
from moco_jax.monitor import alerts, bank
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import TrainState
from tests.examples import make_moco_config

STABLE_METRICS = {
    "loss": 3.0,
    "chance_loss": 4.4,
    "feature_spread": 0.7,
    "output_spread": 1.0,
    "match_accuracy": 0.6,
    "max_gradient.patch_embed": 0.1,
    "max_gradient.blocks.0": 0.2,
}


def detect_alerts(final_rows, metrics_by_step=None, warmup_steps=0):
    """Runs the detector on six stable log rows, then one row per override in `final_rows`."""
    log_rows = [
        STABLE_METRICS | overrides | {"step": 10 * row_number}
        for row_number, overrides in enumerate([{}] * 6 + final_rows, start=1)
    ]
    schedule = Schedule(256, total_steps=1000, warmup_steps=warmup_steps, peak_learning_rate=1e-3)
    return alerts.detect_alerts(metrics_by_step or {}, log_rows, schedule)


def test_stable_run_has_no_alerts():
    metrics_by_step = {69: STABLE_METRICS, 70: STABLE_METRICS}
    assert detect_alerts([{"match_accuracy": 0.57}], metrics_by_step) == []


def test_spike_alert_names_its_step_and_layer():
    spike = {"max_gradient.patch_embed": 4.0}
    (alert,) = detect_alerts([spike], {63: STABLE_METRICS | spike, 70: STABLE_METRICS})
    assert alert.step == 63
    assert "step 63 in patch_embed: 40 times" in alert.message


def test_dip_is_reported_once():
    dip = {"match_accuracy": 0.3}
    (alert,) = detect_alerts([dip])
    assert "fell from 0.600 to 0.300" in alert.message
    assert detect_alerts([dip, dip]) == []


@pytest.mark.parametrize("symptom", [{"feature_spread": 0.001}, {"loss": 4.399}])
def test_collapse_is_reported_once_after_three_rows(symptom):
    alert_counts = [len(detect_alerts([symptom] * row_count)) for row_count in (1, 2, 3, 4)]
    assert alert_counts == [0, 0, 1, 0]


def test_chance_level_loss_during_warmup_is_not_a_collapse():
    assert detect_alerts([{"loss": 4.4}] * 3, warmup_steps=100) == []


def test_knn_excludes_earlier_views_of_the_query_image():
    # Each image is nearest to its earlier view, and second nearest to an image of the other label.
    features = np.array([[1, 0], [1, 0.1], [0, 1], [0.1, 1]], np.float32)
    name_hashes = np.array([[0, 7], [1, 8], [2, 7], [3, 8]], np.int32)
    memory_bank = bank.create_bank(batch_size=4, slot_count=2, dimension=2)
    for step in range(2):
        memory_bank = bank.insert_batch(memory_bank, step, features, name_hashes)
    state = TrainState(np.int32(2), {}, {}, {}, extra={"by_batch": memory_bank})
    assert bank.evaluate_knn(state) == {"knn_accuracy": 0, "queries": 8}


def test_collapsing_run_logs_an_alert(shapes_directory, tmp_path, caplog):
    overrides = {
        "moco.objective": "byol",
        "moco.predictor": False,
        "moco.head_norm": False,
        "moco.momentum": 0,
        "model.depth": 1,
        "optimizer.learning_rate": 0.1,
        "total_steps": 20,
        "checkpoint_every_steps": 100,
    }
    moco_jax.train(make_moco_config(shapes_directory, overrides), tmp_path)
    assert "Collapse by step" in caplog.text
    assert any("Collapse" in row.get("alert", "") for row in rj.read_metrics(tmp_path))


def test_run_logs_the_monitor_metrics(trained_workdir):
    metrics = {key: value for row in rj.read_metrics(trained_workdir) for key, value in row.items()}
    assert metrics["chance_loss"] == pytest.approx(4 * 0.2 * np.log(16))
    assert metrics["max_gradient.blocks.1"] > metrics["max_gradient.patch_embed"] == 0
    assert metrics["monitor/knn_accuracy"] > 0.5
