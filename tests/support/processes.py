"""Real programs for the tests to talk to, each on loopback and ended by its id."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis
import trustme

from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]
NODE_MODULES = ROOT / ".tools" / "node_modules"
METADATA = "/.well-known/oauth-authorization-server"


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def node_package(name, scope="@modelcontextprotocol"):
    path = NODE_MODULES / scope / name
    if not shutil.which("node") or not path.exists():
        missing(f"Node with {Path(scope, name)} (scripts/install-node-tools)")
    return path


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


@contextmanager
def listening(command, port, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            deadline = time.monotonic() + 60
            while not _accepts(port):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def sdk_stdio(era, **settings):
    return {
        "command": sys.executable,
        "args": ["-m", "tests.servers.sdk", era, "stdio"],
        "cwd": str(ROOT),
        **settings,
    }


@contextmanager
def sdk_http(era, transport="http"):
    port = free_port()
    with listening([sys.executable, "-m", "tests.servers.sdk", era, transport, port], port, cwd=ROOT):
        yield {"url": f"http://127.0.0.1:{port}/mcp"}


def unruly(*arguments, **settings):
    script = str(ROOT / "tests" / "servers" / "unruly.py")
    return {"command": sys.executable, "args": ["-S", script, *arguments], **settings}


class RedisServer:
    """REDIS_SERVER may name another program, such as valkey-server."""

    def __init__(self, folder, *options):
        self.program = shutil.which(os.environ.get("REDIS_SERVER", "redis-server")) or missing("redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._options = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", "", *options]

    @contextmanager
    def running(self):
        with listening([self.program, *self._options], self.port, stdout=subprocess.DEVNULL) as self.process:
            yield self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def command(self, *words):
        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*words)


@contextmanager
def sentinel(folder, primary, *lines):
    """It watches `primary` under the name main. Yields its port."""
    port, file = free_port(), folder / f"sentinel-{os.urandom(4).hex()}.conf"
    own = [
        f"port {port}",
        "bind 127.0.0.1",
        f"dir {folder}",
        f"sentinel monitor main 127.0.0.1 {primary.port} 1",
    ]
    file.write_text("\n".join([*own, *lines, ""]))
    with listening([primary.program, file, "--sentinel"], port, stdout=subprocess.DEVNULL):
        yield port


class Proxy:
    """Debian's tinyproxy, which wants a password."""

    PASSWORD = "proxy-pass-7"

    def __init__(self, folder):
        self._program = shutil.which("tinyproxy") or missing("tinyproxy")
        self.port, self._folder = free_port(), folder
        self.url = f"http://gateway:{self.PASSWORD}@127.0.0.1:{self.port}"

    @property
    def requests(self):
        """The request lines that it has been sent."""
        return re.findall(
            r"Request \(file descriptor \d+\): (\w+ \S+)", (self._folder / "proxy.log").read_text()
        )

    @contextmanager
    def running(self):
        lines = [f"Port {self.port}", "Listen 127.0.0.1", "Timeout 60", "LogLevel Connect"]
        lines += [f"BasicAuth gateway {self.PASSWORD}", f'LogFile "{self._folder}/proxy.log"', ""]
        (self._folder / "proxy.conf").write_text("\n".join(lines))
        with listening([self._program, "-d", "-c", self._folder / "proxy.conf"], self.port) as process:
            yield self
            process.kill()  # it would wait for its open connections


@contextmanager
def nginx(folder, port, prefix, gateway_ports):
    """The example configuration, with TLS and under a path prefix. Its authority is in ca.pem."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or missing("nginx")
    (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    site = (ROOT / "config" / "nginx.conf").read_text()
    as_it_is = "proxy_pass http://gateways; proxy_set_header Host $http_host;"
    for old, new in {
        "gateway-a:3000": f"127.0.0.1:{gateway_ports[0]} max_fails=0",
        "gateway-b:3000": f"127.0.0.1:{gateway_ports[-1]} max_fails=0",
        "listen 8080;": f"listen 127.0.0.1:{port} ssl; ssl_certificate tls.pem; ssl_certificate_key tls.pem;",
        "http://gateways;": "http://gateways/;",
        "location / ": f"location = {METADATA}{prefix} {{ {as_it_is} }} location {prefix}/ ",
    }.items():
        assert old in site
        site = site.replace(old, new)
    own = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {own} {site} }}")
    with listening([program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"], port):
        yield


class GatewayProcess:
    """`mcp-gateway serve`, as an operator runs it."""

    def __init__(self, folder, config, command=(sys.executable, "-m", "gateway")):
        self.port = config.get("server", {}).get("port") or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.file, self._command = folder / f"gateway-{self.port}.yaml", command
        self._log = folder / f"gateway-{self.port}.log"
        self.file.write_text(
            json.dumps({**config, "server": {**config.get("server", {}), "port": self.port}})
        )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def upstreams_heard_of(self):
        return {line["upstream"] for state in ("up", "down") for line in self.logged(f"upstream is {state}")}

    def logged(self, event):
        lines = [json.loads(line) for line in self.log.split("\n")[:-1]]
        return [line for line in lines if line["event"] == event]

    @contextmanager
    def running(self):
        command = [*self._command, "serve", "-c", self.file]
        with (
            self._log.open("a") as log,
            listening(
                command, self.port, stdout=subprocess.PIPE, stderr=log, text=True, cwd=self.file.parent
            ) as self.process,
        ):
            self.printed = ""
            for line in self.process.stdout:
                self.printed += line
                if "Content-Type" in line:
                    break
            self.keys = re.findall(r"key +(sk-\S+)", self.printed)
            yield self
