import argparse
import asyncio
import json
import logging
import random
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress

import aiohttp
import uvloop

from gateway.base.clock import Clock
from tests import kills
from tests.kills import audit
from tests.kills.load import FAILURES, Balancer, Load, payer_token
from tests.kills.provider import AccountServer, RotatingProvider
from tests.kills.victims import Program, StoreServer
from tests.kills.weakened import GUARANTEES
from tests.servers.loopback import outside_pytest
from tests.servers.receiver import Receiver
from tests.support.connections import by_oauth, sign_in_there, whoami
from tests.support.harness import ALICE, FAY, GUS, TOKENS, Harness, policy_with
from tests.support.oauth import OAUTH, signed_in_client
from tests.support.ports import free_port
from tests.support.postgres import own_folder
from tests.support.stores import ENGINES, durable_server
from tests.support.visitor import Visitor
from tests.support.wire import ERAS

ACCOUNTS = {ALICE: "ada", FAY: "fern", GUS: "gil"}
SECONDS_BETWEEN_KILLS = 1.0  # on average
SETTLE_SECONDS = 60
POLICY = {
    "rules": [
        {"tools": ["*__held*"], "effect": "approve"},
        {"tools": ["action__propose"], "when": "args.action == 'held'", "effect": "approve"},
    ],
    "budgets": [{"tools": ["*__pay"], "cost": "args.amount", "limit": audit.BUDGET, "per": "1d"}],
}


class Run:
    def __init__(self, folder, stack, options):
        self._folder, self._stack, self._options, self._victims = folder, stack, options, []

    async def set_up(self, engine):
        stack, folder = self._stack, self._folder
        self._http = await stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        self._provider = await RotatingProvider(outside_pytest, Clock()).start()
        self._receiver = await Receiver(outside_pytest, Clock()).start()
        self._receiver.answer = fail_at_times
        hosted = await AccountServer(outside_pytest, "modern", self._provider).start()
        for server in (self._provider, self._receiver, hosted):
            stack.push_async_callback(server.stop)
        upstreams, self._ports = {"hosted": by_oauth(hosted)}, [free_port(), free_port()]
        for era in ERAS:
            await self._start(
                "upstream", port := free_port(), "tests.kills.upstream", era, port, folder / "ledger"
            )
            upstreams[era] = {"url": f"http://127.0.0.1:{port}/mcp"}
        config = self._config(upstreams)
        if engine != "sqlite":
            self._victims.append(store := StoreServer(server := durable_server(engine, folder)))
            stack.callback(store.stop)
            await store.start()
            config["store"] = server.url
        module = ["tests.kills.weakened", self._options.without] if self._options.without else ["gateway"]
        for port in self._ports:
            config["server"] = {"port": port, "public_url": f"http://localhost:{self._ports[0]}"}
            (file := folder / f"{port}.yaml").write_text(json.dumps(config))
            await self._start("gateway", port, *module, "serve", "-c", file)
        self._cluster = Harness(Balancer(self._http, self._ports), f"http://127.0.0.1:{self._ports[0]}")
        self._oauth_clients = [await self._sign_in(token, account) for token, account in ACCOUNTS.items()]

    async def kill_under_load(self):
        load, done = Load(self._cluster, ACCOUNTS), 0
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(each) for each in load.everyone(self._oauth_clients)]
            while done < self._options.kills:
                await asyncio.sleep(random.expovariate(1 / SECONDS_BETWEEN_KILLS))
                if running := [victim for victim in self._victims if victim.is_up]:
                    random.choice(running).kill_and_restart()
                    load.payer = done = done + 1
            await asyncio.gather(*(victim.coming_back for victim in self._victims if victim.coming_back))
            for client in clients:
                client.cancel()
        return load.seen

    async def observe(self, seen):
        """Once leases have lapsed and deliveries have been tried again."""
        seen.counts["refreshes of connections"] = self._provider.refreshes
        for _ in range(SETTLE_SECONDS):
            if not await self._all("triggers", status="pending") + await self._all(
                "decisions", status="running"
            ):
                break
            await asyncio.sleep(1)
        for token, account in ACCOUNTS.items():
            if not await self._is_connected(token, account):
                seen.disconnected.add(account)
        seen.stored_decisions, seen.events = await self._all("decisions"), await self._all("activity")
        seen.ledger = list(map(json.loads, (self._folder / "ledger").read_text().splitlines()))
        seen.deliveries = [
            each.json | {"time": each.time} for each in self._receiver.got if each.status == 200
        ]
        gateways = [victim for victim in self._victims if victim.kind == "gateway"]
        for port, gateway in zip(self._ports, gateways, strict=True):
            seen.gateway_kills[port] = [killed for killed, _ in gateway.outages]
        seen.store_outages = [
            each for victim in self._victims if victim.kind == "store" for each in victim.outages
        ]

    def kills(self):
        return Counter(victim.kind for victim in self._victims for _ in victim.outages)

    def tracebacks(self):
        lines = [
            line for port in self._ports for line in (self._folder / f"{port}.log").read_text().splitlines()
        ]
        return [
            json.loads(line)["exception"] if line[0] == "{" else line for line in lines if "Traceback" in line
        ]

    def _config(self, upstreams):
        payers = [{"token": payer_token(n), "principal": f"payer{n}"} for n in range(self._options.kills + 1)]
        handler = {
            "url": self._receiver.url,
            "secret": "whsec_" + "s" * 44,
            "actions": ["free", "held"],
            "events": ["decision.created"],
        }
        return {
            "auth": OAUTH | {"tokens": TOKENS + payers},
            "upstreams": upstreams,
            "policy": policy_with(self._folder, POLICY),
            "approvals": {"hold": "300ms"},
            "memory": {"enabled": False},
            "webhooks": {
                "allow_networks": ["127.0.0.0/8"],
                "timeout": "2s",
                "retry_schedule": ["1s"] * 20,
                "handlers": [handler],
            },
        }

    async def _start(self, kind, port, *command):
        url, log = f"http://127.0.0.1:{port}", self._folder / f"{port}.log"
        self._victims.append(program := Program(kind, [sys.executable, "-m", *command], url, log, self._http))
        self._stack.callback(program.kill)
        try:
            await asyncio.wait_for(program.start(), 20)
        except TimeoutError:
            sys.exit(f"The {kind} did not start:\n{log.read_text()[-1000:]}")

    async def _sign_in(self, token, account):
        """Connects the person's account, and gives a client that they have let in."""
        first = Harness(self._http, self._cluster.url)
        first.port = self._ports[0]
        async with aiohttp.ClientSession() as browser:
            await (person := Visitor(browser, first)).sign_in(token)
            assert "is connected" in await sign_in_there(person, self._provider, account, "hosted")
            client = await signed_in_client(first, person)
        client.http = self._cluster.http
        return client

    async def _is_connected(self, token, account):
        for _ in range(SETTLE_SECONDS):
            with suppress(*FAILURES):
                if (
                    answer := await whoami(self._cluster.wire("modern", token), "hosted__whoami")
                ) != "upstream_unavailable":
                    return answer == account
            await asyncio.sleep(1)
        return False

    async def _all(self, things, **query):
        items, query["limit"] = [], 1000
        while query.get("cursor", "") is not None:
            page = await self._cluster.get(f"/v1/{things}", **query)
            items, query["cursor"] = items + page["items"], page["next_cursor"]
        return items


async def fail_at_times(delivery):
    delivery.status = 500 if random.random() < 0.2 else 200
    await asyncio.sleep(random.uniform(0, 0.2))
    return delivery.status


async def passes(engine, options):
    async with AsyncExitStack() as stack:
        run = Run(stack.enter_context(own_folder()), stack, options)
        await run.set_up(engine)
        await run.observe(seen := await run.kill_under_load())
        faults = audit.breaches(seen) | {"traceback in a log": run.tracebacks()}
    faults["never happened"] = [name for name, count in audit.coverage(seen).items() if not count]
    print(f"{engine}: {run.kills().total()} kills, {dict(run.kills())}")
    for name, count in (audit.coverage(seen) | audit.exceptions(seen)).items():
        print(f"  {count:7} {name}")
    for name, cases in faults.items():
        if cases:
            print(f"  FAILED, {name}: {len(cases)}, such as", *cases[:3], sep="\n    ")
    return not any(faults.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/kills", description=kills.__doc__)
    parser.add_argument("--store", choices=ENGINES, action="append")
    parser.add_argument("--kills", type=int, default=340, help="on each store")
    parser.add_argument(
        "--without", choices=GUARANTEES, help="switch a guarantee off; the run should then fail"
    )
    options = parser.parse_args()
    for name in ("aiohttp.server", "asyncio"):  # both ends of the connections here hang up all the time
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.stdout.reconfigure(line_buffering=True)
    outcomes = [uvloop.run(passes(engine, options)) for engine in options.store or ENGINES]
    sys.exit(0 if all(outcomes) else 1)
