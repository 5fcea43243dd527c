"""The layout of a workdir. A multi-stage run has a nested workdir for each stage."""

from pathlib import Path

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import is_bucket_path, list_directory

DESCRIPTION_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jpg"
CHECKPOINTS_DIRECTORY = "checkpoints"
TENSORBOARD_DIRECTORY = "tensorboard"
STAGES_DIRECTORY = "stages"
WORKDIR_NAMES = (
    DESCRIPTION_FILE,
    METRICS_FILE,
    SAMPLES_FILE,
    CHECKPOINTS_DIRECTORY,
    TENSORBOARD_DIRECTORY,
    STAGES_DIRECTORY,
)


def list_stage_directories(workdir: Path) -> list[Path]:
    """Returns the workdirs of the stages sorted by name, which is the order in which they run."""
    return [path for path in list_directory(workdir / STAGES_DIRECTORY) if path.is_dir()]


def find_latest_checkpoint(workdir: Path) -> Path | None:
    """Returns the latest complete checkpoint of the last stage that has one, or None."""
    for directory in reversed([workdir, *list_stage_directories(workdir)]):
        # Orbax commits a local checkpoint by renaming it to its step number, and one in a bucket by
        # writing a marker file.
        entries = list_directory(directory / CHECKPOINTS_DIRECTORY)
        checkpoints = [path for path in entries if path.name.isdecimal()]
        for path in sorted(checkpoints, key=lambda path: int(path.name), reverse=True):
            if not is_bucket_path(path) or (path / "commit_success.txt").exists():
                return path
    return None


def is_checkpoint(path: Path) -> bool:
    return (path / "meta").is_dir() and (path / "encoder").is_dir()


def find_checkpoint(path: Path) -> Path:
    """Returns `path` if it is a checkpoint, or else the latest checkpoint of that workdir.

    Raises:
      UserError: `path` is not a checkpoint and contains none.
    """
    if is_checkpoint(path):
        return path
    checkpoint = find_latest_checkpoint(path)
    if checkpoint:
        return checkpoint
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise UserError(
        f"{path} {problem}; pass a workdir, a directory in its {CHECKPOINTS_DIRECTORY}/, or a "
        "pretrained model as hf:ORG/NAME."
    )
