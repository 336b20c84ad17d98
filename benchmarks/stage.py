"""Starts the processes of a benchmark on loopback, and ends them.

When pinned, a subject has the first core to itself, with all of its threads. The load, the upstreams
and the store's server share the second.
"""

import compileall
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from tests.support.postgres import PostgresServer, own_folder

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def memory_of(process):
    """Resident megabytes: now, and at the peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return [int(re.search(rf"{name}:\s+(\d+)", status)[1]) / 1024 for name in ("VmRSS", "VmHWM")]


def processor_seconds(process):
    """Of all its threads, in the kernel too."""
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


class Stage(ExitStack):
    def __init__(self, folder, pinned=True):
        super().__init__()
        self.folder = folder
        cores = sorted(os.sched_getaffinity(0))
        self._subject, self._load = ({cores[0]}, {cores[1]}) if pinned else (cores, cores)
        self.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, self._load)

    def start(self, port, *command, subject=False, cwd=ROOT):
        cores = self._subject if subject else self._load
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=self.enter_context((self.folder / f"{port}.log").open("a")),
            text=True,
            cwd=cwd,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        self.enter_context(process)
        self.callback(process.terminate)
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return process
            time.sleep(0.005)
        raise SystemExit(f"{command} did not start:\n{(self.folder / f'{port}.log').read_text()}")

    def upstream(self, era, tools=1):
        port = free_port()
        self.start(port, sys.executable, "-m", "benchmarks.wire", port, era, tools)
        return {"url": f"http://127.0.0.1:{port}/mcp"}

    def passthrough(self, upstream):
        command = sys.executable, "-m", "benchmarks.passthrough", (port := free_port()), upstream["url"]
        return SimpleNamespace(port=port, process=self.start(port, *command, subject=True), key="")

    def redis(self, *more):
        port = free_port()
        options = (
            f"--bind 127.0.0.1 --port {port} --appendonly yes --appenddirname {port} --logfile redis.log"
        )
        self.start(port, "redis-server", *options.split(), "--save", "", "--dir", self.folder, *more)
        return f"redis://127.0.0.1:{port}"

    def postgresql(self):
        """With its default settings, so every commit is synced."""
        return self.enter_context(PostgresServer(self.enter_context(own_folder())).running()).url

    def store(self, engine):
        return f"sqlite:///{self.folder}/{free_port()}.db" if engine == "sqlite" else getattr(self, engine)()

    def gateway(self, upstreams, source=ROOT, **config):
        compileall.compile_dir(source / "gateway", quiet=1)  # as pip does on installing
        port, started = free_port(), time.perf_counter()
        file = self.folder / f"{port}.yaml"
        own = {
            "store": f"sqlite:///{port}.db",
            "limits": {"requests_per_second": 10**6},
            "policy": {"files": [str(Path(__file__).with_name("policy.yaml"))]},
            "upstreams": upstreams,
        }
        file.write_text(json.dumps(own | config | {"server": {"port": port, **config.get("server", {})}}))
        command = sys.executable, "-m", "gateway", "serve", "-c", file
        process = self.start(port, *command, subject=True, cwd=source)
        printed = ""
        while "Try it" not in printed:
            printed += process.stdout.readline() or sys.exit((self.folder / f"{port}.log").read_text())
        admin, agent = re.findall(r"key +(sk-\S+)", printed) or (None, None)
        seconds = time.perf_counter() - started
        return SimpleNamespace(
            port=port, process=process, config=file, admin=admin, key=agent, seconds=seconds
        )
