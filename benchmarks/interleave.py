"""Runs commands alternately, so that all see the same machine load and no two run at once."""

import collections
import functools
import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

_SLICE_SECONDS = 20


def interleave_rounds(commands, round_count, cores=None):
    """Runs `benchmarks.worker` processes round-robin.

    Args:
      commands: each worker's command line, by name.
      round_count: the number of rounds after the warm-up round.
      cores: the CPU affinity of every worker. None leaves it unchanged.

    Returns:
      Each worker's `round_count + 1` results, by name. The first is the warm-up round's.
    """
    set_affinity = functools.partial(os.sched_setaffinity, 0, cores) if cores else None
    processes = {}
    results = {}
    with ExitStack() as stack:
        for name, command in commands.items():
            process = subprocess.Popen(
                command,
                preexec_fn=set_affinity,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes[name] = stack.enter_context(process)
            results[name] = [_request_round(process)]
        for _ in range(round_count):
            for name, process in processes.items():
                results[name].append(_request_round(process))
    return results


def interleave_time_slices(commands):
    """Returns each command's wall time, by name. Each is suspended during the others' slices."""
    seconds = dict.fromkeys(commands, 0.0)
    processes = {}
    run_queue = collections.deque(commands)
    try:
        while run_queue:
            name = run_queue.popleft()
            start_time = time.perf_counter()
            if name not in processes:
                processes[name] = subprocess.Popen(
                    commands[name], start_new_session=True, stdout=subprocess.DEVNULL
                )
            os.killpg(processes[name].pid, signal.SIGCONT)
            try:
                exit_status = processes[name].wait(_SLICE_SECONDS)
                if exit_status:
                    raise SystemExit(f"Command {name!r} exited with status {exit_status}.")
            except subprocess.TimeoutExpired:
                os.killpg(processes[name].pid, signal.SIGSTOP)
                run_queue.append(name)
            seconds[name] += time.perf_counter() - start_time
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return seconds


def _request_round(process):
    print(file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"The worker exited without a result: {' '.join(process.args)}")
    return json.loads(line)
