"""Real MCP clients that are given only a URL. Each puts the pages that it wants opened in `pages`, and its
`call` gives a tool's text, or raises."""

import asyncio
import itertools
import json
import os
import re
import ssl
from contextlib import asynccontextmanager
from subprocess import PIPE

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth, ServerSettings
from mcp.client.streamable_http import streamable_http_client

from tests.support.ports import free_port
from tests.support.processes import ROOT, node_package
from tests.support.wire import LEGACY


@asynccontextmanager
async def python_client(url, folder, pages, document=None):
    trusted = ssl.create_default_context(cafile=folder / "ca.pem")

    def http(**options):
        return httpx2.AsyncClient(verify=trusted, trust_env=False, timeout=30, **options)

    fixed = ServerSettings(redirect_uri="http://127.0.0.1:0/callback", allow_fixed_redirect_uri=True)
    published = {"client_metadata_url": document, "server_settings": {url: fixed}} if document else {}
    auth = BrowserAuth("Python", open_url=pages.put, http_client_factory=http, **published)

    async def call(tool):
        async with (
            http(auth=auth) as session,
            Client(streamable_http_client(url, http_client=session)) as client,
        ):
            return (await client.call_tool(tool, {})).content[0].text

    yield call


@asynccontextmanager
async def typescript_client(package, url, folder, pages):
    script, answers = ROOT / "tests" / "servers" / "typescript_oauth.mjs", asyncio.Queue()

    def heard(line):
        said = json.loads(line)
        pages.put_nowait(said["open"]) if "open" in said else answers.put_nowait(said)

    async def call(tool):
        process.stdin.write(f"{tool}\n".encode())
        return _unless_failed(await answers.get())["text"]

    async with _node([script, node_package(package), url], folder, heard, print) as process:
        yield call


@asynccontextmanager
async def mcp_remote(url, folder, pages):
    answers, ids = asyncio.Queue(), itertools.count(1)

    def logged(line):
        print(line)
        if re.match(r"https://\S+/oauth/authorize\?", line):
            pages.put_nowait(line.strip())

    def send(**message):
        process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def ask(method, **params):
        send(id=(number := next(ids)), method=method, params=params)
        while (answer := json.loads(await answers.get())).get("id") != number:
            pass
        return _unless_failed(answer)["result"]

    async def call(tool):
        if not greeted:
            about = {"name": "desktop", "version": "1"}
            greeted.append(await ask("initialize", protocolVersion=LEGACY, capabilities={}, clientInfo=about))
            send(method="notifications/initialized")
        return (await ask("tools/call", name=tool, arguments={}))["content"][0]["text"]

    command, greeted = [node_package("mcp-remote", "") / "dist" / "proxy.js", url, free_port()], []
    async with _node(command, folder, answers.put_nowait, logged) as process:
        yield call


def _unless_failed(answer):
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer


@asynccontextmanager
async def _node(command, folder, on_output, on_log):
    async def follow(stream, heard):
        async for line in stream:
            heard(line.decode())

    # BROWSER keeps mcp-remote from starting one of its own.
    own = {
        "NODE_EXTRA_CA_CERTS": str(folder / "ca.pem"),
        "MCP_REMOTE_CONFIG_DIR": str(folder),
        "BROWSER": "true",
    }
    process = await asyncio.create_subprocess_exec(
        "node",
        *map(str, command),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env={"PATH": os.environ["PATH"], **own},
    )
    following = asyncio.gather(follow(process.stdout, on_output), follow(process.stderr, on_log))
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        following.cancel()
