"""`tools__call` is the call that it names."""

import secrets

import pytest

from tests.servers.puppet import tool
from tests.support.pins import definition_of
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, receipt_of, text_of, value_of

pairs = pytest.mark.parametrize(("era", "upstream_era"), [(a, b) for a in ERAS for b in ERAS])
eras = pytest.mark.parametrize("era", ERAS)
SEARCHING = {"toolsets": {"all": {"discovery": "search"}}}


def wrapped(name, **arguments):
    return {"name": "tools__call", "arguments": {"name": name, "arguments": arguments}}


@pairs
async def test_it_keeps_questions_progress_and_cancellation(serve, sdk_server, era, upstream_era):
    gateway = await serve({"up": sdk_server(upstream_era)}, **SEARCHING)
    client, label = await gateway.connect(era, path="/mcp/all", capabilities=ASKABLE), secrets.token_hex(4)
    answer, watched = {"action": "accept", "content": {"name": "Ada"}}, {"_meta": {"progressToken": 7}}
    greeting = await client.converse("tools/call", wrapped("up__ask_name"), lambda question: answer)
    assert text_of(greeting["result"]) == "Hello, Ada!"

    stream = await client.send("tools/call", wrapped("up__test_tool_with_progress") | watched)
    assert [message["params"]["progress"] for message in (await stream.rest())[:-1]] == [0, 50, 100]

    hanging = await client.send("tools/call", wrapped("up__hang", label=label) | watched)
    if era == "modern":
        hanging.close()
    else:
        await client.notify("notifications/cancelled", requestId=hanging.id)

    async def is_cancelled():
        return (
            text_of(await client.result("tools/call", **wrapped("up__state_of", label=label))) == "cancelled"
        )

    await eventually(is_cancelled)
    assert [event["tool"] for event in await gateway.events(outcome="cancelled")] == ["up__hang"]
    assert await gateway.events(tool="tools__call") == []


@eras
async def test_it_keeps_tasks(serve, sdk_server, era):
    gateway = await serve({"up": sdk_server("modern")}, **SEARCHING)
    client = await gateway.connect(era, path="/mcp/all", capabilities=TASKS if era == "modern" else {})
    if era == "legacy":
        assert (await definition_of(client, "tools__call"))["execution"] == {"taskSupport": "optional"}
        task = (await client.result("tools/call", **wrapped("up__slow_compute"), task={}))["task"]
        result = await client.result("tasks/result", taskId=task["taskId"])
    else:
        task = await client.result("tools/call", **wrapped("up__slow_compute"))

        async def outcome():
            return (await client.result("tasks/get", taskId=task["taskId"])).get("result")

        result = await eventually(outcome)
    assert text_of(result) == "Computed"


@pairs
async def test_it_is_judged_held_and_recorded_once_and_its_headers_are_sent(serve, puppet, era, upstream_era):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    up = await puppet(upstream_era, [tool("deploy", inputSchema=schema)])
    rules = [{"tools": ["up__deploy"], "when": "args.region == 'eu'", "effect": "approve"}]
    rules += [{"tools": ["up__deploy"], "effect": "allow"}, {"tools": ["*"], "effect": "deny"}]
    gateway = await serve({"up": up}, rules, approvals={"hold": "1ms"}, **SEARCHING)
    client = await gateway.connect(era, path="/mcp/all")
    assert value_of(await client.result("tools/call", **wrapped("up__deploy", region="us"))) == {
        "region": "us"
    }
    held = receipt_of(await client.result("tools/call", **wrapped("up__deploy", region="eu")))
    decision = await gateway.get(f"/v1/decisions/{held}")
    assert (decision["tool"], decision["arguments"]) == ("up__deploy", {"region": "eu"})
    assert [event["tool"] for event in await gateway.events()] == ["up__deploy"] * 2
    await gateway.decide(held)
    assert value_of(await client.collect(held)) == {"region": "eu"}
    headers = [turn.headers.get("Mcp-Param-Region") for turn in up.seen("tools/call")]
    assert headers == (["us", "eu"] if upstream_era == "modern" else [None, None])


async def test_it_reaches_nothing_that_a_direct_call_would_not(serve, puppet):
    up = await puppet("modern", [tool("echo"), tool("purge"), tool("wipe")])
    toolsets = {"all": {"discovery": "search", "tools": ["up__echo", "up__purge"]}}
    gateway = await serve(
        {"up": up}, [{"tools": ["up__purge"], "effect": "deny"}], memory={}, toolsets=toolsets
    )
    client = gateway.wire("modern", path="/mcp/all")
    for name in ("up__purge", "up__wipe", "memory__search"):
        assert (await client.error("tools/call", **wrapped(name)))["message"] == f"Unknown tool: '{name}'"
    assert "Unknown" in (await gateway.wire("modern").error("tools/call", **wrapped("up__echo")))["message"]
    assert not up.seen("tools/call")
    assert text_of(await client.call("up__echo")) == "{}"  # a hit may also be called by its own name


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "`name`"),
        ({"name": "up__echo", "arguments": "{}"}, "`$.arguments`"),
        ({"name": "up__echo", "text": "misplaced"}, "`text`"),
        (wrapped("up__echo"), "cannot call itself"),
    ],
)
async def test_a_model_is_told_what_is_wrong_with_it(serve, puppet, arguments, said):
    gateway = await serve({"up": await puppet("modern")}, **SEARCHING)
    result = await gateway.wire("modern", path="/mcp/all").call("tools__call", **arguments)
    assert result["isError"] and said in text_of(result)


async def test_past_the_rate_limit_it_is_still_recorded_under_its_tool(serve, puppet):
    gateway = await serve({"up": await puppet("modern")}, limits={"requests_per_second": 5}, **SEARCHING)
    client = gateway.wire("modern", path="/mcp/all")
    while (await client.send("tools/call", wrapped("up__echo"))).status != 429:
        pass
    assert {event["tool"] for event in await gateway.events()} == {"up__echo"}


async def test_it_does_not_give_a_model_the_tools_that_only_an_app_may_call(serve, puppet):
    up = await puppet("modern", [tool("confirm", _meta={"ui": {"visibility": ["app"]}})])
    client = (await serve({"up": up}, **SEARCHING)).wire("modern", path="/mcp/all")
    assert "Unknown" in (await client.error("tools/call", **wrapped("up__confirm")))["message"]
    assert value_of(await client.call("tools__search", query="confirm"))["items"] == []
    assert text_of(await client.call("up__confirm")) == "{}"


async def test_an_upstream_may_still_be_called_tools(serve, puppet):
    gateway = await serve({"tools": await puppet("modern", [tool("call"), tool("search")])})
    assert await gateway.wire("modern").tool_names() == ["tools__call", "tools__search"]
    assert value_of(await gateway.wire("modern").call("tools__call", name="a", x=1)) == {"name": "a", "x": 1}
    assert (await gateway.events())[0]["arguments"] == {"name": "a", "x": 1}
