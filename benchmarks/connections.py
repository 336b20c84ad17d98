"""What `connect` costs: the processor time of one small call, and the memory of each account in use."""

import operator
import statistics
import tempfile
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.processor_time import ERAS, rounds_parser, times_of
from benchmarks.stage import Stage, memory_of
from tests.support.connections import paste
from tests.support.harness import Harness


async def connect_people(gateway, era, count):
    """Each of them makes one call. Returns the last one's key."""
    async with aiohttp.ClientSession() as http:
        harness = Harness(http, f"http://127.0.0.1:{gateway.port}")
        for number in range(count):
            person = {"principal": f"{era}-{number}-of-{count}"}
            key = (await harness.rest("POST", "/v1/keys", gateway.admin, json=person))[1]["key"]
            await paste(harness, key, f"the-token-of-{number}", era)
            client = await harness.connect("modern", key)
            assert "isError" not in await client.call(f"{era}__echo", text="hello", times=1)
    return key


def main():
    parser = rounds_parser(__doc__)
    parser.add_argument("--people", type=int, default=200)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        upstreams = {era: stage.upstream(era) for era in ERAS}
        plain = stage.gateway(upstreams)
        connected = stage.gateway({era: each | {"connect": {"token": {}}} for era, each in upstreams.items()})
        for era in ERAS:
            uvloop.run(connect_people(connected, era, 1))  # for what is loaded only once
            before = memory_of(connected.process)[0]
            connected.key = uvloop.run(connect_people(connected, era, options.people))
            each = (memory_of(connected.process)[0] - before) / options.people * 1024
            without, through = uvloop.run(times_of([plain, connected], era, options))
            ratio = statistics.median(map(operator.truediv, through, without))
            print(f"{era}: {ratio:.3f} times the time, {each:.0f} KB an account")


if __name__ == "__main__":
    main()
