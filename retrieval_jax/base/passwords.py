"""Removes database passwords from text that is printed or stored."""

import re

# The password of a database's URL may contain spaces.
_URL = re.compile(r"postgres(ql)?:/+[^\s:@]*:((?!://)[^@\n])*@\S*|\w+://\S+")
# A libpq connection string is a list of KEYWORD=VALUE, where VALUE may be in single quotes.
_PASSWORD_KEYWORD = re.compile(r"(?i)(\b\w*password\s*=\s*)('(\\.|[^'])*'?|\S+)")
_CONNECTION_STRING = re.compile(
    r"(?i)^postgres(ql)?:|(^|[\s;])password\s*=|^\s*(host|hostaddr|dbname|user)\s*=\S*\s+\w+\s*="
    r"|^[^/\s:]+:[^/@]+@[\w.:-]+/.*#"  # A gallery's URL without its scheme.
)


def redact_url(url: str) -> str:
    """Removes the password of one URL, whether it precedes the host or is a query parameter."""
    url = re.sub(r"(?is)([?&]\w*(password|secret)=).*?(?=#[^#]*$|$)", r"\1...", url)
    return re.sub(r"(?s)(:/[^:]*):.*@", r"\1@", url)


def redact_message(message: str) -> str:
    """Removes the passwords of all URLs and libpq connection strings in `message`."""
    message = _URL.sub(lambda url: redact_url(url[0]), message)
    return _PASSWORD_KEYWORD.sub(_redact_keyword, message)


def is_connection_string(text: str) -> bool:
    """Returns whether `text` is meant to name a PostgreSQL database and not a file."""
    return bool(_CONNECTION_STRING.search(text))


def _redact_keyword(match: re.Match[str]) -> str:
    is_redacted = match[2].startswith("...")
    return match[0] if is_redacted else f"{match[1]}..."
