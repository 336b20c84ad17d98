"""Small calls through the gateway, against a bare pass-through and FastMCP's proxy in the same run.

    .venv/bin/python -m benchmarks.throughput [--fastmcp PYTHON] [--connections 1]

PYTHON is the interpreter of an environment that has fastmcp, uvloop and httptools.
Rounds alternate between the subjects, so that drift affects all alike. A ratio is taken within a round.
"""

import argparse
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jwt
import uvloop

from benchmarks.stage import Stage, free_port
from benchmarks.wire import measure

ERAS = ("modern", "legacy")
ISSUER = {"issuer": "benchmark", "audience": "gateway", "secret": "a secret for the benchmark alone"}


def start_subjects(stage, fastmcp):
    """The gateways, and for each subject its port, the client's era, the tool's name and the key."""
    upstreams = {era: stage.upstream(era) for era in ERAS}
    subjects = {"pass-through": (stage.passthrough(upstreams["modern"]).port, "modern", "echo", "")}
    if fastmcp:
        command = fastmcp, "-m", "benchmarks.fastmcp_proxy", (port := free_port()), upstreams["modern"]["url"]
        stage.start(port, *command, subject=True)
        subjects["FastMCP"] = port, "modern", "echo", ""
    sqlite, redis = stage.gateway(upstreams), stage.gateway(upstreams, store=stage.redis())
    for client in ERAS:
        for server in ERAS:
            subjects[f"{client} to {server}"] = sqlite.port, client, f"{server}__echo", sqlite.key
    subjects["on Redis"] = redis.port, "modern", "modern__echo", redis.key
    signed = stage.gateway(upstreams, auth={"jwt": [ISSUER]})
    claims = {"iss": "benchmark", "aud": "gateway", "sub": "load", "exp": time.time() + 86400}
    subjects["with a JWT"] = signed.port, "modern", "modern__echo", jwt.encode(claims, ISSUER["secret"])
    return (sqlite, redis, signed), subjects


def recorded(gateway):
    backup = gateway.config.with_suffix(".jsonl")
    command = [sys.executable, "-m", "gateway", "store", "export", backup, "-c", gateway.config]
    subprocess.run(command, check=True, capture_output=True)
    with backup.open() as lines:
        return sum(json.loads(line).get("log") == "activity" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fastmcp", metavar="PYTHON")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--connections", type=int, default=32)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        gateways, subjects = start_subjects(stage, options.fastmcp)
        runs = {subject: [] for subject in subjects}
        for seconds in [1, *[options.seconds] * options.rounds]:  # the first round warms up
            for subject, target in subjects.items():
                runs[subject].append(uvloop.run(measure(*target, options.connections, seconds)))
        stored = sum(map(recorded, gateways))

    made = sum(calls for name, each in runs.items() if subjects[name][3] for calls, _, _ in each)
    if stored != made:
        raise SystemExit(f"{made} calls were answered, but {stored} were recorded")
    yardsticks = [rate for _, rate, _ in runs["pass-through"][1:]]
    print(f"{'':18}{'calls/s':>9}{'range':>16}{'ratio':>7}{'median ms':>11}")
    for subject, results in runs.items():
        _, rates, latencies = zip(*results[1:], strict=True)
        rate, spread = statistics.median(rates), f"{min(rates):.0f}-{max(rates):.0f}"
        ratio = statistics.median(map(operator.truediv, rates, yardsticks))
        latency = statistics.median(latencies) * 1000
        print(f"{subject:18}{rate:9.0f}{spread:>16}{ratio:7.3f}{latency:11.3f}")
    print(f"All {made} calls through the gateway were recorded.")


if __name__ == "__main__":
    main()
