"""What guards, labels and budgets cost a small call, and what a large guarded result does to other calls.

    .venv/bin/python -m benchmarks.guards

Short rounds alternate between gateways, as in processor_time.py.
"""

import asyncio
import json
import operator
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.processor_time import rounds_parser, times_of
from benchmarks.stage import Stage
from benchmarks.wire import Client

FIND = {"name": "find", "tools": ["*"], "find": ["secrets", "card"]}
POLICIES = {
    "guard on results": {"guards": [FIND]},
    "on arguments too": {"guards": [FIND | {"check": ["arguments", "results"]}]},
    "a label": {"labels": [{"tools": ["*"], "add": "seen"}]},
    "a rule on labels": {"rules": [{"tools": ["*"], "when": "'other' in labels", "effect": "deny"}]},
    "a budget": {"budgets": [{"tools": ["*"], "cost": "args.times", "limit": 10**12, "per": "1d"}]},
}
_ROW = {"id": 81234, "name": "Oak desk", "note": "Ships in three days"}
TEXTS = {
    "prose": "The desk arrived on 3 May, and it is sturdy. " * 20 + "\n",
    "a card a line": "Order 81234 was paid with 4111 1111 1111 1111 on 3 May, and has been sent.\n",
    "JSON, a card a row": json.dumps(_ROW | {"card": "4111111111111111"}) + ",",
}


def policy_with(stage, name, policy):
    (file := stage.folder / f"{name}.yaml").write_text(json.dumps(policy))
    return {"files": [str(file), str(Path(__file__).with_name("policy.yaml"))]}


async def beside_a_large_call(gateway, unit, mebibytes, connections):
    """The seconds of the large call, and the latencies of the small ones made meanwhile."""
    large, *small = [
        await Client.connect(gateway.port, "modern", "modern__echo", gateway.key)
        for _ in range(1 + connections)
    ]
    around, text = ["[", "0]"] if unit.startswith("{") else ["", ""], unit * 4
    arguments = {"text": text, "times": (mebibytes << 20) // len(json.dumps(text)), "around": around}
    calling, latencies = asyncio.create_task(large.call(1, arguments)), []

    async def keep_calling(client):
        while not calling.done():
            await client.call_until(time.perf_counter() + 0.001, latencies)

    await asyncio.gather(*map(keep_calling, small))
    text = calling.result()["content"][0]["text"]
    assert "4111" not in text and len(text) > mebibytes << 19
    return large.took, latencies


def main():
    options = rounds_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        upstreams = {"modern": stage.upstream("modern")}
        gateways = {"neither": stage.gateway(upstreams)}
        gateways |= {
            name: stage.gateway(upstreams, policy=policy_with(stage, name, policy))
            for name, policy in POLICIES.items()
        }
        times = uvloop.run(times_of(list(gateways.values()), "modern", options))
        print(f"{'':20}{'µs a call':>10}{'throughput':>12}")
        for name, own in zip(gateways, times, strict=True):
            share = statistics.median(map(operator.truediv, times[0], own))
            print(f"{name:20}{statistics.median(own):10.0f}{share:12.2f}")
        print(f"\n{'':20}{'MiB':>4}{'seconds':>9}{'other calls: median':>21}{'slowest':>9}")
        guarded = gateways["guard on results"]
        for name, gateway, unit in [
            ("no guard", gateways["neither"], TEXTS["prose"]),
            *((n, guarded, u) for n, u in TEXTS.items()),
        ]:
            uvloop.run(beside_a_large_call(gateway, unit, 1, 1))  # starts a worker
            for mebibytes in (1, 10):
                took, others = uvloop.run(beside_a_large_call(gateway, unit, mebibytes, 1))
                median, slowest = statistics.median(others) * 1000, max(others) * 1000
                print(f"{name:20}{mebibytes:4}{took:9.2f}{median:18.1f} ms{slowest:6.0f} ms")


if __name__ == "__main__":
    main()
