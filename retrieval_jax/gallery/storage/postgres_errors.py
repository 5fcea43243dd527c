"""Translates psycopg's exceptions to `UserError`s, whose messages have no password."""

import re

import psycopg
from psycopg import errors

from retrieval_jax.base.errors import BadRequestError, UserError, ValueTooLargeError
from retrieval_jax.base.passwords import redact_url
from retrieval_jax.gallery.storage.database import UnreachableError

# Other FATAL errors, such as a wrong password, would recur on every retry.
_TRANSIENT_FATAL_ERROR = re.compile(
    "the database system|terminating connection|too many|connection slots"
)
# The SQLSTATE prefixes of connection exceptions and of server shutdowns.
_CONNECTION_SQLSTATES = ("08", "57P")


def is_connection_error(error: psycopg.Error) -> bool:
    """Returns whether `error` means that the server is temporarily unreachable."""
    if not isinstance(error, psycopg.OperationalError):
        return False
    if error.sqlstate and not error.sqlstate.startswith(_CONNECTION_SQLSTATES):
        return False
    reason = _get_reason(error)
    return "FATAL:" not in reason or bool(_TRANSIENT_FATAL_ERROR.search(reason))


def translate_error(error: psycopg.Error, gallery_name: str) -> UserError:
    """Returns the exception to raise in place of `error`."""
    if isinstance(error, errors.UndefinedTable | errors.InvalidSchemaName):
        return UserError(f"{gallery_name} is not a gallery; create one with index or copy.")
    if isinstance(error, errors.LockNotAvailable):
        return UnreachableError(
            f"Another transaction has locked the view of {gallery_name}; end that transaction."
        )
    if isinstance(error, errors.ProgramLimitExceeded):
        return ValueTooLargeError(
            "An id is too long for PostgreSQL's index, whose limit is about 2,700 bytes; nothing "
            "was stored."
        )
    if isinstance(error, errors.UntranslatableCharacter):
        return BadRequestError(
            "This text has a character outside the database's encoding; use a UTF8 database."
        )
    if is_connection_error(error):
        return UnreachableError(f"{gallery_name} is unreachable ({_get_reason(error)}).")
    return UserError(f"{gallery_name} cannot be used ({_get_reason(error)}); nothing changed.")


def _get_reason(error: psycopg.Error) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    return redact_url(first_line)
