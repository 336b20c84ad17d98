"""Rounds of mixed traffic and faults against a real gateway process, on loopback.

After each round the gateway must come back to where it stood after the first, and each call that was
answered must have exactly one event.
"""

import argparse
import asyncio
import itertools
import json
import logging
import random
import resource
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from gateway.protocol.call import ANSWER_SECONDS
from gateway.store.postgres.pool import MAX_CONNECTIONS as POSTGRES_CONNECTIONS
from gateway.store.redis.client import MAX_CONNECTIONS
from tests.servers.loopback import outside_pytest
from tests.servers.puppet import Puppet, text
from tests.support.harness import FAY, TOKENS, Harness, policy_with
from tests.support.ports import free_port
from tests.support.postgres import own_folder
from tests.support.processes import GatewayProcess, RedisServer, unruly
from tests.support.stores import ENGINES, durable_server
from tests.support.wire import ASKABLE, ERAS

CLIENTS = 24
MEMORY_CAP = 1 << 30
SETTLE_SECONDS = ANSWER_SECONDS + 120
# Pools, caches and the allocator fill at their own pace.
SLACK = {
    "megabytes": 25,
    "tasks": 0,
    "pooled": MAX_CONNECTIONS,
    "descriptors": 8,
    "children": 0,
    "in flight": 0,
}
MISDEEDS = ["none"] * 12 + ["hang", "garbage", "cut", "big", "flood", "error"]
CHILD_TOOLS = ["pid"] * 12 + ["crash", "garble", "noise", "sleep"]


async def misbehave(turn):
    match turn.params["arguments"].get("misdeed"):
        case "hang":
            await asyncio.sleep(30)
        case "garbage":
            return web.Response(body=random.randbytes(500), content_type="application/json")
        case "cut":
            await turn.write(b'data: {"jsonrpc": "2.0", "res')
            turn.request.transport.abort()
        case "big":
            return text("x" * 1_000_000)
        case "flood":
            for n in range(200):
                token = turn.params["_meta"]["progressToken"]
                params = {"progressToken": token, "progress": n, "message": "x" * 30_000}
                await turn.send(method="notifications/progress", params=params)
        case "error":
            return web.Response(status=500)
    return text("done")


class Soak:
    def __init__(self, gateway, process, puppets, store):
        self.gateway, self.process, self.puppets, self.store = gateway, process, puppets, store
        self.child_tools = list(CHILD_TOOLS)
        self.numbers, self.answered, self.chance = itertools.count(), set(), random.Random(10)

    async def client(self, key):
        chance = self.chance
        while True:
            try:
                async with asyncio.timeout(chance.choice([0.02, 0.3, 5, 5, 5])):  # and then it vanishes
                    await self.visit(self.gateway.wire(chance.choice(ERAS), key, capabilities=ASKABLE))
            except (TimeoutError, aiohttp.ClientError, KeyError):  # the last: a handshake that got 503
                await asyncio.sleep(0.02)

    async def visit(self, wire):
        chance = self.chance
        with ExitStack() as unread:
            await wire.connect()
            if chance.random() < 0.3:
                unread.callback((await wire.listen()).close)
            for _ in range(chance.randint(1, 20)):
                tool = chance.choice(
                    ["modern__echo", "legacy__echo"] * 3 + [f"child__{chance.choice(self.child_tools)}"]
                )
                arguments = {
                    "n": next(self.numbers),
                    "misdeed": chance.choice(MISDEEDS),
                    "held": chance.random() < 0.03,
                    "padding": "x" * 500_000 * (chance.random() < 0.01),
                }
                params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": 1}}
                answer = await wire.send("tools/call", params)
                unread.callback(answer.close)
                if chance.random() < 0.05:  # it stops reading
                    continue
                while (message := await answer.next()) and "method" in message:
                    pass
                if answer.status == 200 and message:
                    self.answered.add(arguments["n"])

    async def approver(self):
        while True:
            await asyncio.sleep(0.2)
            with suppress(AssertionError):  # the store is down
                for decision in await self.gateway.pending():
                    await self.gateway.decide(decision, self.chance.choice(["approve", "deny"]), FAY)

    async def faults(self, seconds, break_store):
        await asyncio.sleep(seconds / 6)
        for puppet in self.puppets:
            await puppet.stop()
            await asyncio.sleep(seconds / 12)
            await puppet.start()
        await asyncio.sleep(seconds / 6)
        await break_store(seconds / 6)
        await asyncio.sleep(seconds / 3)

    async def round(self, keys, seconds, break_store):
        async with asyncio.TaskGroup() as group:
            load = [group.create_task(self.client(keys[n % len(keys)])) for n in range(CLIENTS)]
            load.append(group.create_task(self.approver()))
            await self.faults(seconds, break_store)
            for task in load:
                task.cancel()
        for puppet in self.puppets:
            puppet.turns.clear()

    def pooled(self):
        """A pool keeps each connection that it has needed. Subscribers are no part of it."""
        if isinstance(self.store, RedisServer):
            clients = self.store.command("CLIENT LIST", "TYPE", "normal")
            pooled, most = sum(client["cmd"] != "client|list" for client in clients), MAX_CONNECTIONS
        elif self.store:
            query = "SELECT count(*) - 1 FROM pg_stat_activity WHERE usename = 'gateway'"
            pooled, most = int(self.store.sql(query)), POSTGRES_CONNECTIONS
        else:
            return 0
        if pooled > most:
            raise SystemExit(f"{pooled} connections to the store are open, which is more than the pool holds")
        return pooled

    async def standing(self):
        headers = {"Authorization": f"Bearer {TOKENS[0]['token']}"}
        async with self.gateway.http.get(f"{self.gateway.url}/metrics", headers=headers) as response:
            lines = (await response.text()).splitlines()
        metrics = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        children = Path(f"/proc/{self.process.pid}/task").glob("*/children")  # noqa: ASYNC240
        return {
            "megabytes": round(float(metrics["process_resident_memory_bytes"]) / 2**20),
            "tasks": int(float(metrics["mcp_gateway_tasks"])),
            "in flight": int(float(metrics["mcp_gateway_bytes_in_flight"])),
            "pooled": (pooled := self.pooled()),
            "descriptors": int(float(metrics["process_open_fds"])) - pooled,
            "children": sum(len(file.read_text().split()) for file in children),
        }

    async def settle(self, baseline):
        for _ in range(int(SETTLE_SECONDS)):
            await asyncio.sleep(1)
            now = await self.standing()
            if all(now[name] <= value + SLACK[name] for name, value in baseline.items()):
                return now
        raise SystemExit(f"It did not come back to {baseline}, but stays at {now}")

    async def audit(self):
        recorded, outcomes, query = Counter(), Counter(), {"limit": 1000}
        while query.get("cursor", "") is not None:
            page = await self.gateway.get("/v1/activity", **query)
            query["cursor"] = page["next_cursor"]
            recorded.update(event["arguments"]["n"] for event in page["items"] if event["type"] == "call")
            outcomes.update(event["outcome"] for event in page["items"])
        if wrong := [n for n in self.answered if recorded[n] != 1]:
            raise SystemExit(f"{len(wrong)} answered calls do not have exactly one event: {wrong[:10]}")
        print(f"  {len(self.answered)} answered calls, each with one event; outcomes: {dict(outcomes)}")


async def soak(folder, store, rounds, seconds, questions):
    puppets = [await Puppet(outside_pytest, era).start() for era in ERAS]
    brief = {"timeout": "1s", "idle_timeout": "2s"}
    for puppet in puppets:
        puppet.on["tools/call"] = misbehave
    nowhere = {"url": f"http://127.0.0.1:{free_port()}", "events": ["decision.created"], "format": "slack"}
    config = {
        "auth": {"tokens": TOKENS},
        "upstreams": {puppet.era: {"url": puppet.url, **brief} for puppet in puppets}
        | {"child": unruly(**brief)},
        "policy": policy_with(folder, [{"tools": ["*"], "when": "args.held", "effect": "approve"}]),
        "approvals": {"hold": "500ms", "expire": "5s"},
        "sessions": {"timeout": "3s"},
        "limits": {"bytes_in_flight": 8 << 20},
        "webhooks": {"allow_networks": ["127.0.0.0/8"], "retry_schedule": ["1s"], "handlers": [nowhere]},
    }
    with ExitStack() as stack, ExitStack() as store_life:
        server = None
        if store != "sqlite":
            server = store_life.enter_context(durable_server(store, folder).running())
            config["store"] = server.url
        gateway = stack.enter_context(GatewayProcess(folder, config).running())
        resource.prlimit(pid := gateway.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

        async def restart_store(pause):
            server.kill()
            store_life.close()
            await asyncio.sleep(pause)
            await asyncio.to_thread(store_life.enter_context, server.running())

        async def fill_disk(pause):
            """With this limit every write to a file fails, as on a full disk."""
            limits = resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            await asyncio.sleep(pause)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)

        async with aiohttp.ClientSession(
            read_bufsize=1 << 20, connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        ) as http:
            run = Soak(Harness(http, gateway.url), gateway.process, puppets, server)
            keys = [(await run.gateway.mint(principal=f"agent{n}", kind="agent"))["key"] for n in range(6)]
            await run.gateway.wire("modern").tool_names()
            print(f"{store}\n  at the start: {(start := await run.standing())}", flush=True)
            baseline = {name: start[name] for name in ("tasks", "children", "in flight")}
            for number in range(1, rounds + 1):
                run.child_tools += ["ask"] * (questions and number == rounds)
                await run.round(keys, seconds, restart_store if server else fill_disk)
                now = await run.settle(baseline)
                baseline = now | baseline
                print(f"  after round {number}: {now}", flush=True)
            await run.audit()
        if bugs := [line for line in gateway.log.splitlines() if "Traceback" in line]:
            raise SystemExit(f"{len(bugs)} tracebacks, such as:\n{json.loads(bugs[0])['exception']}")
        stack.close()
    for puppet in puppets:
        await puppet.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=ENGINES, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=30, help="of each round")
    parser.add_argument("--questions", action="store_true", help="leave some unanswered; adds 10 minutes")
    options = parser.parse_args()
    logging.getLogger("aiohttp.server").disabled = True  # the scripted upstreams are hung up on all the time
    for store in options.store or ENGINES:
        with own_folder() as folder:
            uvloop.run(soak(folder, store, options.rounds, options.seconds, options.questions))
