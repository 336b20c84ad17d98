"""A real PostgreSQL, its standby, and PgBouncer, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.ports import free_port
from tests.support.processes import is_running, listening, missing

PASSWORD = "store-pass-3"
# Neither program runs as root.
AS_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    """POSTGRES_BIN may name the folder of another version. Debian keeps its own off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ.get("POSTGRES_BIN", ""), *map(str, debian), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders))) or missing(name)


@contextmanager
def own_folder():
    """Not under pytest's, which another user cannot enter."""
    with tempfile.TemporaryDirectory(prefix="postgres-", ignore_cleanup_errors=True) as name:
        if AS_USER:
            shutil.chown(name, AS_USER["user"])
        yield Path(name)


class PostgresServer:
    """The gateway's user owns its database, has a password, and is no superuser."""

    def __init__(self, folder, standby_of=None, **settings):
        self.port, self.folder = free_port(), folder
        self.url = f"postgresql://gateway:{PASSWORD}@127.0.0.1:{self.port}/gateway"
        own = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        self._options = [f"--{name}={value}" for name, value in (own | settings).items()]
        self._is_new = standby_of is None
        if standby_of:
            self._run("pg_basebackup", *standby_of._address(), "-D", "data", "-R", "-c", "fast", "--no-sync")
        else:
            self._run(
                "initdb", "-U", "postgres", "-E", "UTF8", "--locale=C", "--no-sync", "-A", "trust", "data"
            )
            rules = folder / "data" / "pg_hba.conf"
            rules.write_text("host all gateway 127.0.0.1/32 scram-sha-256\n" + rules.read_text())

    @contextmanager
    def running(self):
        command = [program("postgres"), "-D", "data", *self._options]
        with (
            (self.folder / "log").open("a") as log,
            listening(command, self.port, cwd=self.folder, stderr=log, **AS_USER) as self.process,
        ):
            try:
                self._until_ready()
                if self._is_new:
                    role = f"CREATE ROLE gateway LOGIN PASSWORD '{PASSWORD}'"
                    self.sql(role, "CREATE DATABASE gateway OWNER gateway", database="postgres")
                    self._is_new = False
                yield self
            finally:
                self.process.send_signal(signal.SIGINT)  # at SIGTERM it would wait for its clients

    def sql(self, *statements, database="gateway"):
        commands = [word for statement in statements for word in ("-c", statement)]
        return self._run(
            "psql", *self._address(), "-XAtq", "-v", "ON_ERROR_STOP=1", "-d", database, *commands
        )

    def empty(self):
        others = "FROM pg_stat_activity WHERE usename = 'gateway'"
        self.sql(f"SELECT pg_terminate_backend(pid) {others}", "DROP SCHEMA IF EXISTS mcp_gateway CASCADE")

    def kill(self):
        """With all of its processes, each of which leads a group of its own."""
        self.process.send_signal(signal.SIGSTOP)
        children = self.children()
        for pid in children:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        deadline = time.monotonic() + 30
        while any(map(is_running, children)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def children(self):
        found = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True, text=True)
        return list(map(int, found.stdout.split()))

    def promote(self):
        assert self.sql("SELECT pg_promote()") == "t"

    def _address(self):
        return "-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"

    def _until_ready(self):
        deadline = time.monotonic() + 120
        while subprocess.run([program("pg_isready"), "-q", *self._address()]).returncode:
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.folder / "log"
            ).read_text()
            time.sleep(0.02)

    def _run(self, name, *arguments):
        done = subprocess.run(
            [program(name), *arguments], cwd=self.folder, capture_output=True, text=True, **AS_USER
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


@contextmanager
def pgbouncer(server, mode):
    """Yields its URL."""
    port, folder = free_port(), server.folder
    (folder / "users.txt").write_text(f'"gateway" "{PASSWORD}"\n')
    lines = [
        "[databases]",
        f"gateway = host=127.0.0.1 port={server.port}",
        "[pgbouncer]",
        f"pool_mode = {mode}",
    ]
    lines += [
        "listen_addr = 127.0.0.1",
        f"listen_port = {port}",
        "unix_socket_dir =",
        "default_pool_size = 40",
    ]
    lines += ["auth_type = scram-sha-256", "auth_file = users.txt", ""]
    (folder / "pgbouncer.ini").write_text("\n".join(lines))
    with listening([program("pgbouncer"), "-q", "pgbouncer.ini"], port, cwd=folder, **AS_USER) as process:
        yield server.url.replace(f":{server.port}/", f":{port}/")
        process.kill()  # it may wait for its clients
