"""A running gateway, as a test uses it."""

import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from yarl import URL

from tests.support.cli import cli
from tests.support.waiting import eventually
from tests.support.wire import MODERN, Wire

ADMIN, ALICE, BOB = "admin-token-for-tests", "alice-token-for-tests", "bob-token-for-tests"
FAY, GUS = "fay-token-for-tests", "gus-token-for-tests"
TOKENS = [
    {"token": ADMIN, "principal": "root", "roles": ["admin"]},
    {"token": ALICE, "principal": "alice"},
    {"token": BOB, "principal": "bob", "kind": "agent", "owner": "alice"},
    {"token": FAY, "principal": "fay", "roles": ["approver"], "groups": ["finance"]},
    {"token": GUS, "principal": "gus", "roles": ["approver"]},
]


def policy_with(folder, rules):
    """The `policy` section for these rules, or for a whole policy file."""
    (folder / "policy.yaml").write_text(json.dumps({"rules": rules} if isinstance(rules, list) else rules))
    return {"files": [str(folder / "policy.yaml")]}


class Harness:
    def __init__(self, http, url):
        self.http, self.url = http, url

    def wire(self, era, token=ALICE, path="/mcp", **options):
        return Wire(self.http, self.url + path, era, token, **options)

    async def connect(self, era, token=ALICE, **options):
        return await self.wire(era, token, **options).connect()

    @asynccontextmanager
    async def sdk(self, era, token=ALICE, path="/mcp", **options):
        """The official client."""
        async with httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {token}"}, timeout=30, trust_env=False
        ) as http:
            transport = streamable_http_client(self.url + path, http_client=http)
            async with Client(transport, mode="legacy" if era == "legacy" else "auto", **options) as client:
                assert (client.protocol_version == MODERN) == (era == "modern")
                yield client

    async def rest(self, method, path, token=ADMIN, headers=None, **options):
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        async with self.http.request(method, self.url + path, headers=headers, **options) as response:
            return response.status, await response.json() if response.status != 204 else None

    async def cli(self, *arguments, token=ADMIN, **options):
        return await cli(*arguments, MCP_GATEWAY_URL=self.url, MCP_GATEWAY_KEY=token, **options)

    async def get(self, path, token=ADMIN, **query):
        status, body = await self.rest("GET", path, token, params=query)
        assert status == 200, body
        return body

    async def events(self, token=ADMIN, **query):
        """Oldest first."""
        return (await self.get("/v1/activity", token, **query))["items"][::-1]

    async def outcomes(self):
        return [event["outcome"] for event in await self.events()]

    async def upstream(self, name):
        return next(item for item in (await self.get("/v1/upstreams"))["items"] if item["name"] == name)

    async def until_health(self, name, health):
        async def status():
            found = await self.upstream(name)
            return found["health"] == health and found

        return await eventually(status)

    async def decide(self, decision_id, verdict="approve", token=FAY, **body):
        return (await self.rest("POST", f"/v1/decisions/{decision_id}/{verdict}", token, json=body))[0]

    async def status(self, decision_id):
        return (await self.get(f"/v1/decisions/{decision_id}"))["status"]

    async def pending(self):
        return [item["id"] for item in (await self.get("/v1/decisions", status="pending_approval"))["items"]]

    async def until_listed_as(self, status, *decision_ids):
        """Unlike asking for one decision, a list does not make the gateway check it."""

        async def are_listed():
            return {item["id"] for item in (await self.get("/v1/decisions", status=status))["items"]} == {
                *decision_ids
            }

        await eventually(are_listed)

    async def mint(self, **fields):
        status, body = await self.rest("POST", "/v1/keys", json=fields)
        assert status == 201, body
        return body


class RoundRobin:
    """Stands in for an HTTP session, and sends each request to the next replica."""

    def __init__(self, http, ports):
        self._http, self.ports, self._turn = http, list(ports), 0

    def request(self, method, url, **options):
        self._turn += 1
        return self._http.request(
            method, URL(url).with_port(self.ports[self._turn % len(self.ports)]), **options
        )
