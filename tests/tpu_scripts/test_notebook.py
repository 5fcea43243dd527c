import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import retrieval_jax as rj

ROOT = Path(__file__).parents[2]
COLAB_REQUIREMENTS = ["jax==0.7.2", "flax==0.11.2", "numpy==2.1.3", "matplotlib==3.10.0"]


def load_small_notebook(directory, project=""):
    notebook = nbformat.read(ROOT / "tpu_scripts/colab.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters = {
        "PROJECT": str(project),
        "WORKDIR": f"{directory}/runs",
        "SCRATCH": f"{directory}/scratch",
        "STEPS": 10,
        "BATCH_SIZE": 16,
        "IMAGE_SIZE": 16,
        "DEPTH": 1,
        "DIGITS": 250,
        "CHECK": False,  # `rj.check` has its own tests.
    }
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    return notebook, cell


def run_and_check_notebook(notebook, directory):
    NotebookClient(notebook, timeout=600).execute(cwd=str(directory))
    assert [row["step"] for row in rj.stage_table(directory / "runs/tuned")][:3] == [0, 10, 10]
    report = notebook.cells[-1].outputs[-1].data["text/html"]
    assert "Queries and their nearest neighbors" in report


def test_notebook_runs_on_a_cpu_at_small_size(tmp_path):
    run_and_check_notebook(load_small_notebook(tmp_path)[0], tmp_path)


@pytest.mark.colab
def test_notebook_installs_in_a_running_kernel_with_colab_versions(tmp_path, monkeypatch):
    def run_uv(*arguments):
        command = [sys.executable, "-m", "uv", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    runtime = tmp_path / "runtime"
    run_uv("venv", "--seed", "--python", sys.executable, runtime)
    run_uv("pip", "install", "--python", runtime, "ipykernel", *COLAB_REQUIREMENTS)
    kernel = ["-m", "ipykernel", "install", "--prefix", runtime]
    subprocess.run([runtime / "bin/python", *kernel], check=True)
    monkeypatch.setenv("JUPYTER_PATH", str(runtime / "share/jupyter"))
    monkeypatch.setenv("PIP_COMPILE", "0")  # Only the imported modules need bytecode.
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "runs"))
    notebook, parameter_cell = load_small_notebook(tmp_path, clone)
    parameter_cell.source += "\nimport matplotlib.pyplot  # Colab's kernel starts with it."
    run_and_check_notebook(notebook, tmp_path)
    installed = run_uv("pip", "freeze", "--python", runtime).split()
    assert {*COLAB_REQUIREMENTS, "retrieval-jax"} <= {*installed}
