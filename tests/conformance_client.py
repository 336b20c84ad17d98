"""The client that the official suite runs: a gateway, with an agent and a person at its console.

    python -m tests.conformance_client SERVER_URL

The agent does only what a gateway leaves to its client: it picks the calls, and answers questions.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import aiohttp

from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.server.serving import bind, serving
from gateway.settings.loader import load_settings
from tests.support.harness import ALICE, TOKENS, Harness
from tests.support.visitor import Visitor
from tests.support.wire import ASKABLE, MODERN

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
ERA = "modern" if os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"] == MODERN else "legacy"
MAX_SIGN_INS = 10  # more than the suite allows, so that it is the gateway that has to stop asking
# These count any `initialize` as a fault, and `auto` sends one to learn whether a server has both eras.
ONLY_MODERN = ("request-metadata", "http-standard-headers")
# Here the agent is a legacy one, so that the Mcp-Param headers which the suite sees are the gateway's own.
MIRRORING = ("http-custom-headers", "http-invalid-tool-headers")
SAMPLES = {"number": 2, "integer": 2, "string": "text", "boolean": True}


def upstream_for(url):
    upstream = {"url": url, "prefix": ""}
    if SCENARIO.startswith("auth/"):
        oauth = {key: CONTEXT[key] for key in ("client_id", "client_secret") if key in CONTEXT}
        if SCENARIO == "auth/basic-cimd":  # it expects this address, and does not fetch it
            oauth["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"
        return upstream | {"connect": {"oauth": oauth | {"allow_networks": ["127.0.0.0/8", "::1/128"]}}}
    return upstream | ({"protocol": "modern"} if SCENARIO in ONLY_MODERN + MIRRORING else {})


def answer(question):
    properties = question["params"].get("requestedSchema", {}).get("properties", {})
    values = {name: each.get("default", SAMPLES.get(each.get("type"))) for name, each in properties.items()}
    return {"action": "accept", "content": values}


async def call(agent, name, arguments):
    message = await agent.converse("tools/call", {"name": name, "arguments": arguments}, answer)
    print(name, message)
    return message.get("result", {}).get("_meta", {}).get("mcp-gateway/outcome", {})


async def sign_in_until_it_works(gateway, agent):
    async with aiohttp.ClientSession() as browser:
        await (person := Visitor(browser, gateway)).sign_in(ALICE)
        for _ in range(MAX_SIGN_INS):
            if (await call(agent, "test-tool", {})).get("code") != "connection_required":
                return
            if "is connected" not in (await person.post("/connect/fixture/authorize")).text:
                return


async def use_everything(agent):
    tools = (await agent.result("tools/list"))["tools"]
    if SCENARIO == "json-schema-2020-12-preservation":
        focal = next(tool for tool in tools if tool["name"] == "json_schema_2020_12_tool")
        await call(agent, "json_schema_echo", {"schema": focal["inputSchema"]})
        return
    for planned in CONTEXT.get("toolCalls") or [
        {"name": tool["name"], "arguments": samples_for(tool["inputSchema"])} for tool in tools
    ]:
        await call(agent, planned["name"], planned["arguments"])
    offered = (await agent.describe())["capabilities"]
    for kind, method, key in (("resources", "resources/read", "uri"), ("prompts", "prompts/get", "name")):
        for item in (await agent.result(f"{kind}/list"))[kind] if kind in offered else ():
            await (await agent.send(method, {key: item[key]})).last()


def samples_for(schema):
    kinds = {name: each.get("type") for name, each in schema.get("properties", {}).items()}
    return {name: SAMPLES[kind] for name, kind in kinds.items() if kind in SAMPLES}


async def main(url, folder):
    config = {
        "server": {"port": 0, "drain": "200ms"},
        "auth": {"tokens": TOKENS},
        "memory": {"enabled": False},
    }
    (file := folder / "gateway.yaml").write_text(
        json.dumps(config | {"upstreams": {"fixture": upstream_for(url)}})
    )
    settings = load_settings(file, {})
    async with (
        serving(settings, Clock(), Redactor(), bind(settings.server)) as server,
        aiohttp.ClientSession() as http,
    ):
        gateway = Harness(http, f"http://127.0.0.1:{server.port}")
        gateway.port = server.port
        await gateway.until_health("fixture", "healthy")
        is_auth = SCENARIO.startswith("auth/")
        agent = await gateway.connect(
            "legacy" if SCENARIO in MIRRORING else ERA, capabilities={} if is_auth else ASKABLE
        )
        await (sign_in_until_it_works(gateway, agent) if is_auth else use_everything(agent))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(sys.argv[1], Path(name)))
