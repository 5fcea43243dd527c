import itertools
import json
import sys
from types import SimpleNamespace

from benchmarks.interleave import interleave_time_slices
from benchmarks.runner import BenchmarkRunner
from tests.examples import run_python


def make_fake_worker_command(items_per_second):
    result = json.dumps({"items": items_per_second, "seconds": 1, "gib": 0})
    return [sys.executable, "-uc", f"import sys\nfor _ in sys.stdin: print({result!r})"]


def test_comparison_reports_the_ratio_to_the_fastest_peer(tmp_path, capsys):
    runner = BenchmarkRunner(sys.executable, tmp_path, [], round_count=3, case_filters=[])
    peer_commands = {"slow": make_fake_worker_command(1), "fast": make_fake_worker_command(10)}
    runner.compare_throughput("case", make_fake_worker_command(30), peer_commands)
    assert capsys.readouterr().out.split(" | ")[3:5] == ["fast", "**3.00**"]


def test_each_time_slice_is_charged_to_the_command_that_ran(monkeypatch, tmp_path):
    """Each slice takes one tick. The first command can exit only after the second has run."""
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr("benchmarks.interleave.time", clock)
    monkeypatch.setattr("benchmarks.interleave._SLICE_SECONDS", 0.5)
    blocked_command = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.01; done', tmp_path / "done"]
    commands = {"first": blocked_command, "second": ["touch", tmp_path / "done"]}
    ticks = interleave_time_slices(commands)
    assert ticks["first"] > ticks["second"] >= 1


def test_step_benchmarks_need_only_jax_flax_and_optax():
    blocked = "grain pydantic ml_collections pyarrow cv2 PIL cykooz_resizer tqdm scann filelock"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({blocked.split()}))
import benchmarks.__main__
from benchmarks.constants import MOCO_MODELS
from benchmarks.jax_workloads import steps
MOCO_MODELS["tiny"] = MOCO_MODELS["small"]._replace(image_size=8, width=16, depth=1, heads=2)
rounds = [
    steps.make_moco_round("tiny", batch_size=4),
    steps.make_landmark_round("convnet", 16, class_count=5, batch_size=2, compatible=True),
    steps.make_inference_round("convnet", 16, batch_size=3),
]
print("images", *(run_round()[0] for run_round in rounds))
"""
    assert "images 4 2 3" in run_python("-c", code)
