"""The training loop."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import jax

from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import make_batch_sharding
from retrieval_jax.base.workdirs import TENSORBOARD_DIRECTORY
from retrieval_jax.data.decode_errors import DecodeErrorTracker
from retrieval_jax.training.compilation import CompiledStep, compile_step
from retrieval_jax.training.evaluators import EvaluationScheduler
from retrieval_jax.training.logs import MetricsLog, read_metrics
from retrieval_jax.training.preemption import PREEMPTED_EXIT_STATUS, handle_preemption
from retrieval_jax.training.prefetch import Prefetcher
from retrieval_jax.training.progress import ProgressReport, ProgressTracker
from retrieval_jax.training.run import Run
from retrieval_jax.training.samples import write_samples
from retrieval_jax.training.saving import CheckpointSaver, make_divergence_error
from retrieval_jax.training.state import TrainState
from retrieval_jax.training.task import initialize_state, restore_state
from retrieval_jax.training.workdir import WorkdirLease, acquire_workdir

_PROFILED_STEP_COUNT = 3
_log = logging.getLogger(__name__)


def run_training(run: Run) -> None:
    """Trains until the run ends, from the workdir's latest checkpoint if it has one.

    Raises:
      UserError: the workdir is in use or has a different run, the batch does not fit in memory,
        training diverged, or too many images are corrupt.
      SystemExit: the process received SIGTERM, and saved a checkpoint.
    """
    with (
        acquire_workdir(run.workdir, run.description, type(run.settings)) as lease,
        _translate_out_of_memory(run),
        closing(_open_metrics_log(run, lease)) as metrics_log,
    ):
        _log.info(
            "%s is at step %d of %d: %d images in batches of %d, on %d %s device(s).",
            run.workdir,
            lease.completed_steps,
            run.schedule.total_steps,
            len(run.source),
            run.schedule.batch_size,
            run.devices.mesh.size,
            run.devices.platform,
        )
        _TrainingLoop(run, lease, metrics_log).complete_run()


class _TrainingLoop:
    """The remaining steps and evaluations of a run whose workdir has been acquired."""

    def __init__(self, run: Run, lease: WorkdirLease, metrics_log: MetricsLog):
        self._run = run
        self._lease = lease
        self._metrics_log = metrics_log
        self._evaluation = EvaluationScheduler(
            run.evaluators, run.schedule.total_steps, metrics_log
        )
        self._decode_errors = DecodeErrorTracker(
            run.source.name, len(run.source), run.settings.data.max_broken_share
        )
        self._local_errors: dict[str, str] = {}  # This host's, since the last logged step.

    def complete_run(self) -> None:
        step = self._lease.completed_steps
        if self._evaluation.is_training_finished(step):
            if self._evaluation.list_pending(step):
                self._evaluation.run_pending(step, self._load_state())
            return
        with compile_step(self._run) as compiled_step:
            state = self._load_state()
            self._evaluation.run_pending(step, state)
            if not self._evaluation.is_training_finished(step):
                self._run_steps(compiled_step, state)

    def _load_state(self) -> TrainState:
        """Restores the latest checkpoint, or initializes a new run."""
        run = self._run
        if self._lease.checkpoint_meta:
            self._decode_errors.add_errors(self._lease.checkpoint_meta["broken_images"])
            return restore_state(run.task, run.workdir, run.devices)
        if run.task.make_preview:
            write_samples(self._metrics_log.directory, run.source, run.task.make_preview)
        return initialize_state(run.task, run.settings.seed, run.devices)

    def _run_steps(self, compiled_step: CompiledStep, state: TrainState) -> None:
        run = self._run
        completed_steps = self._lease.completed_steps
        first_step = completed_steps + 1
        profile_step = run.settings.profile_at_step
        with (
            handle_preemption() as is_preempted,
            closing(CheckpointSaver(run, self._lease, self._metrics_log)) as saver,
            closing(run.iterate_batches(completed_steps)) as host_batches,
            closing(Prefetcher(host_batches, make_batch_sharding(run.devices.mesh))) as prefetcher,
            closing(ProgressTracker(run, completed_steps, compiled_step.flop_count)) as progress,
            ExitStack() as profiler,
        ):
            train_step = compiled_step.executable.result()
            for step in range(first_step, run.schedule.total_steps + 1):
                batch, batch_errors = prefetcher.get_batch(previous_output=state.step)
                self._local_errors |= batch_errors
                if step == profile_step:
                    trace_directory = self._metrics_log.directory / TENSORBOARD_DIRECTORY
                    profiler.enter_context(jax.profiler.trace(trace_directory))
                state, metrics = train_step(state, batch)
                progress.record_step(metrics)
                if step + 1 - _PROFILED_STEP_COUNT == profile_step:
                    jax.block_until_ready(state)
                    profiler.close()

                should_exit = is_preempted()
                should_save = should_exit or saver.is_due(step)
                should_evaluate = bool(self._evaluation.list_pending(step))
                is_log_step = step == first_step or step % run.settings.log_every_steps == 0
                if should_save or should_evaluate or is_log_step:
                    self._gather_decode_errors()
                    report = progress.flush_steps(step, prefetcher.wait_seconds, saver.wait_seconds)
                    self._log_report(step, report)
                if should_save:
                    saver.save_state(step, state, self._decode_errors.reasons)
                if should_exit:
                    _log.warning("Stopping at step %d, on SIGTERM. The same command resumes.", step)
                    raise SystemExit(PREEMPTED_EXIT_STATUS)
                if should_evaluate:
                    self._evaluation.run_pending(step, state)
                    progress.reset_timer()
                if self._evaluation.is_training_finished(step):
                    saver.save_state(step, state, self._decode_errors.reasons)
                    break

    def _gather_decode_errors(self) -> None:
        for host_errors in hosts.gather_json(self._local_errors):
            self._decode_errors.add_errors(host_errors)
        self._local_errors.clear()

    def _log_report(self, step: int, report: ProgressReport) -> None:
        if not math.isfinite(report.metrics["loss"]):
            raise make_divergence_error(step, self._run.workdir)
        error_count = len(self._decode_errors.reasons)
        self._metrics_log.write_metrics(step, report.metrics | {"broken_images": error_count})
        alerts = self._run.detect_alerts(report.metrics_by_step, self._metrics_log.rows)
        for alert_step, message in alerts:
            self._metrics_log.write_metrics(step, {"alert": message, "alert_step": alert_step})
            _log.warning("%s", message)


def _open_metrics_log(run: Run, lease: WorkdirLease) -> MetricsLog:
    rows = []
    if lease.checkpoint_meta:
        rows = hosts.run_on_primary_host(lambda: read_metrics(run.workdir))
    # A new run also logs at step 0.
    first_step = lease.completed_steps + 1 if lease.completed_steps else 0
    return MetricsLog(run.workdir, rows, first_step, is_primary_host=hosts.get_host_index() == 0)


@contextmanager
def _translate_out_of_memory(run: Run) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(
            f"A batch of {run.schedule.batch_size} does not fit in the memory of "
            f"{run.devices.mesh.size} device(s); set --config.model.remat=True, or lower "
            "--config.batch_size."
        ) from error
