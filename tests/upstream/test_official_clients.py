"""A server that works with an official client works through the gateway, or `check` says why not."""

import asyncio
import json
import sys
from collections import Counter

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tests.servers.http_quirks import ON_HTTP, ON_SSE, QuirkyServers
from tests.servers.quirks import IN_MESSAGES, ON_STDIO, PYTHON, TYPESCRIPT
from tests.support.cli import cli_process
from tests.support.harness import ALICE
from tests.support.processes import ROOT, node_package
from tests.support.waiting import eventually

FAMILIES = {"http": IN_MESSAGES | ON_HTTP, "sse": ON_SSE, "stdio": IN_MESSAGES | ON_STDIO}
REFUSED = {
    "always_the_same_id": "answered with the id of another request",
    "pythons_name_for_a_type": "in inputSchema.properties.count.type: Invalid enum value 'int'",
}
SSL = httpx2.create_ssl_context()  # making one for each client would take seconds

pytestmark = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


class Family:
    def __init__(self, transport, servers, folder):
        self.transport, self._servers, self._runs = transport, servers, folder / "runs"
        self.clients = {name: client for name, (client, _) in FAMILIES[transport].items()}
        self._runs.touch()

    def settings(self, name):
        if self.transport != "stdio":
            return {"url": self._servers.url(name)}
        script = str(ROOT / "tests" / "servers" / "quirks.py")
        return {"command": sys.executable, "args": ["-S", script, name, str(self._runs)]}

    def runs(self):
        return +self._servers.runs + Counter(self._runs.read_text().split())


@pytest.fixture(params=FAMILIES)
async def family(request, aiohttp_server, tmp_path, monkeypatch, store_url):
    monkeypatch.setenv("SHELL", "/bin/sh")
    return Family(request.param, await QuirkyServers(aiohttp_server).start(), tmp_path)


async def with_typescript(servers):
    script = ROOT / "tests" / "servers" / "typescript_calls.mjs"
    process = await asyncio.create_subprocess_exec(
        "node", script, node_package("sdk"), json.dumps(servers), stdout=asyncio.subprocess.PIPE
    )
    return json.loads((await process.communicate())[0])


async def with_python(servers, mode="legacy"):
    async def attempt(tool, url=None, sse=False, headers=None, **child):
        async with httpx2.AsyncClient(headers=headers, timeout=30, trust_env=False, verify=SSL) as http:
            if child:
                transport = StdioServerParameters(**child)
            else:
                transport = sse_client(url) if sse else streamable_http_client(url, http_client=http)
            async with Client(transport, mode=mode, read_timeout_seconds=30) as client:
                assert tool in [each.name for each in (await client.list_tools()).tools]
                return (await client.call_tool(tool)).content[0].text

    found = await asyncio.gather(*(attempt(**server) for server in servers), return_exceptions=True)
    return [each if isinstance(each, str) else repr(each) for each in found]


def failures(names, texts):
    return {name: text for name, text in zip(names, texts, strict=True) if not text.startswith("ran")}


@pytest.mark.parametrize(("client", "attempt"), [(PYTHON, with_python), (TYPESCRIPT, with_typescript)])
async def test_each_server_works_with_the_official_client_that_it_names(family, client, attempt):
    names = [name for name in family.clients if family.clients[name] == client]
    servers = [{"tool": "run", "sse": family.transport == "sse", **family.settings(name)} for name in names]
    assert names and failures(names, await attempt(servers)) == {}


async def test_each_works_through_the_gateway_with_both_clients_and_runs_once_a_call(family, serve, clock):
    """All are in one list, so none may spoil it for the others."""
    gateway = await serve({name: family.settings(name) for name in family.clients})
    names = [name for name in family.clients if name not in REFUSED]

    async def are_healthy():
        found = (await gateway.get("/v1/upstreams", limit=100))["items"]
        return set(names) <= {each["name"] for each in found if each["health"] == "healthy"}

    await eventually(are_healthy)
    endpoint = {"url": f"{gateway.url}/mcp", "headers": {"Authorization": f"Bearer {ALICE}"}}
    servers = [{"tool": f"{name}__run", **endpoint} for name in names]
    assert failures(names, await with_typescript(servers)) == {}
    clock.advance(31)  # each is checked again
    assert failures(names, await with_python(servers, "auto")) == {}
    assert family.runs() == dict.fromkeys(names, 2)
    assert await are_healthy()


@pytest.mark.parametrize("family", ["http"], indirect=True)
async def test_check_says_why_the_rest_do_not(family, tmp_path):
    upstreams = {name: family.settings(name) for name in family.clients}
    (tmp_path / "gateway.yaml").write_text(json.dumps({"upstreams": upstreams}))
    report = json.loads((await cli_process("check", "--json", cwd=tmp_path)).out)
    said = dict(line.split(": ", 1) for line in report["faults"] + report["warnings"])
    assert "repeats a page" in said.pop("endless_cursor")
    assert said.keys() == REFUSED.keys() and all(REFUSED[name] in said[name] for name in said), said
