"""Exceptions for errors that the user can fix."""

from retrieval_jax.base.passwords import redact_message


class UserError(Exception):
    """An error in the user's input or environment.

    The command line prints the message as one line, without a traceback.

    Args:
      message: names the file or parameter, the problem and the fix. Database passwords in it are
        redacted.
    """

    def __init__(self, message: str):
        super().__init__(redact_message(message))


class BadRequestError(UserError):
    """An invalid request to a gallery. The message contains no path, so a server may return it."""


class ValueTooLargeError(BadRequestError):
    """An id or another value exceeds a size limit of the database."""


class UnknownItemError(BadRequestError):
    """The gallery has no item with the requested id."""


def make_missing_extra_error(feature: str, extra: str) -> UserError:
    """Returns the error for a `feature` whose optional dependencies are not installed."""
    return UserError(f'{feature} needs the extra {extra}; run pip install ".[{extra}]" in a clone.')
