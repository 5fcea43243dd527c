"""Runs a benchmark case in this project and in its peers, and prints a row of the result table."""

import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.interleave import interleave_rounds

# `tune_process` has glibc retain freed memory. That also makes PyTorch up to 1.5 times as fast.
RETAIN_MEMORY_PREFIX = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}"]
TABLE_HEADER = (
    "| Case | JAX | Fastest peer | Peer mode | Ratio | Target | First round, s | Notes |\n"
    "|---|---|---|---|---|---|---|---|"
)
_PROJECT = "retrieval-jax"


@dataclass(frozen=True)
class BenchmarkRunner:
    """The settings that all cases share.

    Attributes:
      peer_python: an interpreter that has the peer libraries.
      scratch_directory: a directory for temporary files.
      peer_modes: PyTorch execution modes, as `benchmarks.peer.modes` defines them.
      round_count: the number of timed rounds in each case.
      case_filters: a case runs if its name contains one of these. Empty selects every case.
    """

    peer_python: str
    scratch_directory: Path
    peer_modes: list[str]
    round_count: int
    case_filters: list[str]

    @property
    def default_peer_mode(self):
        """The mode for cases that use only one. Where bfloat16 is emulated, float32 is faster."""
        return "f32" if "f32" in self.peer_modes else "bf16"

    def is_selected(self, case):
        return not self.case_filters or any(text in case for text in self.case_filters)

    def build_jax_command(self, factory, **options):
        """Returns a worker's command line. `factory` is MODULE:FUNCTION in `jax_workloads`."""
        return _build_worker_command(sys.executable, f"jax_workloads.{factory}", options)

    def build_peer_command(self, factory, retain_memory=True, **options):
        """Returns a worker's command line. `factory` is MODULE:FUNCTION in `peer`."""
        command = _build_worker_command(self.peer_python, f"peer.{factory}", options)
        return RETAIN_MEMORY_PREFIX + command if retain_memory else command

    def compare_programs(self, case, jax_arguments, peer_arguments, item_count):
        """Compares whole programs, each given by the arguments of its Python interpreter."""
        peer_commands = {
            name: RETAIN_MEMORY_PREFIX
            + build_program_command(self.peer_python, arguments, item_count)
            for name, arguments in peer_arguments.items()
        }
        jax_command = build_program_command(sys.executable, jax_arguments, item_count)
        self.compare_throughput(case, jax_command, peer_commands)

    def compare_throughput(self, case, jax_command, peer_commands, target_ratio=2, cores=None):
        """Prints the median and range of items per second, against the fastest peer's."""
        if not self.is_selected(case):
            return
        commands = {_PROJECT: jax_command, **peer_commands}
        results = interleave_rounds(commands, self.round_count, cores)
        rates = {name: compute_rates(rounds) for name, rounds in results.items()}
        medians = {name: statistics.median(values) for name, values in rates.items()}
        fastest_peer = max(peer_commands, key=medians.get)
        compared = [results[_PROJECT], results[fastest_peer]]

        notes = [rounds[-1]["note"] for rounds in compared if "note" in rounds[-1]]
        for name in peer_commands:
            if name != fastest_peer:
                notes.append(f"{medians[_PROJECT] / medians[name]:.2f}x {name}")
        last_result = results[_PROJECT][-1]
        if last_result.get("flops_per_item"):
            flops_per_second = last_result["flops_per_item"] * medians[_PROJECT]
            notes.append(_format_flops(flops_per_second, last_result["peak_teraflops"]))
        print_row(
            case,
            jax_result=_format_rates(rates[_PROJECT]),
            peer_result=_format_rates(rates[fastest_peer]),
            peer_mode=fastest_peer,
            ratio=medians[_PROJECT] / medians[fastest_peer],
            target_ratio=target_ratio,
            seconds=" / ".join(f"{rounds[0]['seconds']:.1f}" for rounds in compared),
            notes=" / ".join(notes),
        )


def build_program_command(python, arguments, item_count):
    """Returns the command line of a worker whose round is one run of `python` with `arguments`."""
    options = {"arguments": arguments, "item_count": item_count}
    return _build_worker_command(python, "worker:make_command_round", options)


def compute_rates(results):
    """Returns the items per second of each round after the warm-up round."""
    return [result["items"] / result["seconds"] for result in results[1:]]


def print_row(
    case, *, jax_result, peer_result, peer_mode, ratio, target_ratio=2, seconds="", notes=""
):
    """Prints one row under `TABLE_HEADER`."""
    print(
        f"| {case} | {jax_result} | {peer_result} | {peer_mode} | **{ratio:.2f}** "
        f"| {target_ratio} | {seconds} | {notes} |",
        flush=True,
    )


def _build_worker_command(python, factory, options):
    return [python, "-m", "benchmarks.worker", f"benchmarks.{factory}", json.dumps(options)]


def _format_flops(flops_per_second, peak_teraflops):
    text = f"{flops_per_second / 1e9:,.0f} GFLOP/s"
    if peak_teraflops:
        text += f", {flops_per_second / peak_teraflops / 1e12:.0%} of peak"
    return text


def _format_rates(rates):
    median = _format_number(statistics.median(rates))
    return f"{median} ({_format_number(min(rates))} to {_format_number(max(rates))})"


def _format_number(value):
    """Rounds to three significant digits, with thousands separators."""
    return f"{float(f'{value:.3g}'):,g}"
