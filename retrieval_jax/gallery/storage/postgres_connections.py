"""Pooled connections to one schema of a PostgreSQL database, which may restart or hang."""

import logging
import re
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
import psycopg_pool

from retrieval_jax.base.errors import UserError
from retrieval_jax.gallery.storage.postgres_dialect import EncodedVector, EncodedVectorDumper

_MAX_POOL_SIZE = 8
_POOL_TIMEOUT_SECONDS = 0.25
_PROBE_INTERVAL_SECONDS = 2
# These apply unless the URL or the environment sets them.
_DEFAULT_OPTIONS = {"connect_timeout": "4", "keepalives_idle": "5", "tcp_user_timeout": "15000"}
_SESSION_SETTINGS = {
    # The server releases the locks of a disconnected machine within half a minute.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "25000",
    # A role's timeouts would abort a long copy, or end the session that holds an advisory lock.
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "0",
    "statement_timeout": "0",
    "transaction_timeout": "0",
}
_POOL_NAME = "retrieval-jax"
# A pool logs each failed attempt to connect. For our pools, the caller gets that error instead.
logging.getLogger("psycopg.pool").addFilter(lambda record: _POOL_NAME not in record.getMessage())


class MonitoredConnection(psycopg.Connection):
    """Fails instead of waiting forever when the server stops responding.

    TCP timeouts miss a stopped server, whose kernel still acknowledges packets, and a query timeout
    would break legitimate waits. So a second connection probes the server when a response is late.
    """

    probe_options: dict[str, Any] | None = None  # None in a probe, which simply times out.

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._monitor_operation(gen), *args, **kwargs)

    def _monitor_operation(self, operation: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Passes socket events to `operation`. An empty event is a timeout of the poll."""
        try:
            awaited_event = next(operation)
            deadline = time.monotonic() + _PROBE_INTERVAL_SECONDS
            was_idle = False
            while True:
                event = yield awaited_event
                if event:
                    was_idle = False
                    deadline = time.monotonic() + _PROBE_INTERVAL_SECONDS
                elif time.monotonic() > deadline:
                    is_idle = self._probe_backend()
                    if is_idle and was_idle:  # It has still not read our query.
                        raise self._close_with_error("its backend process does not respond")
                    was_idle = is_idle
                    deadline = time.monotonic() + _PROBE_INTERVAL_SECONDS
                awaited_event = operation.send(event)
        except StopIteration as stop:
            return stop.value

    def _probe_backend(self) -> bool:
        """Returns whether the server lists this session as idle. Raises if the server hangs."""
        query = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND state LIKE 'idle%%'"
        if self.probe_options is None:
            self.pgconn.finish()
            raise psycopg.errors.ConnectionTimeout
        try:
            with closing(MonitoredConnection.connect(**self.probe_options)) as probe:
                return bool(probe.execute(query, [self.info.backend_pid]).fetchone())
        except psycopg.errors.ConnectionTimeout:
            raise self._close_with_error("it does not respond to a new connection") from None
        except psycopg.Error:  # A rejection, such as "too many clients", is a response.
            return False

    def _close_with_error(self, reason: str) -> psycopg.OperationalError:
        self.pgconn.finish()
        return psycopg.OperationalError(reason)


class PostgresPool:
    """Its connections are in autocommit mode, with `schema` first on their search path."""

    def __init__(self, url: str, schema: str):
        self._options = _parse_url(url)
        self._configure_connection = partial(
            _configure_session, schema=schema, options=self._options
        )
        self._pool = psycopg_pool.ConnectionPool(
            connection_class=MonitoredConnection,
            kwargs=self._options,
            name=_POOL_NAME,
            min_size=0,
            max_size=_MAX_POOL_SIZE,
            open=True,
            configure=self._configure_connection,
            check=psycopg_pool.ConnectionPool.check_connection,
            timeout=_POOL_TIMEOUT_SECONDS,
            reconnect_timeout=0,  # Our callers retry, and the pool's backoff would delay them.
            num_workers=1,
        )
        self.close = weakref.finalize(self, self._pool.close, timeout=0)

    @contextmanager
    def borrow_connection(self) -> Iterator[psycopg.Connection]:
        with ExitStack() as stack:
            connection: psycopg.Connection
            try:
                connection = self._pool.getconn()
                stack.callback(self._pool.putconn, connection)
            except psycopg_pool.PoolTimeout:
                # This raises the cause, which the pool hides, unless the pool was only exhausted.
                connection = stack.enter_context(closing(self.open_connection()))
            yield connection

    def open_connection(self) -> psycopg.Connection:
        """Returns a connection outside the pool, which the caller must close."""
        connection = MonitoredConnection.connect(**self._options)
        try:
            self._configure_connection(connection)
        except BaseException:
            connection.close()
            raise
        return connection


def _parse_url(url: str) -> dict[str, Any]:
    """Returns the keyword arguments of `psycopg.connect`."""
    url_options = None
    if re.fullmatch(r"\w+://([^@/]*@)?[^@]*", url):  # Otherwise a password may parse as a host.
        with suppress(psycopg.Error):  # Its message quotes the URL.
            url_options = psycopg.conninfo.conninfo_to_dict(url)
    if url_options is None:
        raise UserError(
            "The database URL is invalid; encode %, / and @ in its parts as %25, %2F and %40."
        )
    libpq_options = psycopg.pq.Conninfo.get_defaults()
    unset_keys = {option.keyword.decode() for option in libpq_options if not option.val}
    defaults = {key: value for key, value in _DEFAULT_OPTIONS.items() if key in unset_keys}
    # Without a client encoding, psycopg returns the text of a SQL_ASCII database as bytes.
    return {**defaults, **url_options, "client_encoding": "UTF8", "autocommit": True}


def _configure_session(connection: MonitoredConnection, schema: str, options: dict) -> None:
    # The URL may list several hosts, and the probe must reach the one that this session uses.
    info = connection.info
    address = {"host": info.host, "hostaddr": info.hostaddr or None, "port": info.port}
    connection.probe_options = options | address
    connection.adapters.register_dumper(EncodedVector, EncodedVectorDumper)
    connection.execute(
        "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) s (name, value) "
        "WHERE current_setting(name, true) IS NOT NULL",  # Some settings are new in version 17.
        [list(_SESSION_SETTINGS), list(_SESSION_SETTINGS.values())],
    )
    connection.execute(
        "SELECT set_config('search_path', concat_ws(',', quote_ident(%s), (SELECT "
        "extnamespace::regnamespace FROM pg_extension WHERE extname = 'vector')), false)",
        [schema],
    )
