import asyncio

import pytest

from gateway import __version__
from tests.servers.puppet import Failure, text
from tests.support.waiting import eventually
from tests.support.wire import META


async def test_discover_describes_the_gateway(serve):
    result = await (await serve(server={"name": "edge"})).wire("modern").result("server/discover")
    assert result == {
        "resultType": "complete",
        "supportedVersions": [
            "2026-07-28",
            "2025-11-25",
            "2025-06-18",
            "2025-03-26",
            "2024-11-05",
            "2024-10-07",
        ],
        "capabilities": {"tools": {"listChanged": True}},
        "ttlMs": 60000,
        "cacheScope": "public",
        "_meta": {f"{META}serverInfo": {"name": "edge", "version": __version__}},
    }


@pytest.mark.parametrize(
    "headers",
    [
        {"Mcp-Method": None},
        {"Mcp-Method": "Tools/Call"},
        {"Mcp-Name": None},
        {"Mcp-Name": "up__other"},
        {"Mcp-Name": "=?base64?not base64?="},
        {"MCP-Protocol-Version": None},
        {"MCP-Protocol-Version": "2025-11-25"},
    ],
)
async def test_headers_must_match_the_body(serve, puppet, headers):
    gateway = await serve({"up": (up := await puppet("modern"))})
    answer = await gateway.wire("modern").send("tools/call", {"name": "up__echo"}, headers)
    message = await answer.last()
    assert (answer.status, message["error"]["code"], message["id"]) == (400, -32020, answer.id)
    assert not up.seen("tools/call")


async def test_a_repeated_routing_header_is_refused(serve, http):
    client = (await serve()).wire("modern")
    headers = [*client.headers().items(), ("Mcp-Method", "tools/list"), ("Mcp-Method", "tools/call")]
    async with http.post(client.url, json=client.message("tools/list"), headers=headers) as response:
        assert (await response.json())["error"]["code"] == -32020


async def test_an_unknown_version_is_told_the_known_ones(serve):
    error = await (await serve()).wire("modern", version="2099-01-01").error("tools/list")
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099-01-01")
    assert "2026-07-28" in error["data"]["supported"]


@pytest.mark.parametrize("meta", [{f"{META}clientCapabilities": None}, {f"{META}logLevel": "loud"}])
async def test_a_malformed_envelope_gets_400(serve, meta):
    assert await (await (await serve()).wire("modern").send("tools/list", {"_meta": meta})).error() == (
        400,
        -32602,
    )


@pytest.mark.parametrize(
    "method", ["initialize", "ping", "logging/setLevel", "resources/subscribe", "prompts/list", "x/y"]
)
async def test_a_method_it_does_not_have_gets_404(serve, method):
    assert await (await (await serve()).wire("modern").send(method)).error() == (404, -32601)


async def test_there_are_no_sessions(serve):
    client = (await serve()).wire("modern")
    assert [(await client.http_request(method)).status for method in ("GET", "DELETE")] == [405, 405]
    answer = await client.send("tools/list", {}, {"Mcp-Session-Id": "ignored"})
    assert (answer.status, answer.is_stream, "Mcp-Session-Id" in answer.headers) == (200, False, False)
    assert await (await client.post([client.message("tools/list")])).error() == (400, -32600)


@pytest.mark.parametrize(("era", "status"), [("modern", 400), ("legacy", 200)])
async def test_an_upstreams_error_stays_an_error_under_the_status_of_the_callers_era(
    serve, puppet, era, status
):
    def refuse(turn):
        raise Failure(-32021, "needs more", 400, requiredCapabilities={"sampling": {}})

    (up := await puppet("modern")).on["tools/call"] = refuse
    answer = await (await serve({"up": up})).wire(era).send("tools/call", {"name": "up__echo"})
    expected = {"code": -32021, "message": "needs more", "data": {"requiredCapabilities": {"sampling": {}}}}
    message = await answer.last()
    assert (answer.status, message.get("error")) == (status, expected), message


async def test_a_long_call_is_kept_alive_and_then_answered_on_the_stream(serve, puppet, clock):
    release = asyncio.Event()

    async def slow(turn):
        await release.wait()
        return text("done")

    (up := await puppet("modern")).on["tools/call"] = slow
    sending = asyncio.create_task(
        (await serve({"up": up})).wire("modern").send("tools/call", {"name": "up__echo"})
    )
    await eventually(lambda: up.seen("tools/call"))
    clock.advance(16)
    answer = await sending
    assert (await answer.line(), answer.headers["X-Accel-Buffering"]) == (b": keep-alive\n", "no")
    release.set()
    assert (await answer.last())["result"]["content"] == text("done")["content"]
