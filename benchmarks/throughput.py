"""Calls a second through the gateway, against a bare pass-through proxy in the same run.

    .venv/bin/python -m benchmarks.throughput

The proxy under test has the first core to itself, with all of its threads. The load and the
upstream share the second. Rounds alternate between the subjects, so drift affects all alike.
"""

import argparse
import os
import re
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import uvloop

from benchmarks.wire import measure

ERAS = ("modern", "legacy")
CONFIG = """
server: {{port: {port}}}
limits: {{requests_per_second: 1000000}}
upstreams:
  modern: {{url: "http://127.0.0.1:{modern}/mcp"}}
  legacy: {{url: "http://127.0.0.1:{legacy}/mcp"}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start(stack, core, port, *arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    for _ in range(200):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process
        time.sleep(0.05)
    raise SystemExit(f"{arguments[0]} did not start")


def start_subjects(stack, folder):
    """The agent key, and for each subject its port, the client's era and the tool's name."""
    proxy_core, load_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {load_core})
    upstreams = {era: free_port() for era in ERAS}
    for era, port in upstreams.items():
        start(stack, load_core, port, "benchmarks.wire", port, era)
    bare, port = free_port(), free_port()
    start(
        stack, proxy_core, bare, "benchmarks.passthrough", bare, f"http://127.0.0.1:{upstreams['modern']}/mcp"
    )
    (folder / "gateway.yaml").write_text(CONFIG.format(port=port, **upstreams))
    gateway = start(stack, proxy_core, port, "gateway", "serve", "-c", folder / "gateway.yaml")
    key = next(found[0] for line in gateway.stdout if (found := re.search(r"sk-csa-\w+", line)))
    pairs = {f"{client} to {server}": (port, client, f"{server}__echo") for client in ERAS for server in ERAS}
    return key, {"pass-through": (bare, "modern", "echo"), **pairs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--connections", type=int, default=32)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        key, subjects = start_subjects(stack, Path(name))
        runs = {subject: [] for subject in subjects}
        for seconds in [1, *[options.seconds] * options.rounds]:  # the first round warms up
            for subject, target in subjects.items():
                runs[subject].append(uvloop.run(measure(*target, key, options.connections, seconds)))
        with closing(sqlite3.connect(Path(name) / "data" / "gateway.db")) as db:
            (recorded,) = db.execute("SELECT count(*) FROM entries WHERE log = 'activity'").fetchone()

    made = sum(
        calls for subject, results in runs.items() if subject != "pass-through" for calls, _, _ in results
    )
    if recorded != made:
        raise SystemExit(f"{made} calls were answered, but {recorded} were recorded")
    yardstick = statistics.median(rate for _, rate, _ in runs["pass-through"][1:])
    print(f"{'':18}{'calls/s':>9}{'range':>16}{'ratio':>7}{'median ms':>11}")
    for subject, results in runs.items():
        _, rates, latencies = zip(*results[1:], strict=True)
        rate, spread = statistics.median(rates), f"{min(rates):.0f}-{max(rates):.0f}"
        latency = statistics.median(latencies) * 1000
        print(f"{subject:18}{rate:9.0f}{spread:>16}{rate / yardstick:7.2f}{latency:11.2f}")
    print(f"All {made} calls through the gateway were recorded.")


if __name__ == "__main__":
    main()
