"""Clients and an approver, who note what they are told. Like a careful agent, none repeats a call."""

import asyncio
import itertools
import random
import secrets
import time
from contextlib import suppress

import aiohttp
from yarl import URL

from tests.kills.audit import Answered, Observed
from tests.support.harness import BOB, FAY
from tests.support.wire import ASKABLE, ERAS, Wire

PATIENCE_SECONDS = 12
# An assertion or a missing key is how the test client reports a 503, or an answer that was cut off.
FAILURES = (aiohttp.ClientError, TimeoutError, AssertionError, KeyError, TypeError, IndexError, ValueError)


def payer_token(number):
    return f"token-of-the-payer-{number}"


def outcome_in(result):
    return result.get("_meta", {}).get("mcp-gateway/outcome", {})


class Balancer:
    """Stands in for an HTTP session, and sends each request to any gateway."""

    def __init__(self, http, ports):
        self._http, self._ports = http, ports

    def request(self, method, url, **options):
        return self._http.request(method, URL(url).with_port(random.choice(self._ports)), **options)

    def post(self, url, **options):
        return self.request("POST", url, **options)


class NotingWire(Wire):
    """Each call has a trace id of its own, by which its event is found."""

    async def send(self, method, params=None, headers=None):
        if method != "tools/call":
            return await super().send(method, params, headers)
        trace = secrets.token_hex(16)
        answer = await super().send(method, params | {"_meta": {"traceparent": f"00-{trace}-{'1' * 16}-01"}})
        read = answer.next

        async def noting():
            message = await read()
            if answer.status == 200 and message and "method" not in message:
                self.answered.append(Answered(trace, answer.response.url.port, time.time()))
            return message

        answer.next = noting
        return answer


class Load:
    def __init__(self, cluster, accounts):
        self.seen, self.payer = Observed(), 0
        self._cluster, self._accounts, self._numbers = cluster, accounts, itertools.count(1)

    def everyone(self, oauth_clients):
        kinds = [self.call, self.ask, self.connected, self.propose] * 2 + [self.held] * 5 + [self.pay] * 4
        return [*map(self._repeat, [*kinds, self.approve]), *map(self._keep_refreshing, oauth_clients)]

    async def call(self):
        await self._call(await self._client(BOB), f"{random.choice(ERAS)}__plain")

    async def ask(self):
        await self._call(await self._client(BOB), f"{random.choice(ERAS)}__ask")

    async def pay(self):
        client = await self._client(payer_token(payer := self.payer))
        result = await self._call(
            client, f"{random.choice(ERAS)}__pay", payer=payer, amount=random.randint(1, 5)
        )
        self.seen.counts["calls over a budget"] += outcome_in(result).get("code") == "over_budget"

    async def held(self):
        client, n = await self._client(BOB), next(self._numbers)
        outcome = outcome_in(
            await self._call(client, f"{random.choice(ERAS)}__{random.choice(['held', 'held_ask'])}", n)
        )
        if decision := outcome.get("decision_id"):
            self.seen.decisions.add(decision)
            # Twice at once, as a client that has timed out does, and so perhaps at both gateways.
            await asyncio.gather(*(self._collect(client, decision, n) for _ in range(2)))

    async def propose(self):
        action, n = random.choice(["free", "held"]), next(self._numbers)
        arguments = {"action": action, "payload": {"n": n}}
        result = await self._converse(await self._client(BOB), "action__propose", arguments, n)
        if "structuredContent" in result:
            self.seen.proposed.add(n)
        elif decision := outcome_in(result).get("decision_id"):
            self.seen.decisions.add(decision)

    async def connected(self):
        token, account = random.choice(list(self._accounts.items()))
        result = await self._converse(await self._client(token, capabilities={}), "hosted__whoami", {}, 0)
        if outcome_in(result).get("code") == "connection_required":
            self.seen.disconnected.add(account)

    async def approve(self):
        """It denies every third."""
        for decision in (await self._cluster.get("/v1/decisions", FAY, status="pending_approval"))["items"]:
            n = decision["arguments"].get("payload", decision["arguments"])["n"]
            if n % 3:
                self.seen.approving.setdefault(n, time.time())
            status = await self._cluster.decide(decision["id"], "approve" if n % 3 else "deny")
            if n % 3 and status == 200 and decision["tool"] == "action__propose":
                self.seen.proposed.add(n)

    async def _collect(self, client, decision, n):
        for _ in range(20):
            with suppress(*FAILURES):
                result = await self._converse(client, "action__wait", {"decision_id": decision}, n)
                if outcome_in(result).get("code") not in ("pending_approval", "upstream_unavailable"):
                    return
            await asyncio.sleep(0.2)

    async def _keep_refreshing(self, client):
        while True:
            await asyncio.sleep(0.5)
            started, answer = time.time(), None
            while answer is None or answer.status >= 500:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        answer = await client.try_to_refresh()
                await asyncio.sleep(0.05)
            if answer.status != 200:
                self.seen.refused_after.append(time.time() - started)
                return
            client.keep(answer)
            self.seen.counts["refreshes of the gateway's own tokens"] += 1

    async def _repeat(self, act):
        while True:
            with suppress(*FAILURES):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await act()
            await asyncio.sleep(random.uniform(0.02, 0.2))

    async def _client(self, token, capabilities=ASKABLE):
        wire = NotingWire(
            self._cluster.http, f"{self._cluster.url}/mcp", random.choice(ERAS), token, capabilities
        )
        wire.answered = self.seen.answered
        return await wire.connect()

    async def _call(self, client, tool, n=None, **more):
        n = n or next(self._numbers)
        return await self._converse(client, tool, {"n": n, **more}, n)

    async def _converse(self, client, tool, arguments, n):
        answer = {"action": "accept", "content": {"n": n}}
        return (
            await client.converse("tools/call", {"name": tool, "arguments": arguments}, lambda _: answer)
        )["result"]
