"""`--distributed`, which runs a subcommand as one process of a multi-host job."""

import argparse
import io
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from retrieval_jax.cli.console import INTERRUPTED_STATUS, open_console


def add_distributed_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--distributed`, whose value becomes the options of `jax.distributed.initialize`."""
    parser.add_argument(
        "--distributed",
        nargs="?",
        const={},
        type=_parse_distributed_options,
        metavar="HOST:PORT,COUNT,INDEX",
        help="run as one of several hosts; on Cloud TPU it needs no value",
    )


@contextmanager
def open_host_console(distributed_options: dict[str, Any] | None) -> Iterator[None]:
    """Opens the console, after joining the other hosts unless `distributed_options` is None.

    In a multi-host job, every host but the first prints only errors.
    """
    if distributed_options is None:
        with open_console():
            yield
        return
    import jax

    from retrieval_jax.base import hosts

    try:
        jax.distributed.initialize(**distributed_options)
    except (ValueError, RuntimeError) as error:
        sys.exit(f"error: the hosts cannot be joined ({error}); check --distributed.")
    quiet = hosts.get_host_index() > 0
    try:
        with open_console(quiet), redirect_stdout(io.StringIO() if quiet else sys.stdout):
            yield
    except BaseException as error:
        status = getattr(error, "code", traceback.format_exc())
        if isinstance(status, int) and status != INTERRUPTED_STATUS:
            raise
        # A normal exit would block for minutes on hosts that are themselves waiting for this one.
        print(status, file=sys.stderr, flush=True)
        os._exit(1)


def _parse_distributed_options(text: str) -> dict[str, Any]:
    match = re.fullmatch(r"(?P<address>.+:\d+),(?P<count>\d+),(?P<index>\d+)", text)
    if not match or int(match["index"]) >= int(match["count"]):
        raise argparse.ArgumentTypeError(
            "must be HOST:PORT,COUNT,INDEX with INDEX < COUNT, such as 10.0.0.1:8476,4,0; "
            f"got {text!r}"
        )
    return {
        "coordinator_address": match["address"],
        "coordinator_bind_address": match["address"],
        "num_processes": int(match["count"]),
        "process_id": int(match["index"]),
        "cluster_detection_method": "deactivate",
    }
