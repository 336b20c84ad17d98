"""Large results, a large catalog, a long history, many streams, and start-up.

.venv/bin/python -m benchmarks.scale [start result catalog history streams]
"""

import asyncio
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.stage import Stage, memory_of
from benchmarks.wire import Client, measure
from gateway.activity.events import LOG
from gateway.activity.index import ActivityIndex
from gateway.base.clock import Clock
from gateway.store.contract import Append
from gateway.store.sqlite.store import SqliteStore

ERAS = ("modern", "legacy")
RESULT_MIB, STREAMS, EVENTS = 10, 5000, 1_000_000


async def start(stage):
    upstreams = {"modern": stage.upstream("modern")}
    for name, config in {"with 20 rules": {}, "with no policy": {"policy": {}}}.items():
        gateways = []
        for _ in range(5):
            gateways.append(gateway := stage.gateway(upstreams, **config))
            await measure(gateway.port, "modern", "modern__echo", gateway.key, 1, 0.1)
            await asyncio.sleep(1)
        seconds = statistics.median(gateway.seconds for gateway in gateways)
        print(f"{name}: ready in {seconds:.2f} s, idle in {memory_of(gateway.process)[0]:.0f} MB")


async def result(stage):
    upstreams = {era: stage.upstream(era) for era in ERAS}
    subjects = {"pass-through": (stage.passthrough(upstreams["modern"]), "modern", "echo")}
    subjects |= {f"{era} to {era}": (stage.gateway(upstreams), era, f"{era}__echo") for era in ERAS}
    clients, idle, times = {}, {}, {name: [] for name in subjects}
    for name, (subject, era, tool) in subjects.items():
        clients[name] = await Client.connect(subject.port, era, tool, subject.key)
        await clients[name].echo(1, "warm")
        idle[name] = memory_of(subject.process)[0]
    for _ in range(15):
        for name, client in clients.items():
            await client.echo(1, "x" * 1024, RESULT_MIB * 1024)
            times[name].append(client.took)
    for name, (subject, _, _) in subjects.items():
        grown = (memory_of(subject.process)[1] - idle[name]) / RESULT_MIB
        print(f"{name}: {statistics.median(times[name]) * 1000:.0f} ms; memory grew by {grown:.1f} payloads")


async def compare(small, large):
    rates = {small.port: [], large.port: []}
    for _ in range(7):
        for each in (small, large):
            rates[each.port].append((await measure(each.port, "modern", "up0__echo", each.key, 32, 2))[1])
    before, after = map(statistics.median, rates.values())
    print(f"calls a second: {after:.0f}, against {before:.0f} without")


async def catalog(stage):
    upstream = stage.upstream("modern", tools=40)
    small, large = (stage.gateway({f"up{n}": upstream for n in range(count)}) for count in (1, 50))
    client, times = await Client.connect(large.port, "modern", None, large.key), []
    for _ in range(200):
        _, reply = await client.request(1, "tools/list", client.meta)
        assert len(reply["result"]["tools"]) >= 2000
        times.append(client.took * 1000)
    print(f"tools/list of 2,000 tools: first {times[0]:.0f} ms, then {statistics.median(times):.1f} ms")
    await compare(small, large)


async def history(stage):
    upstreams = {"up0": stage.upstream("modern")}
    small, large = stage.gateway(upstreams), stage.gateway(upstreams)
    await measure(large.port, "modern", "up0__echo", large.key, 1, 0.01)
    store = await SqliteStore.open(large.config.with_suffix(".db"), Clock())
    (sample,) = await store.read(LOG, limit=1)
    for _ in range(EVENTS // 1000):
        await store.commit([Append(LOG, time.time(), sample.value)] * 1000)
    await ActivityIndex(store, Clock()).catch_up()
    await store.close()
    await compare(small, large)


async def streams(stage):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    upstreams = {"modern": stage.upstream("modern")}
    for era in ERAS:
        gateway, clients = stage.gateway(upstreams), []
        for _ in range(STREAMS):
            clients.append(await Client.connect(gateway.port, era, None, gateway.key))
            await clients[-1].listen()
        await asyncio.sleep(16)  # past a keep-alive
        assert not any(client.transport.is_closing() for client in clients)
        print(f"{STREAMS} idle {era} streams: {memory_of(gateway.process)[0]:.0f} MB in all")
        for client in clients:
            client.transport.close()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, result, catalog, history, streams)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
            uvloop.run(parts[name](stage))
