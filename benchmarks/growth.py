"""The cost of each request that reads much, with some data stored and with ten times as much.

.venv/bin/python -m benchmarks.growth [sqlite redis]

The two gateways take turns, and each figure is a median of whole requests over HTTP.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import msgspec
import redis
import uvloop

from benchmarks.stage import Stage, processor_seconds
from benchmarks.wire import Client
from gateway.activity.events import LOG
from gateway.activity.index import ActivityIndex
from gateway.base.clock import Clock
from gateway.store.contract import Append, Put
from gateway.store.engines import open_store

SCALES = (1, 10)
EVENTS, MEMORIES, SESSIONS, DECISIONS = 100_000, 9_000, 900, 500  # at the first scale
USERS, TOOLS, DAYS, ROUNDS = 200, 40, 29, 31
TOKENS = [
    {"principal": "root", "roles": ["admin"]},
    {"principal": "user7"},
    {"principal": "agent7", "kind": "agent", "owner": "user7"},
    {"principal": "approver", "roles": ["approver"], "groups": ["finance"]},
]
RULES = [
    {"name": group, "tools": ["*"], "when": f"has(args.{group})", "effect": "approve", "approvers": [group]}
    for group in ("finance", "legal")
]
LISTS = {
    "summary of 30 days": ("root", "activity/summary?since=30d"),
    "summary of 24 hours": ("root", "activity/summary"),
    "summary of one tool": ("root", "activity/summary?since=30d&tool=up__tool_3"),
    "a user's summary, agents included": ("user7", "activity/summary?since=30d&owner=user7"),
    "activity": ("root", "activity"),
    "a user's activity, of a tool that only others use": ("user7", "activity?tool=up__tool_7"),
    "activity by owner": ("root", "activity?owner=user7"),
    "activity by a glob, failed": ("root", "activity?tool=up__tool_1*&failed=true"),
    "activity by upstream and rule, with no match": ("root", "activity?upstream=up&rule=others"),
    "activity until 20 days ago, of two outcomes": ("root", "activity?until=20d&outcome=denied,tool_error"),
    "an approver's one call, behind another group's": ("approver", "decisions?status=pending_approval"),
    "one shared memory, behind private ones": ("root", "memories?scope=shared"),
}


def key_of(name):
    return f"{name}-key-for-benchmarks"


def size_of(url):
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            return client.info()["used_memory"]
    return Path(url.removeprefix("sqlite:///")).stat().st_size


async def fill_activity(store, count):
    """Copies of a real event: from users and their agents, evenly over the days, one in ten a failure."""
    sample, chance = msgspec.json.decode((await store.read(LOG, limit=1))[0].value), random.Random(1)
    first = time.time() - DAYS * 86400
    for start in range(0, count, 1000):
        writes = []
        for number in range(start, start + 1000):
            user, tool, by_agent = chance.randrange(USERS), chance.randrange(TOOLS), chance.random() < 0.5
            upstream = "other" if user == tool or tool >= 30 else "up"
            event = sample | {
                "id": f"evt_{chance.getrandbits(96):024x}",
                "principal": f"agent{user}" if by_agent else f"user{user}",
                "owner": f"user{user}" if by_agent else None,
                "facts": {"kind": "agent", "owner": f"user{user}"} if by_agent else {},
                "upstream": upstream,
                "tool": f"{upstream}__tool_{tool}",
                "rule": "others" if upstream == "other" else None,
                "outcome": chance.choices(["ok", "tool_error", "denied"], [90, 7, 3])[0],
                "duration_ms": round(chance.lognormvariate(4, 1), 3),
            }
            writes.append(Append(LOG, first + number / count * DAYS * 86400, msgspec.json.encode(event)))
        await store.commit(writes)
    started = time.perf_counter()
    await ActivityIndex(store, Clock()).catch_up()
    return count / (time.perf_counter() - started)


async def copy_newest(store, table, count):
    """It stays in the same indexes, but for that of a memory's text."""
    newest = max([put async for put in store.records(table)], key=lambda put: max(put.indexes.values()))
    indexes = {name: rank for name, rank in newest.indexes.items() if not name.startswith("text:")}
    for start in range(0, count, 100):
        keys = (f"{newest.key}{number}" for number in range(start, start + 100))
        await store.commit([Put(table, key, newest.value, None, newest.expires, indexes) for key in keys])


async def filled(stage, engine, scale):
    url = stage.redis() if engine == "redis" else f"sqlite:///{stage.folder}/{scale}.db"
    (policy := stage.folder / "policy.yaml").write_bytes(msgspec.json.encode({"rules": RULES}))
    config = {
        "store": url,
        "auth": {"tokens": [{"token": key_of(each["principal"]), **each} for each in TOKENS]},
        "policy": {"files": [str(policy)]},
        "approvals": {"hold": "1ms"},
    }
    upstreams = {"up": stage.upstream("modern")}
    gateway = stage.gateway(upstreams, **config)
    echo = await Client.connect(gateway.port, "modern", "up__echo", key_of("agent7"))
    await echo.echo(1, "What is the status of order A-1001?")
    for group in ("finance", "legal"):
        await echo.call(1, {group: True})
    remember = await Client.connect(gateway.port, "legacy", "memory__remember", key_of("user7"))
    for scope in ("shared", "private"):
        await remember.call(1, {"memory": "Deploys go out on Tuesdays.", "scope": scope})
    gateway.process.terminate()
    gateway.process.wait()
    store, empty = await open_store(url, Clock()), size_of(url)
    rate = await fill_activity(store, EVENTS * scale)
    each = (size_of(url) - empty) / (EVENTS * scale)
    print(f"{EVENTS * scale:,} events: {each:.0f} bytes each, indexed at {rate:,.0f} a second", flush=True)
    for table, count in (("memories", MEMORIES), ("sessions", SESSIONS), ("decisions", DECISIONS)):
        await copy_newest(store, table, count * scale)
    await store.close()
    gateway = stage.gateway(upstreams, **config)
    gateway.remember = await Client.connect(gateway.port, "modern", "memory__remember", key_of("user7"))
    return gateway


async def until_idle(gateway):
    """At its start it checks each open decision."""
    while True:
        before = processor_seconds(gateway.process)
        await asyncio.sleep(2)
        if processor_seconds(gateway.process) - before < 0.1:
            return


async def compare(name, gateways, request):
    times = [[] for _ in gateways]
    for _ in range(ROUNDS):
        for own, gateway in zip(times, gateways, strict=True):
            started = time.perf_counter()
            await request(gateway)
            own.append((time.perf_counter() - started) * 1000)
    small, large = map(statistics.median, times)
    print(f"{name:52}{small:7.1f} ms{large:7.1f} ms{large / small:6.2f}", flush=True)


async def main(stage, engine):
    gateways, numbers = [await filled(stage, engine, scale) for scale in SCALES], itertools.count()
    for gateway in gateways:
        await until_idle(gateway)

    async def remember(gateway):
        assert "isError" not in await gateway.remember.call(1, {"memory": f"Note {next(numbers)}"})

    async def initialize(gateway):
        (await Client.connect(gateway.port, "legacy", None, key_of("user7"))).transport.close()

    await compare("memory__remember", gateways, remember)
    await compare("initialize", gateways, initialize)
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        for name, (caller, path) in LISTS.items():

            async def get(gateway, caller=caller, path=path):
                url, headers = f"http://127.0.0.1:{gateway.port}/v1/{path}", {"X-API-Key": key_of(caller)}
                async with http.get(url, headers=headers) as response:
                    body = msgspec.json.decode(await response.read())
                if path.endswith("summary?since=30d"):
                    assert body["complete"] and body["events"] >= EVENTS * SCALES[gateways.index(gateway)]
                assert not path.startswith(("decisions", "memories")) or len(body["items"]) == 1

            await compare(name, gateways, get)


if __name__ == "__main__":
    for engine in sys.argv[1:] or ("sqlite", "redis"):
        print(f"== {engine}", flush=True)
        with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
            uvloop.run(main(stage, engine))
