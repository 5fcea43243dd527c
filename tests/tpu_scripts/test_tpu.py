import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "tpu_scripts"
SPECIAL_ARGUMENTS = ["--workdir=gs://b/my run", "--x=it's", '$(touch made) "*" `a`;', "", "a\nb"]
RUN_ARGUMENTS = ["run", "m", "--workdir=gs://b/r"]
FAKE_GCLOUD = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("gcloud.py"))])
FAKE_EXECUTABLES = {
    "gcloud": f'{FAKE_GCLOUD} "$@"',
    # `python3 -m pip` installs a fake uv, whose virtual environment's Python is the test's program.
    "python3": """mkdir -p tools/bin; cat >tools/bin/uv <<'END'
#!/bin/bash
echo "$@" >>"$CLOUD/uv"; mkdir -p venv/bin; cp "$CLOUD/program" venv/bin/python
END
chmod +x tools/bin/uv""",
    "ssh-agent": '[[ $1 == -k ]] && rm "$CLOUD/key in agent" || echo export SSH_AGENT_PID=0',
    "ssh-add": '[[ $1 != -T && $SSH_AGENT_PID ]] && touch "$CLOUD/key in agent"',
}


@pytest.fixture
def run_tpu_script(tmp_path):
    """A function that runs tpu.sh against fakes. `program` is the Bash code that workers run."""
    checkout = tmp_path / "checkout"
    shutil.copytree(SCRIPT_DIRECTORY, checkout / "tpu_scripts")
    subprocess.run("git init -q . && git add .", shell=True, cwd=checkout, check=True)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CLOUD": tmp_path, "TPU_POLL_SECONDS": "0.1"}

    def run_script(*arguments, program="true"):
        for name, code in (FAKE_EXECUTABLES | {"program": program}).items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{code}\n")
            (tmp_path / name).chmod(0o755)
        command = [checkout / "tpu_scripts/tpu.sh", "--name=test-tpu", "--zone=z", *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

    return run_script


def test_shell_scripts_pass_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    assert subprocess.run([shellcheck, *SCRIPT_DIRECTORY.glob("*.sh")]).returncode == 0


def test_arguments_reach_every_worker_unchanged(run_tpu_script, tmp_path):
    program = "printf '%s\\0' \"$@\" >~/arguments"
    arguments = ["moco_jax.main", *SPECIAL_ARGUMENTS]
    result = run_tpu_script("--type=v2-8", "run", *arguments, program=program)
    assert result.returncode == 0, result.stderr
    for worker in range(2):
        received = (tmp_path / f"tpu/{worker}/arguments").read_text().split("\0")[:-1]
        assert received == ["-um", *arguments, "--distributed"]
    assert run_tpu_script("delete").returncode == 0
    assert not (tmp_path / "tpu").exists()


def test_preempted_spot_tpu_is_recreated_and_the_program_restarted(run_tpu_script, tmp_path):
    program = """[[ $(grep -c create "$CLOUD/calls") == 2 ]] && exit
    echo SUSPENDED >"$CLOUD/tpu/state"; exit 143"""
    result = run_tpu_script("--type=v5e-16", "--spot", *RUN_ARGUMENTS, program=program)
    assert result.returncode == 0, result.stderr
    calls = [call.split()[1] for call in (tmp_path / "calls").read_text().splitlines()]
    mutations = [call for call in calls if call not in ("list", "ssh")]
    assert mutations == ["create", "scp", "delete", "create", "scp"]


def test_failed_program_is_not_restarted(run_tpu_script, tmp_path):
    result = run_tpu_script("--type=v2-8", *RUN_ARGUMENTS, program="echo once; exit 1")
    assert "the program failed" in result.stderr
    assert (tmp_path / "tpu/0/retrieval-jax/log").read_text() == "once\n"


def test_run_fails_while_another_program_runs_and_stop_terminates_it(run_tpu_script, tmp_path):
    for arguments in (["create"], ["install"], ["launch", "other"]):
        run_tpu_script("--type=v2-8", *arguments, program="exec sleep 50")
    result = run_tpu_script("--type=v2-8", *RUN_ARGUMENTS)
    assert result.returncode == 1
    assert "terminate it with the command 'stop'" in result.stderr
    assert run_tpu_script("stop").returncode == 0
    assert (tmp_path / "tpu/1/retrieval-jax/status").read_text() == "exit 143\n"


def test_dry_run_prints_the_commands_without_running_them(run_tpu_script, tmp_path):
    result = run_tpu_script("--type=v5e-1", "--spot", "--dry-run", *RUN_ARGUMENTS)
    assert "--accelerator-type=v5litepod-1 --runtime-version=v2-alpha-tpuv5-lite" in result.stderr
    assert result.stderr.count("compute tpus") == 5
    assert not (tmp_path / "calls").exists()


def test_run_sets_up_python_3_13_and_tfds_and_stops_its_ssh_agent(run_tpu_script, tmp_path):
    arguments = ["--type=v2-8", "--tfds-data-dir=gs://b/my tfds", *RUN_ARGUMENTS]
    assert run_tpu_script(*arguments, program='echo "$TFDS_DATA_DIR"').returncode == 0
    assert (tmp_path / "tpu/1/retrieval-jax/log").read_text() == "gs://b/my tfds\n"
    assert "--python 3.13 " in (tmp_path / "uv").read_text()
    assert not (tmp_path / "key in agent").exists()


def test_logs_are_read_from_every_worker(run_tpu_script):
    assert "--worker=all" in run_tpu_script("--dry-run", "logs").stderr


def test_run_rejects_a_workdir_outside_a_bucket(run_tpu_script):
    result = run_tpu_script("--type=v2-8", "--spot", "run", "m", "--workdir=runs")
    assert "--workdir=gs://" in result.stderr


def test_check_runs_on_every_worker(run_tpu_script):
    for subcommand in ("create", "install", "check"):
        result = run_tpu_script("--type=v2-8", subcommand, program='echo "$@"')
    assert result.stdout.count("-m retrieval_jax check --json=check.json") == 2
