"""Small calls through the gateway, against a bare pass-through and FastMCP's proxy in the same run.

    .venv/bin/python -m benchmarks.throughput [--fastmcp PYTHON] [--connections 1] [--only SUBJECT]

PYTHON is the interpreter of an environment that has fastmcp, uvloop and httptools.
Each subject takes short turns with the pass-through, so that a noisy machine affects both alike. All of its
processor time counts, also what it does between its turns, such as indexing events. The ratio itself
moves with the machine's state from minute to minute, so each subject's runs are spread over the whole time.
"""

import argparse
import asyncio
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jwt
import uvloop

from benchmarks.credentials import AUTH, credentials_of
from benchmarks.guards import POLICIES, policy_with
from benchmarks.processor_time import ERAS
from benchmarks.stage import Stage, free_port, processor_seconds
from benchmarks.wire import Client

ISSUER = {"issuer": "benchmark", "audience": "gateway", "secret": "a secret for the benchmark alone"}
TURN_SECONDS, PART_SECONDS = 0.25, 6  # a part takes in two rounds of indexing
EVERYTHING = POLICIES["guard on results"] | POLICIES["a label"] | POLICIES["a budget"]


class Subject(NamedTuple):
    servers: list  # whose processor time counts. The first is the one that is called
    key: str = ""
    era: str = "modern"
    tool: str = "modern__echo"


class Tally:
    """Of one subject's turns."""

    def __init__(self, subject):
        self.subject, self.clients, self.latencies, self.seconds = subject, [], [], 0

    def processor_seconds(self):
        return sum(processor_seconds(server.process) for server in self.subject.servers)

    async def take_turn(self, connections, seconds):
        """Every reply is checked. Clients stay connected, unless the subject hangs up on them."""
        (server, *_), key, era, tool = self.subject
        self.clients = [client for client in self.clients if not client.transport.is_closing()]
        while len(self.clients) < connections:
            self.clients.append(await Client.connect(server.port, era, tool, key))
        started = time.perf_counter()
        await asyncio.gather(*(each.call_until(started + seconds, self.latencies) for each in self.clients))
        self.seconds += time.perf_counter() - started


async def costs_of(tallies, options):
    """For each, the processor time of a call in each part of the run."""
    costs = [[] for _ in tallies]
    for tally in tallies:  # to warm up
        await tally.take_turn(options.connections, 1)
    for _ in range(options.parts):
        before = [(tally.processor_seconds(), len(tally.latencies)) for tally in tallies]
        until = time.perf_counter() + PART_SECONDS
        while time.perf_counter() < until:
            for tally in tallies:
                await tally.take_turn(options.connections, TURN_SECONDS)
        for own, tally, (used, calls) in zip(costs, tallies, before, strict=True):
            own.append((tally.processor_seconds() - used) / (len(tally.latencies) - calls))
    return costs


def passthrough(stage):
    return Subject([stage.passthrough(stage.upstream("modern"))], tool="echo")


def fastmcp_proxy(python, stage):
    command = python, "-m", "benchmarks.fastmcp_proxy", (port := free_port()), stage.upstream("modern")["url"]
    return Subject(
        [SimpleNamespace(port=port, process=stage.start(port, *command, subject=True))], tool="echo"
    )


def plain(stage, client="modern", server="modern", engine="sqlite"):
    gateway = stage.gateway({server: stage.upstream(server)}, store=stage.store(engine))
    return Subject([gateway], gateway.key, client, f"{server}__echo")


def with_a_jwt(stage):
    gateway = stage.gateway({"modern": stage.upstream("modern")}, auth={"jwt": [ISSUER]})
    claims = {"iss": "benchmark", "aud": "gateway", "sub": "load", "exp": time.time() + 86400}
    return Subject([gateway], jwt.encode(claims, ISSUER["secret"]))


def with_everything(stage, engine="sqlite"):
    pinned, policy = stage.upstream("modern") | {"pin": "enforce"}, policy_with(stage, "all", EVERYTHING)
    gateway = stage.gateway({"modern": pinned}, auth=AUTH, policy=policy, store=stage.store(engine))
    return Subject([gateway], uvloop.run(credentials_of(gateway))["OAuth token"])


def relayed(stage, engine="sqlite"):
    upstreams, store = {"up": stage.upstream("sessioned")}, stage.store(engine)
    holder, caller = [stage.gateway(upstreams, store=store) for _ in range(2)]
    uvloop.run(
        Tally(Subject([holder], holder.key, tool="up__echo")).take_turn(1, 0.01)
    )  # it takes the session
    return Subject([caller, holder], holder.key, tool="up__echo")


def subjects(fastmcp):
    return {
        "pass-through": passthrough,
        **({"FastMCP": partial(fastmcp_proxy, fastmcp)} if fastmcp else {}),
        **{f"{a} to {b}": partial(plain, client=a, server=b) for a in ERAS for b in ERAS},
        "with a JWT": with_a_jwt,
        "on PostgreSQL": partial(plain, engine="postgresql"),
        "on Redis": partial(plain, engine="redis"),
        "everything on": with_everything,
        "everything on, PostgreSQL": partial(with_everything, engine="postgresql"),
        "relayed": relayed,
        "relayed, PostgreSQL": partial(relayed, engine="postgresql"),
    }


def recorded(config):
    (backup := config.with_suffix(".jsonl")).unlink(missing_ok=True)
    command = [sys.executable, "-m", "gateway", "store", "export", backup, "-c", config]
    subprocess.run(command, check=True, capture_output=True)
    with backup.open() as lines:
        return sum(json.loads(line).get("log") == "activity" for line in lines)


class Figures:
    """Of one subject, over all runs."""

    def __init__(self):
        self.costs, self.ratios, self.latencies, self.seconds = [], [], [], 0

    def measure(self, subject, passthrough, options):
        tally, earlier = Tally(subject), recorded(subject.servers[0].config) if subject.key else 0
        yardstick, own = uvloop.run(costs_of([Tally(passthrough), tally], options))
        calls = len(tally.latencies)
        if subject.key and (stored := recorded(subject.servers[0].config) - earlier) != calls:
            raise SystemExit(f"{calls} calls were answered, but {stored} were recorded")
        self.costs += own
        self.ratios += map(operator.truediv, yardstick, own)
        self.latencies += tally.latencies
        self.seconds += tally.seconds

    def __str__(self):
        used, ratio, latency = map(statistics.median, (self.costs, self.ratios, self.latencies))
        cost = f"{used * 1e6:10.0f}{ratio:7.3f}{min(self.ratios):8.2f}-{max(self.ratios):.2f}"
        return f"{cost}{len(self.latencies) / self.seconds:9.0f}{latency * 1000:11.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fastmcp", metavar="PYTHON")
    parser.add_argument("--only", metavar="SUBJECT", action="append")
    parser.add_argument("--runs", type=int, default=4, help="each starts every subject afresh")
    parser.add_argument("--parts", type=int, default=2, help=f"of {PART_SECONDS} s, in each run")
    parser.add_argument("--connections", type=int, default=32)
    options = parser.parse_args()

    starts = subjects(options.fastmcp)
    figures = {name: Figures() for name in options.only or starts}
    for run in range(1, options.runs + 1):
        print(f"run {run} of {options.runs}", file=sys.stderr)
        for name, own in figures.items():
            with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
                own.measure(starts[name](stage), passthrough(stage), options)
    print(f"{'':27}{'µs a call':>10}{'ratio':>7}{'range':>13}{'calls/s':>9}{'median ms':>11}")
    for name, own in figures.items():
        print(f"{name:27}{own}")


if __name__ == "__main__":
    main()
