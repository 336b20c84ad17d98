"""The cost of each request that reads much, with some data stored and with ten times as much.

.venv/bin/python -m benchmarks.growth [sqlite postgresql redis] [--events 10000000]

The two gateways take turns, and each figure is a median of whole requests over HTTP.
"""

import argparse
import asyncio
import itertools
import operator
import random
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import asyncpg
import msgspec
import redis
import uvloop

from benchmarks.processor_time import times_of
from benchmarks.stage import Stage, processor_seconds
from benchmarks.wire import Client
from gateway.activity.events import LOG
from gateway.activity.index import ActivityIndex
from gateway.base.clock import Clock
from gateway.store.contract import Append, Put
from gateway.store.engines import open_store
from tests.support.stores import ENGINES

SCALES = (1, 10)
FEW_EVENTS, MEMORIES, SESSIONS, DECISIONS = 100_000, 9_000, 900, 500  # at the first scale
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


async def size_of(url):
    if url.startswith("postgresql"):
        connection = await asyncpg.connect(url)
        await connection.execute(
            "VACUUM (ANALYZE, SKIP_LOCKED)"
        )  # which the server would soon begin by itself
        size = await connection.fetchval("SELECT pg_database_size(current_database())")
        await connection.close()
        return size
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            return client.info()["used_memory"]
    return Path(url.removeprefix("sqlite:///")).stat().st_size  # noqa: ASYNC240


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


async def filled(stage, engine, scale, events):
    url = stage.store(engine)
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
    store, empty = await open_store(url, Clock()), await size_of(url)
    rate = await fill_activity(store, events)
    each = (await size_of(url) - empty) / events
    print(f"{events:,} events: {each:.0f} bytes each, indexed at {rate:,.0f} a second", flush=True)
    for table, count in (("memories", MEMORIES), ("sessions", SESSIONS), ("decisions", DECISIONS)):
        await copy_newest(store, table, count * scale)
    await store.close()
    gateway = stage.gateway(upstreams, **config)
    gateway.echo = await Client.connect(gateway.port, "modern", "up__echo", key_of("agent7"))
    gateway.remember = await Client.connect(gateway.port, "modern", "memory__remember", key_of("user7"))
    gateway.events = events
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


async def main(stage, engine, many_events):
    sizes, numbers = zip(SCALES, (FEW_EVENTS, many_events), strict=True), itertools.count()
    gateways = [await filled(stage, engine, *size) for size in sizes]
    for gateway in gateways:
        await until_idle(gateway)

    async def remember(gateway):
        assert "isError" not in await gateway.remember.call(1, {"memory": f"Note {next(numbers)}"})

    async def initialize(gateway):
        (await Client.connect(gateway.port, "legacy", None, key_of("user7"))).transport.close()

    async def call(gateway):
        await gateway.echo.echo(1, "What is the status of order A-1001?")

    await compare("tools/call", gateways, call)
    await compare("memory__remember", gateways, remember)
    await compare("initialize", gateways, initialize)
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        for name, (caller, path) in LISTS.items():

            async def get(gateway, caller=caller, path=path):
                url, headers = f"http://127.0.0.1:{gateway.port}/v1/{path}", {"X-API-Key": key_of(caller)}
                async with http.get(url, headers=headers) as response:
                    body = msgspec.json.decode(await response.read())
                if path.endswith("summary?since=30d"):
                    assert body["complete"] and body["events"] >= gateway.events
                assert not path.startswith(("decisions", "memories")) or len(body["items"]) == 1

            await compare(name, gateways, get)
    for gateway in gateways:
        gateway.key = key_of("agent7")
    rounds = SimpleNamespace(connections=32, seconds=0.2, rounds=100)
    small, large = await times_of(gateways, "modern", rounds, "up__echo")
    ratio = statistics.median(map(operator.truediv, large, small))
    small, large = statistics.median(small), statistics.median(large)
    print(f"{'a call, in processor time':52}{small:7.0f} µs{large:7.0f} µs{ratio:6.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engines", nargs="*", default=ENGINES)
    parser.add_argument("--events", type=int, default=10 * FEW_EVENTS, help="in the larger store")
    options = parser.parse_args()
    for engine in options.engines:
        print(f"== {engine}", flush=True)
        with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
            uvloop.run(main(stage, engine, options.events))
