"""The processor time of one small call, for several copies of the source: what a change costs or gains.

    git worktree add ../before HEAD
    .venv/bin/python -m benchmarks.processor_time ../before .

Short rounds alternate between the copies, so that a noisy machine affects all alike.
A ratio is taken within a round, against the first copy.
"""

import argparse
import asyncio
import operator
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.stage import Stage, processor_seconds
from benchmarks.wire import Client

ERAS = ("modern", "legacy")


async def microseconds_per_call(gateway, clients, seconds):
    before, deadline, calls = processor_seconds(gateway.process), time.perf_counter() + seconds, []
    await asyncio.gather(*(client.call_until(deadline, calls) for client in clients))
    return (processor_seconds(gateway.process) - before) / len(calls) * 1e6


async def times_of(gateways, era, options, tool=None):
    """For each gateway, one time for each round. Clients stay connected, so no round opens a session."""
    subjects = [
        (
            gateway,
            [
                await Client.connect(gateway.port, era, tool or f"{era}__echo", gateway.key)
                for _ in range(options.connections)
            ],
        )
        for gateway in gateways
    ]
    rounds = [
        [await microseconds_per_call(*subject, seconds) for subject in subjects]
        for seconds in [1, *[options.seconds] * options.rounds]
    ]
    return list(zip(*rounds[1:], strict=True))  # the first round warms up


def rounds_parser(description):
    """With the options that `times_of` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--connections", type=int, default=32)
    return parser


def main():
    parser = rounds_parser(__doc__)
    parser.add_argument("sources", nargs="+", type=Path, help="folders that hold a gateway package")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        upstreams = {era: stage.upstream(era) for era in ERAS}
        gateways = [stage.gateway(upstreams, source=source) for source in options.sources]
        print(f"{'':18}{'µs a call':>10}{'ratio':>7}{'quartiles':>14}")
        for era in ERAS:
            times = uvloop.run(times_of(gateways, era, options))
            for source, own in zip(options.sources, times, strict=True):
                low, ratio, high = statistics.quantiles(map(operator.truediv, own, times[0]))
                pair, median = f"{era} to {era}", statistics.median(own)
                print(f"{pair:18}{median:10.0f}{ratio:7.3f}{low:8.3f}-{high:.3f}  {source}")


if __name__ == "__main__":
    main()
