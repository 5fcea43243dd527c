"""Console output of all subcommands: logs on stderr, tables, and one-line error messages."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tabulate import tabulate
from tqdm.contrib.logging import logging_redirect_tqdm

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.passwords import redact_message

INTERRUPTED_STATUS = 130  # 128 + SIGINT, as a shell reports it.
_LOGGER_NAMES = ("retrieval_jax", "moco_jax", "landmark_jax", "compat_jax")
_MIN_NAME_COLUMN_WIDTH = 26


@contextmanager
def open_console(quiet: bool = False) -> Iterator[None]:
    """Logs to stderr, and turns a `UserError` or `OSError` into an exit with a one-line message."""
    loggers = [logging.getLogger(name) for name in _LOGGER_NAMES]
    for logger in loggers:
        logger.setLevel(logging.ERROR if quiet else logging.INFO)
        logger.handlers = [logging.StreamHandler()]
        logger.propagate = False
    try:
        with logging_redirect_tqdm(loggers):  # Log lines would otherwise garble a progress bar.
            yield
    except (UserError, OSError) as error:
        sys.exit(redact_message(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)
    finally:
        for logger in loggers:
            logger.handlers = []
            logger.propagate = True


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Prints one line per row, with the keys as column headers."""
    print(tabulate(rows, headers="keys", floatfmt=".4f", intfmt=","))


def print_metrics(metrics: Mapping[str, Any]) -> None:
    """Prints one line per metric, with floats rounded to four decimals."""
    column_width = max(_MIN_NAME_COLUMN_WIDTH, 2 + max(map(len, metrics)))
    for name, value in metrics.items():
        text = f"{value:.4f}" if isinstance(value, float) else str(value)
        print(f"{name:{column_width}}{text}")


def escape_control_characters(text: str) -> str:
    """Returns `text`, or its `repr` if a terminal would interpret any of its characters."""
    return text if text.isprintable() else repr(text)
