"""Runs one workload, a round for each line on stdin, and reports each round as a line of JSON.

In `python -m benchmarks.worker MODULE:FACTORY OPTIONS`, FACTORY receives the JSON object OPTIONS as
keyword arguments. It returns a function that runs one round and returns the number of items
processed and a dict of extra results.
"""

import json
import pkgutil
import resource
import subprocess
import sys
import time


def make_command_round(arguments, item_count):
    """Returns a round that runs Python with `arguments`, so that start-up is timed too."""

    def run_round():
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return item_count, {}

    return run_round


def serve_rounds(run_round):
    """Times one call of `run_round` for each line on stdin."""
    for _ in sys.stdin:
        start_time = time.perf_counter()
        item_count, extras = run_round()
        seconds = time.perf_counter() - start_time
        result = {"items": item_count, "seconds": seconds, "gib": _get_peak_memory_gib(), **extras}
        print(json.dumps(result), flush=True)


def _get_peak_memory_gib():
    scopes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return max(resource.getrusage(scope).ru_maxrss for scope in scopes) / 2**20


if __name__ == "__main__":
    make_round = pkgutil.resolve_name(sys.argv[1])
    serve_rounds(make_round(**json.loads(sys.argv[2])))
