"""The processor time of one small call, by the kind of credential that it comes with.

One gateway takes short rounds with each in turn. A ratio is taken within a round, against the first.
"""

import operator
import statistics
import tempfile
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import uvloop

from benchmarks.processor_time import rounds_parser, times_of
from benchmarks.stage import Stage
from tests.support.harness import Harness
from tests.support.oauth import personal_key, signed_in_client
from tests.support.visitor import Visitor

AUTH = {"oauth": {"enabled": True}, "personal_keys": {"enabled": True}}


async def credentials_of(gateway):
    async with aiohttp.ClientSession() as http:
        harness = Harness(http, f"http://127.0.0.1:{gateway.port}")
        harness.port = gateway.port
        await (person := Visitor(http, harness)).sign_in(gateway.admin)
        return {
            "service agent's key": gateway.key,
            "personal key": (await personal_key(harness, gateway.admin))["key"],
            "OAuth token": (await signed_in_client(harness, person)).token,
        }


def main():
    parser = rounds_parser(__doc__)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        gateway = stage.gateway({"modern": stage.upstream("modern")}, auth=AUTH)
        keys = uvloop.run(credentials_of(gateway))
        callers = [SimpleNamespace(**vars(gateway) | {"key": key}) for key in keys.values()]
        times = uvloop.run(times_of(callers, "modern", options))
    print(f"{'':22}{'µs a call':>10}{'ratio':>7}{'quartiles':>14}")
    for name, own in zip(keys, times, strict=True):
        low, ratio, high = statistics.quantiles(map(operator.truediv, own, times[0]))
        print(f"{name:22}{statistics.median(own):10.0f}{ratio:7.3f}{low:8.3f}-{high:.3f}")


if __name__ == "__main__":
    main()
