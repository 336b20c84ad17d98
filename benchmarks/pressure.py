"""What one caller or server does to another user's small calls, in gateways that are capped at 1 GiB.

.venv/bin/python -m benchmarks.pressure [--source COPY] [requests unread events relay flood children]
"""

import argparse
import asyncio
import json
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.stage import ROOT, Stage, memory_of
from benchmarks.wire import Client

CAP, MB = 1 << 30, 1_000_000
USERS = ["heavy", "light", *(f"user{n}" for n in range(8))]
CAPABILITIES = [{"roots": {}}, {"roots": {}, "elicitation": {}}, {"sampling": {}}]


def key_of(user):
    return f"{user}-key-for-benchmarks"


def unruly(*flags, **settings):
    return {
        "command": sys.executable,
        "args": ["-S", f"{ROOT}/tests/servers/unruly.py", "error", *flags],
        **settings,
    }


def children_of(gateway):
    return sum(
        len(file.read_text().split()) for file in Path(f"/proc/{gateway.process.pid}/task").glob("*/children")
    )


class Bench:
    def __init__(self, stage, source, http):
        self.stage, self.source, self.http = stage, source, http

    def gateway(self, upstreams=None, **config):
        upstreams = upstreams or {name: self.stage.upstream("modern") for name in ("heavy", "light")}
        auth = {"tokens": [{"token": key_of(user), "principal": user} for user in USERS]}
        gateway = self.stage.gateway(upstreams, self.source, auth=auth, policy={}, **config)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (CAP, CAP))
        return gateway

    def request(self, gateway, user, method, capabilities=None, **params):
        """Returns a function that sends it, and gives the response with its body unread."""
        prefix, version = "io.modelcontextprotocol/", "2026-07-28"
        meta = {f"{prefix}protocolVersion": version, f"{prefix}clientCapabilities": capabilities or {}}
        body = json.dumps(
            {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta}}
        ).encode()
        headers = {
            "Authorization": f"Bearer {key_of(user)}",
            "Content-Type": "application/json",
            "Accept": "application/json",
            "MCP-Protocol-Version": version,
            "Mcp-Method": method,
        } | ({"Mcp-Name": params["name"]} if "name" in params else {})
        url = f"http://127.0.0.1:{gateway.port}/mcp"
        return lambda: self.http.post(url, data=aiohttp.BytesPayload(memoryview(body)), headers=headers)

    def call(self, gateway, user, tool, **arguments):
        return self.request(gateway, user, "tools/call", name=tool, arguments=arguments)

    @asynccontextmanager
    async def bystander(self, gateway, tool="light__echo"):
        async def keep_calling():
            while not done.is_set():
                started = time.perf_counter()
                outcomes["isError" not in await client.call(1, {"text": "hello", "times": 1})] += 1
                times.append((time.perf_counter() - started) * 1000)
                await asyncio.sleep(0.01)

        client, times, outcomes = (
            await Client.connect(gateway.port, "modern", tool, key_of("light")),
            [],
            Counter(),
        )
        await client.call(1, {"text": "hello", "times": 1})
        done, calling = asyncio.Event(), asyncio.create_task(keep_calling())
        yield
        done.set()
        try:
            await asyncio.wait_for(calling, 30)
        except (AssertionError, ConnectionError, TimeoutError):
            print(f"  small calls stopped working; the gateway's exit status is {gateway.process.poll()}")
            return
        print(
            f"  small calls: {outcomes[True]} answered and {outcomes[False]} refused, "
            f"median {statistics.median(times):.1f} ms, slowest {max(times):.0f} ms; "
            f"peak {memory_of(gateway.process)[1]:.0f} MB"
        )


async def outcome_of(send):
    try:
        async with send() as response:
            tail = b""
            async for chunk in response.content.iter_any():
                tail = (tail + chunk[-1000:])[-1000:]
            return "tool error" if b'"isError":true' in tail else f"HTTP {response.status}"
    except (aiohttp.ClientError, TimeoutError):
        return "no answer"


async def at_once(count, send):
    started, outcomes = time.perf_counter(), await asyncio.gather(*(outcome_of(send) for _ in range(count)))
    print(f"  large calls: {dict(Counter(outcomes))}, in {time.perf_counter() - started:.1f} s")


async def requests(bench):
    """30 requests of 15 MB at once"""
    async with bench.bystander(gateway := bench.gateway()):
        await at_once(30, bench.call(gateway, "heavy", "heavy__echo", text="x" * 15 * MB, times=0))


async def unread(bench):
    """20 results of 20 MB that nobody reads, and then one that is read"""
    async with bench.bystander(gateway := bench.gateway()):
        send = bench.call(gateway, "heavy", "heavy__echo", text="x" * 1000, times=20_000)
        stalled = await asyncio.gather(*(send() for _ in range(20)), return_exceptions=True)
        await at_once(1, send)
        for response in stalled:
            with suppress(AttributeError):
                response.close()


async def events(bench):
    """40 requests of 15 MB at once, on Redis with `activity.arguments: full`"""
    async with bench.bystander(
        gateway := bench.gateway(store=bench.stage.redis(), activity={"arguments": "full"})
    ):
        await at_once(40, bench.call(gateway, "heavy", "heavy__echo", text="x" * 15 * MB, times=0))


async def relay(bench):
    """3 results of 60 MB, relayed between two processes as the small calls are: on SQLite, then on Redis"""
    for store in (f"sqlite:///{bench.stage.folder}/shared.db", bench.stage.redis()):
        holder, front = (bench.gateway({"child": unruly()}, store=store) for _ in range(2))
        for user in ("heavy", "light"):
            await outcome_of(bench.call(holder, user, "child__pid"))
        async with bench.bystander(front, "child__pid"):
            await at_once(3, bench.call(front, "heavy", "child__big", size=60 * MB))


async def flood(bench):
    """a server that sends list_changed in a loop, while it is being used"""
    listings = bench.stage.folder / "listings"
    upstreams = {
        "light": bench.stage.upstream("modern"),
        "loud": unruly("restless", env={"LISTINGS": str(listings)}),
    }
    async with bench.bystander(gateway := bench.gateway(upstreams)):
        await outcome_of(use := bench.call(gateway, "heavy", "loud__pid"))
        await asyncio.sleep(5)
        before, started, outcomes = listings.read_text().count("\n"), time.perf_counter(), Counter()
        while time.perf_counter() < started + 20:
            outcomes[await outcome_of(use)] += 1
        rate = (listings.read_text().count("\n") - before) / (time.perf_counter() - started)
        print(f"  {rate:.1f} listings a second; its own calls: {dict(outcomes)}")


async def children(bench):
    """8 users with 3 kinds of client list 9 stdio servers; then 40 sessions use one, with max_sessions: 8"""
    gateway = bench.gateway({f"up{n}": unruly() for n in range(9)})
    for number, user in enumerate(USERS[2:]):
        await outcome_of(bench.request(gateway, user, "tools/list", CAPABILITIES[number % 3]))
    listed = children_of(gateway)
    await asyncio.sleep(15)
    print(f"  children after the lists: {listed}, and 15 s later: {children_of(gateway)}")
    gateway, most = bench.gateway({"up": unruly("stubborn", isolation="session", max_sessions=8)}), 0
    for _ in range(40):
        await (await Client.connect(gateway.port, "legacy", "up__pid", key_of("heavy"))).call(1, {})
        most = max(most, children_of(gateway))
    print(f"  most children at once: {most}")


async def run(part, stage, source):
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=90)
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as http:
        await part(Bench(stage, source, http))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (requests, unread, events, relay, flood, children)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--source", type=Path, default=ROOT, help="a folder that holds a gateway package")
    options = parser.parse_args()
    for name in options.parts:
        print(f"== {parts[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder, Stage(Path(folder), pinned=False) as stage:
            uvloop.run(run(parts[name], stage, options.source))
