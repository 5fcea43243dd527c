"""`python -m moco_jax.main` and `moco_jax.train`."""

import shutil

import pytest

import moco_jax
import retrieval_jax as rj
from moco_jax.main import main
from tests.examples import make_moco_config, make_moco_flags
from tests.retrieval_jax.encoders.reference_models import save_reference_model


def test_dir_lists_the_public_names_and_each_resolves():
    assert dir(moco_jax) == [
        *("Objective", "default_config", "fine_tune", "finetune_config"),
        *("linear_probe", "probe_config", "train"),
    ]
    assert all(callable(getattr(moco_jax, name)) for name in dir(moco_jax))


def test_workdir_defaults_to_the_config_name(shapes_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # With this bank size, the step is that of `trained_workdir` and shares its compilation.
    overrides = {"batch_size": 256, "monitor.bank_size": 48}
    flags = make_moco_flags(shapes_directory / "red", None, overrides)
    main([flag for flag in flags if not flag.startswith("--workdir")])
    assert "16 images in batches of 16, on 8 cpu" in capsys.readouterr().err
    assert rj.read_metrics("runs/moco_small")[-1]["step"] == 6


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.batchsize=8", "Unknown config key batchsize; did you mean batch_size"),
        ("--config.source=x", "did you mean data.source"),
        ("--config.batch_size=many", "batch_size cannot be 'many'"),
        ("--config.batch_size=12", "does not divide over 8 devices; try --config.batch_size=8"),
        ("--config.moco.temperature=0", "moco.temperature cannot be '0'.*greater than 0"),
        ("--config.optimizer.weight_decay=nan", "weight_decay cannot be"),
        ("--config.optimizer.name=adam", "'adamw', 'lamb', 'lars' or 'sgd'"),
        ("--config.model.name=vit", "choose from vit_small"),
        ("--config.data.source=None", "data.source is not set"),
        ("--config.data.source=nowhere", "nowhere does not exist"),
        ("--config.data.source=.", "holds no images"),
        ("--config.eval.queries=x", "both eval.gallery and eval.queries"),
        ("--config.init=nowhere", "nowhere does not exist"),
        ("--config=vit_x", "neither a config file nor a preset .*vit_b"),
        ("--workdir=s3://bucket/run", "not a local path"),
        ("--workdir=runs\\one", "cannot hold a backslash"),
        ("--config.chunk_size=0", "chunk_size must be 1 or more"),
        ("--config.moco.objective=dino", "choose from moco, simclr"),
        ("--config.moco.prototypes=5", "moco has no use for moco.prototypes"),
        ("--config.model.positions=rope", "'sincos', 'learned' or 'none'"),
        ("--seed=1", "--config.KEY=VALUE"),
    ],
)
def test_invalid_flag_exits_before_compilation(
    shapes_directory, tmp_path, monkeypatch, flag, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retrieval_jax.training.loop.compile_step", None)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        main([*make_moco_flags(shapes_directory, "run"), flag])


def test_unknown_key_in_a_config_file_is_reported_with_a_suggestion(tmp_path):
    config_path = tmp_path / "config.py"
    config_path.write_text(
        "import moco_jax\n"
        "def get_config():\n"
        "    config = moco_jax.default_config()\n"
        "    config.optimizer.wait_decay = 0\n"
        "    return config\n"
    )
    with pytest.raises(SystemExit, match=r"wait_decay.*weight_decay"):
        main([f"--config={config_path}"])


def test_epochs_override_clears_total_steps_and_must_exceed_the_warmup():
    assert rj.load_config("moco_small", {"epochs": 9}).total_steps is None
    with pytest.raises(SystemExit, match="All 10 epochs would be warm-up"):
        main(["--config=vit_b", "--config.epochs=10"])


def test_batch_larger_than_the_data_is_rejected(shapes_directory, tmp_path):
    source_flag = f"--config.data.source={shapes_directory}"
    with pytest.raises(SystemExit, match="4096 is more than the 48 images"):
        main(["--config=vit_b", source_flag, f"--workdir={tmp_path}"])


def test_run_from_a_pretrained_model_logs_its_initial_map(shapes_directory, tmp_path, caplog):
    initial_model = str(save_reference_model(tmp_path / "initial", "dinov2 registers"))
    overrides = {
        "init": initial_model,
        "total_steps": 2,
        "eval.gallery": str(shapes_directory),
        "eval.queries": str(shapes_directory),
        "monitor.enabled": False,
    }
    moco_jax.train(make_moco_config(shapes_directory, overrides), tmp_path / "run")
    metrics = rj.evaluate(shapes_directory, shapes_directory, initial_model, precision="float32")
    assert f"mAP@100 went from {metrics['map@100']:.3f} at the start to" in caplog.text


def test_run_without_evaluation_data_logs_a_warning(
    shapes_directory, trained_workdir, tmp_path, caplog
):
    workdir = shutil.copytree(trained_workdir, tmp_path / "run")
    moco_jax.train(make_moco_config(shapes_directory), workdir)
    assert "Retrieval was not evaluated" in caplog.text
