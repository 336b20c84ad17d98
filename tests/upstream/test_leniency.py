"""Servers' faults that the gateway puts up with, beyond those that test_official_clients.py tries."""

import json

import pytest
from aiohttp import web

from tests.servers.http_quirks import ON_SSE, QuirkyServers
from tests.servers.puppet import SUBSCRIPTION, Failure, text, tool
from tests.support.cli import cli_process
from tests.support.processes import unruly
from tests.support.wire import ERAS, outcome_of, text_of, value_of

COMPLETE = {"ref": {"type": "ref/prompt", "name": "up__greet"}, "argument": {"name": "who", "value": "a"}}


@pytest.mark.parametrize(
    ("pages", "warns"),
    [
        ([("a", ""), ("b", None)], False),
        ([("a", "1"), ("b", ""), ("a", "1")], False),
        ([("a", "scroll"), ("b", "scroll"), ("", "scroll")], True),
        ([("ab", "again"), ("ab", "again")], True),
        ([("ab", "1"), ("ba", "2")], True),
        ([("a", "1"), ("", "2"), ("ab", None)], False),
    ],
)
async def test_each_tool_is_listed_once_however_the_pages_end(serve, puppet, pages, warns):
    def lists(turn):
        up.page = up.page + 1 if "cursor" in turn.params else 0
        names, cursor = pages[up.page]
        return {"tools": list(map(tool, names)), "nextCursor": cursor}

    (up := await puppet("modern")).on["tools/list"] = lists
    status = await (await serve({"up": up})).upstream("up")
    assert (status["tools"], status["withheld"], bool(status["warnings"])) == (["up__a", "up__b"], [], warns)


@pytest.mark.parametrize(("version", "declared"), [("2024-11-05", {"prompts": {}}), ("2025-11-25", {})])
async def test_what_a_server_did_not_or_could_not_declare_is_served(serve, puppet, version, declared):
    up = await puppet("legacy", version=version)
    up.about["capabilities"] = declared
    up.on["prompts/list"] = lambda turn: {"prompts": [{"name": "greet", "description": None}]}
    client = await (await serve({"up": up})).connect("legacy")
    assert await client.tool_names() == ["up__echo"]
    assert (await client.result("prompts/list"))["prompts"] == [{"name": "up__greet"}]
    assert (await client.result("completion/complete", **COMPLETE))["completion"]["values"] == []
    up.on["completion/complete"] = lambda turn: {"completion": {"values": ["ada"]}}
    assert (await client.result("completion/complete", **COMPLETE))["completion"]["values"] == ["ada"]


async def test_check_names_what_is_left_undeclared_and_a_list_that_fails(serve, puppet):
    def fails(turn):
        raise Failure(-32603, "disk is gone")

    up = await puppet("legacy", resources={})
    up.on |= {"prompts/list": lambda turn: {"prompts": [{"name": "greet"}]}, "resources/list": fails}
    said = (await cli_process("check", "-c", (await serve({"up": up})).file)).out
    assert "its prompts are not served" in said and "cannot list its resources. It said: disk is gone" in said


async def test_a_hint_that_is_no_boolean_does_not_loosen_policy(serve, puppet):
    up = await puppet("modern", [tool("wipe", annotations={"readOnlyHint": "true", "destructiveHint": 0})])
    gateway = await serve({"up": up}, [{"tools": ["*"], "when": "tool.destructive", "effect": "deny"}])
    assert await gateway.wire("modern").tool_names() == []


@pytest.mark.parametrize("framing", [b"[%b]", b"data: %b\n\n"])
async def test_a_result_for_another_request_is_never_taken(serve, puppet, framing):
    def mixed_up(turn):
        body = json.dumps({"jsonrpc": "2.0", "id": turn.message["id"] + 1, "result": text("someone else's")})
        kind = "text/event-stream" if b"data" in framing else "application/json"
        return web.Response(body=framing % body.encode(), content_type=kind)

    (up := await puppet("legacy")).on["tools/call"] = mixed_up
    result = await (await serve({"up": up})).wire("modern").call("up__echo")
    assert outcome_of(result) == "outcome_unknown" and "id of another request" in text_of(result)


async def test_a_last_event_needs_no_blank_line_and_large_numbers_survive_mending(serve, puppet):
    def answer(turn):
        result = b'{"content": [], "structuredContent": {"a": NaN, "b": "NaN", "c": %d, "d": 1.10}}' % 10**30
        body = b'data: {"jsonrpc": "2.0", "id": %d, "result": %b}' % (turn.message["id"], result)
        return web.Response(body=body, content_type="text/event-stream")

    (up := await puppet("legacy")).on["tools/call"] = answer
    result = await (await serve({"up": up})).wire("modern").call("up__echo")
    assert result["structuredContent"] == {"a": None, "b": "NaN", "c": 10**30, "d": 1.1}


@pytest.mark.parametrize(("announced", "works"), [("/messages/", True), ("/elsewhere/", False)])
async def test_http_sse_behind_an_ingress_that_strips_a_prefix(
    serve, aiohttp_server, monkeypatch, announced, works
):
    def behind_ingress(visit):
        if visit.method == "GET":
            return visit.open_sse(announced + "?session={session}")
        return web.Response(status=404) if "elsewhere" in visit.request.path else None

    monkeypatch.setitem(ON_SSE, "api", (None, behind_ingress))
    gateway = await serve({"up": {"url": (await QuirkyServers(aiohttp_server).start()).url("api")}})
    assert (text_of(await gateway.wire("modern").call("up__run")) == "ran") == works
    assert works or (await gateway.upstream("up"))["last_error"].endswith("That path is /elsewhere/")


@pytest.mark.parametrize("era", ERAS)
async def test_a_subscription_that_the_server_leaves_out_is_not_claimed(serve, puppet, era):
    up = await puppet("modern", resources={"subscribe": True})
    listen = up.on["subscriptions/listen"]

    async def choosy(turn):
        if turn.params["notifications"].get("resourceSubscriptions") != ["a://no"]:
            return await listen(turn)
        agreed = {"notifications": {}, "_meta": {SUBSCRIPTION: turn.message["id"]}}
        await turn.send(method="notifications/subscriptions/acknowledged", params=agreed)
        return {}

    up.on["subscriptions/listen"] = choosy
    client = await (await serve({"up": up})).connect(era)
    if era == "modern":
        assert (await client.listen("a://yes", "a://no")).agreed["resourceSubscriptions"] == ["a://yes"]
    else:
        assert "offers no updates" in (await client.error("resources/subscribe", uri="a://no"))["message"]


async def test_a_command_may_start_with_a_tilde(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = unruly()
    (tmp_path / "server").symlink_to(settings["command"])
    (tmp_path / "script").write_text("#!/no/such/interpreter\n")
    (tmp_path / "script").chmod(0o755)
    gateway = await serve({"up": settings | {"command": "~/server"}, "broken": {"command": "~/script"}})
    assert value_of(await gateway.wire("modern").call("up__count")) == 1
    assert "the interpreter on the first line" in (await gateway.upstream("broken"))["last_error"]


async def test_a_stream_can_be_read_as_pythons_requests_reads_it(serve, puppet):
    words = "café \u2028 \x85"

    async def streams(turn):
        await turn.send(method="notifications/progress", params={"progress": 1, **turn.params["_meta"]})
        reply = {"jsonrpc": "2.0", "id": turn.message["id"], "result": text(words)}
        await turn.write(f"data: {json.dumps(reply, ensure_ascii=False)}\n\n".encode())
        return turn.stream

    (up := await puppet("legacy")).on["tools/call"] = streams
    client = (await serve({"up": up})).wire("modern")
    answer = await client.send("tools/call", {"name": "up__echo", "_meta": {"progressToken": 1}})
    lines = (await answer.response.read()).decode(answer.response.charset or "latin-1").splitlines()
    assert answer.is_stream and text_of(json.loads(lines[-2].removeprefix("data: "))["result"]) == words
