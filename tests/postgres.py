"""A private PostgreSQL server for tests, on a loopback port."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "open-sesame"


def find_postgres_binaries():
    """Returns the directory that contains pg_ctl, or None unless that installation has pgvector."""
    pg_ctl = shutil.which("pg_ctl", path=os.environ.get("RETRIEVAL_JAX_POSTGRES"))
    if not pg_ctl:
        return None
    directory = Path(pg_ctl).resolve().parent
    return directory if any(directory.parent.glob("**/extension/vector.control")) else None


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PostgresServer:
    """A context manager that runs a new cluster. `settings` are lines for postgresql.conf."""

    def __init__(self, *settings):
        self.port = find_free_port()
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._directory = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
        self._binaries = find_postgres_binaries()
        (self._directory / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._directory, self._user)
        self._run_program(
            "initdb", "-Utester", "--pwfile=password", "-Ascram-sha-256", "-EUTF8", "-N"
        )
        network_settings = [
            "listen_addresses='127.0.0.1'",
            f"port={self.port}",
            "unix_socket_directories=''",
        ]
        with (self._directory / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{line}\n" for line in [*network_settings, *settings])

    def __enter__(self):
        self.start_server()
        return self

    def __exit__(self, *_):
        self.simulate_crash()
        shutil.rmtree(self._directory)

    def start_server(self):
        self._run_program("pg_ctl", "start", "--log=log")

    def simulate_crash(self):
        self._run_program("pg_ctl", "stop", "--mode=immediate")

    @contextmanager
    def suspend_processes(self, process_ids=None):
        """Stops these processes with SIGSTOP, or by default all of the server's."""
        if process_ids is None:
            postmaster_id = int((self._directory / "data/postmaster.pid").read_text().split()[0])
            backends = self.execute_sql("SELECT pid FROM pg_stat_activity")
            process_ids = [postmaster_id, *(process_id for (process_id,) in backends)]
        _send_signal(process_ids, signal.SIGSTOP)
        try:
            yield
        finally:
            _send_signal(process_ids, signal.SIGCONT)

    @contextmanager
    def lose_commits(self):
        """Discards the block's commits, as a failover to a lagging replica would."""
        self.simulate_crash()
        subprocess.run(["cp", "-a", "data", "replica"], cwd=self._directory, check=True)
        self.start_server()
        yield
        self.simulate_crash()
        shutil.rmtree(self._directory / "data")
        (self._directory / "replica").rename(self._directory / "data")
        self.start_server()

    def execute_sql(self, query, values=None):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(query, values)
            return cursor.fetchall() if cursor.description else None

    def _run_program(self, program, *flags):
        subprocess.run(
            [self._binaries / program, "--pgdata=data", *flags],
            check=True,
            cwd=self._directory,
            user=self._user,
            stdout=subprocess.DEVNULL,
        )


def _send_signal(process_ids, signal_number):
    for process_id in process_ids:
        with suppress(ProcessLookupError):
            os.kill(process_id, signal_number)
