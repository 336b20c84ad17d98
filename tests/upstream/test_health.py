"""What `/v1/upstreams` and a refused model are told must be true."""

import asyncio
import sys

import pytest
from aiohttp import web

from tests.servers.http_quirks import QuirkyServers
from tests.servers.puppet import Failure, text, tool
from tests.support.harness import ALICE, BOB
from tests.support.processes import is_running, unruly
from tests.support.waiting import eventually
from tests.support.wire import ERAS, outcome_of, receipt_of, text_of, value_of


def locked(turn):
    raise Failure(-32603, "database is locked")


async def hangs(turn):
    await asyncio.Future()


@pytest.mark.parametrize("era", ERAS)
async def test_a_server_that_cannot_list_its_tools_is_down_until_it_can(serve, puppet, clock, era):
    up = await puppet(era)
    lists, up.on["tools/list"] = up.on["tools/list"], locked
    gateway = await serve({"up": up})
    down = await gateway.upstream("up")
    assert (down["health"], down["last_error"]) == (
        "down",
        "The server cannot list its tools. It said: database is locked",
    )
    stream = await (await gateway.connect("modern")).listen()
    up.on["tools/list"] = lists
    told = asyncio.ensure_future(stream.next())
    await eventually(lambda: clock.advance(1) or told.done())
    assert told.result()["method"] == "notifications/tools/list_changed"
    assert (await gateway.upstream("up"))["health"] == "healthy"


async def test_that_is_noticed_with_nobody_listing_and_calls_are_still_tried(serve, puppet, clock, logs):
    gateway = await serve({"up": (up := await puppet("legacy"))})
    await gateway.until_health("up", "healthy")
    up.on["tools/list"] = locked
    await eventually(
        lambda: clock.advance(10) or [line for line in logs if "locked" in line.get("reason", "")]
    )
    assert (await gateway.upstream("up"))["health"] == "down"
    assert text_of(await gateway.wire("modern").call("up__echo")) == "{}"


@pytest.mark.parametrize("isolation", ["principal", "shared"])
async def test_a_child_that_stops_answering_is_down_and_then_replaced(serve, tmp_path, isolation):
    frozen = tmp_path / "frozen"
    gateway = await serve({"up": unruly(isolation=isolation, timeout="1s", env={"FROZEN": str(frozen)})})
    client = gateway.wire("modern")
    child = value_of(await client.call("up__pid"))
    frozen.touch()
    assert outcome_of(await client.call("up__pid")) == "outcome_unknown"
    assert "stopped answering" in (await gateway.until_health("up", "down"))["last_error"]
    await eventually(lambda: not is_running(child))
    frozen.unlink()
    assert value_of(await client.call("up__pid")) != child
    await gateway.until_health("up", "healthy")


async def test_with_no_calls_too_and_one_that_wakes_is_kept(serve, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("gateway.upstream.adapters.hangs.HANG_SECONDS", 0.2)
    frozen = tmp_path / "frozen"
    gateway = await serve({"up": unruly(isolation="shared", env={"FROZEN": str(frozen)})})
    child = value_of(await gateway.wire("modern").call("up__pid"))
    frozen.touch()

    async def is_down():
        clock.advance(1)
        return (await gateway.upstream("up"))["health"] == "down"

    await eventually(is_down)
    frozen.unlink()
    await gateway.until_health("up", "healthy")
    assert value_of(await gateway.wire("modern").call("up__pid")) == child


SEQUENTIAL = """
import json, os, sys, time
for request in map(json.loads, sys.stdin):
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {sys.argv[1]: {}}},
        f"{sys.argv[1]}/list": {sys.argv[1]: [{"name": "pid", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": str(os.getpid())}]},
    }
    print(request["method"], file=open(sys.argv[2], "a"))
    time.sleep(0.3 * (request["method"] == "tools/call"))
    if request["method"] in results:
        response = {"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}
        print(json.dumps(response), flush=True)
"""


def sequential(feature, methods):
    """A child that does one thing at a time, and ignores what it does not know."""
    arguments = ["-S", "-c", SEQUENTIAL, feature, str(methods)]
    return {
        "command": sys.executable,
        "args": arguments,
        "isolation": "shared",
        "protocol": "legacy",
        "roots": "never",
        "timeout": "1s",
    }


async def test_a_child_with_a_backlog_is_not_taken_for_hung(serve, tmp_path):
    methods = tmp_path / "methods"
    client = (await serve({"up": sequential("tools", methods)})).wire("modern")
    child = value_of(await client.call("up__pid"))
    await asyncio.gather(*(client.call("up__pid") for _ in range(9)))
    await eventually(lambda: methods.read_text().count("tools/list") > 1)
    assert is_running(child) and methods.read_text().count("initialize\n") == 1


async def test_nor_is_one_that_has_no_tools(serve, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("gateway.upstream.detection.SILENCE_SECONDS", 0.1)
    methods = tmp_path / "methods"
    gateway = await serve({"up": sequential("prompts", methods)})
    await gateway.until_health("up", "healthy")
    await eventually(lambda: clock.advance(10) or methods.read_text().count("prompts/list") > 4)
    assert methods.read_text().count("initialize\n") == 1


async def test_a_server_that_no_longer_has_tools_is_not_down_for_them(serve, puppet, clock):
    (up := await puppet("modern")).on["tools/list"] = locked
    gateway = await serve({"up": up})
    await gateway.until_health("up", "down")
    up.about["capabilities"] = {"prompts": {}}
    clock.advance(5)
    await gateway.until_health("up", "healthy")


async def test_undeclared_tools_are_found_after_an_outage(serve, puppet, clock):
    up = await puppet("legacy")
    up.about["capabilities"] = {"prompts": {}}
    lists, up.on["tools/list"] = up.on["tools/list"], lambda turn: web.Response(status=503)
    client = (await serve({"up": up})).wire("modern")
    assert await client.tool_names() == []
    up.on["tools/list"] = lists

    async def listed():
        clock.advance(10)
        return await client.tool_names()

    assert await eventually(listed) == ["up__echo"]


async def test_a_list_is_not_asked_for_before_its_retry_after(serve, puppet, clock):
    up = await puppet("modern")
    up.on["tools/list"] = lambda turn: web.Response(status=429, headers={"Retry-After": "120"})
    client = (await serve({"up": up})).wire("modern")
    for _ in range(10):
        await client.tool_names()
        clock.advance(5)
    assert len(up.seen("tools/list")) == 1


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
async def test_a_caller_is_not_told_a_secret_that_the_server_quotes(serve, puppet, method):
    def refuses(turn):
        raise Failure(-32603, f"bad key {turn.headers['X-Key']}")

    (up := await puppet("legacy")).on[method] = refuses
    gateway = await serve({"up": {"url": up.url, "headers": {"X-Key": "not-to-be-shown"}}})
    result = await gateway.wire("modern", BOB).call("up__echo")
    assert outcome_of(result) == "upstream_unavailable" and "not-to-be-shown" not in text_of(result)


async def test_a_server_that_lists_but_lets_every_call_time_out_is_down(serve, puppet):
    (up := await puppet("modern")).on["tools/call"] = hangs
    gateway = await serve({"up": {"url": up.url, "timeout": "1s"}})
    await asyncio.gather(*(gateway.wire("modern").call("up__echo") for _ in range(3)))
    assert "last 3 calls time out" in (await gateway.until_health("up", "down"))["last_error"]
    up.on["tools/call"] = lambda turn: text("ok")
    await gateway.wire("modern").call("up__echo")
    await gateway.until_health("up", "healthy")


@pytest.mark.parametrize("stream", ["stderr", "stdout"])
async def test_only_admins_see_a_childs_last_lines_masked(serve, stream):
    ending = "\nError: GITHUB_TOKEN is required\n  at main\nv1\n"
    lines = f"'noise\\n' * 50 + 'using ' + os.environ['TOKEN'] + {ending!r}"
    script = f"import os, sys; sys.{stream}.write({lines}); sys.exit(1)"
    settings = {"command": sys.executable, "args": ["-S", "-c", script], "env": {"TOKEN": "not-to-be-shown"}}
    gateway = await serve({"up": settings})
    down = await gateway.upstream("up")
    assert (
        down["last_error"] == "The server exited with status 1. It last said: Error: GITHUB_TOKEN is required"
    )
    assert len(down["last_output"]) == 20 and down["last_output"][-4] == "using [redacted]"
    told = text_of(await gateway.wire("modern").call("up__anything"))
    assert "operator" in told and "GITHUB" not in told + str(await gateway.get("/v1/upstreams", ALICE))


@pytest.mark.slow
async def test_they_come_with_a_failure_from_another_gateway_process(replicas):
    holder, other = (await replicas({"up": unruly()})).nodes
    await holder.wire("modern").call("up__noise")
    assert outcome_of(await other.wire("modern").call("up__crash")) == "outcome_unknown"
    assert "token=[redacted] \x1b[2J" in (await other.upstream("up"))["last_output"]


@pytest.mark.parametrize(
    ("status", "headers", "advice"),
    [
        (401, {}, "operator"),
        (403, {}, "would be refused again"),
        (413, {}, "would be refused again"),
        (429, {"Retry-After": "30"}, "Wait 30 s"),
        (409, {}, "try again shortly"),
        (301, {"Location": "/mcp/"}, "operator"),
    ],
)
async def test_advice_fits_the_cause(serve, puppet, status, headers, advice):
    (up := await puppet("modern")).on["tools/call"] = lambda turn: web.Response(
        status=status, headers=headers
    )
    result = await (await serve({"up": up})).wire("modern").call("up__echo")
    assert outcome_of(result) == "upstream_unavailable" and advice in text_of(result)
    assert ("shortly" in text_of(result)) == (status == 409)


async def test_so_does_the_advice_for_an_approved_call(serve, puppet):
    (up := await puppet("modern")).on["tools/call"] = lambda turn: web.Response(status=401)
    gateway = await serve({"up": up}, [{"tools": ["*"], "effect": "approve"}], approvals={"hold": "1ms"})
    client = gateway.wire("modern", BOB)
    await gateway.decide(decision := receipt_of(await client.call("up__echo")))
    told = text_of(await client.collect(decision))
    assert "operator" in told and "The approval stands" in told and "shortly" not in told


@pytest.mark.parametrize("location", ["/mcp/?key=hunter2", "https://other.test/mcp/"])
async def test_a_redirect_that_is_not_followed_is_named_to_admins(serve, puppet, location):
    up = await puppet("legacy")
    moved = lambda turn: web.Response(status=301, headers={"Location": location})  # noqa: E731
    up.on |= dict.fromkeys(("server/discover", "initialize", "GET"), moved)
    gateway = await serve({"up": up})
    target = location if location.startswith("https") else f"{up.url}/"
    assert (await gateway.upstream("up"))["last_error"].endswith(f"It points to {target}")
    assert "/mcp/" not in text_of(await gateway.wire("modern").call("up__echo"))


@pytest.mark.parametrize("name", ["empty_stream_for_ping", "status_404_for_an_unknown_method"])
async def test_a_server_that_cannot_take_a_ping_is_steady(serve, aiohttp_server, clock, name):
    servers = await QuirkyServers(aiohttp_server).start()
    gateway = await serve({"up": {"url": servers.url(name)}})
    await gateway.until_health("up", "healthy")
    await eventually(lambda: clock.advance(10) or servers.seen["tools/list"] > 10)
    assert servers.seen["initialize"] <= 5 and servers.seen["ping"] <= 4
    assert (await gateway.upstream("up"))["health"] == "healthy"


async def test_sessions_that_never_last_are_opened_ever_more_slowly(serve, puppet, clock):
    up, opened = await puppet("legacy"), []
    initialize = up.on["initialize"]

    async def ends_the_session(turn):
        await turn.write(b": open\n\n")
        await asyncio.sleep(0.01)
        up.sessions.discard(turn.session)
        return turn.stream

    up.on |= {
        "initialize": lambda turn: opened.append(clock.now()) or initialize(turn),
        "GET": ends_the_session,
    }
    await serve({"up": up})
    settled = clock.now() + 60
    await eventually(lambda: clock.advance(0.5) or (opened and opened[-1] > settled + 120))
    # A pause is 30 s by then. A check and a list may each open one after it, and each tries twice.
    assert len([time for time in opened if time > settled]) < 35


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        (
            {"properties": {"a": {"properties": {"b": {"type": "int"}}}}},
            "in inputSchema.properties.a.properties.b.type:",
        ),
        (
            {"properties": {"a": {"anyOf": [{}, {"required": True}]}}},
            "in inputSchema.properties.a.anyOf[1].required:",
        ),
        ({"$defs": {"Order": "string"}}, "in inputSchema.$defs.Order:"),
        ({"properties": {"a": {"items": {"x-mcp-header": "A"}}}}, "'a.items' has x-mcp-header"),
        (
            {"properties": {n: {"type": "string", "x-mcp-header": "A"} for n in "ab"}},
            "'a' and 'b' have the same",
        ),
    ],
)
async def test_a_withheld_tools_reason_names_the_property(serve, puppet, definition, reason):
    gateway = await serve(
        {"up": await puppet("modern", [tool("bad", inputSchema={"type": "object", **definition})])}
    )
    assert (await gateway.upstream("up"))["withheld"][0]["reason"].startswith(reason)
