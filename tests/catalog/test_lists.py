import asyncio
import json
import re
import threading

import pytest

from gateway.upstream.lists import reader
from tests.servers.puppet import Failure, text, tool
from tests.support.harness import ALICE, BOB
from tests.support.waiting import eventually
from tests.support.wire import ERAS, META, text_of

pairs = pytest.mark.parametrize(("era", "upstream_era"), [(a, b) for a in ERAS for b in ERAS])


def names_its_tool(turn):
    return text(turn.params["name"])


@pairs
async def test_what_the_gateway_does_not_know_passes_through(serve, puppet, era, upstream_era):
    extra = {"future": [10**30, 0.1], "_meta": {"com.example/x": {"y": 1}}}
    definition = tool("echo", outputSchema={"type": "object"}, annotations={"readOnlyHint": True}, **extra)
    (up := await puppet(upstream_era, [definition])).on["tools/call"] = lambda turn: text("hi", **extra)
    client = await (await serve({"up": up})).connect(era)

    assert (await client.result("tools/list"))["tools"] == [definition | {"name": "up__echo"}]
    result = await client.result("tools/call", name="up__echo", arguments={"n": 10**30}, **extra)

    sent = up.seen("tools/call")[0].params
    assert (sent["name"], sent["arguments"]) == ("echo", {"n": 10**30})
    for carrier in (sent, result):
        assert (carrier["future"], carrier["_meta"]["com.example/x"]) == (extra["future"], {"y": 1})
    assert (f"{META}protocolVersion" in sent["_meta"]) == (upstream_era == "modern")
    assert ("resultType" in result) == (f"{META}serverInfo" in result["_meta"]) == (era == "modern")


@pairs
@pytest.mark.parametrize(
    "result", [{"content": [], "structuredContent": {"n": 1}}, text("broke", isError=True)]
)
async def test_a_result_is_not_checked_against_the_output_schema(serve, puppet, era, upstream_era, result):
    up = await puppet(upstream_era, [tool("echo", outputSchema={"type": "object", "required": ["n"]})])
    up.on["tools/call"] = lambda turn: result
    relayed = await (await (await serve({"up": up})).connect(era)).call("up__echo")
    assert {key: value for key, value in relayed.items() if key not in ("resultType", "_meta")} == result


async def test_pages_are_joined_and_order_is_stable(serve, puppet):
    def page(turn):
        number = int(turn.params.get("cursor", 0))
        return {"tools": [tool(f"t{9 - number}")]} | ({"nextCursor": str(number + 1)} if number < 2 else {})

    (paged := await puppet("legacy")).on["tools/list"] = page
    result = (
        await (await serve({"z": paged, "a": await puppet("modern")})).wire("modern").result("tools/list")
    )
    assert [t["name"] for t in result["tools"]] == [
        "z__t9",
        "z__t8",
        "z__t7",
        "a__echo",
    ] and "nextCursor" not in result


async def test_a_long_list_is_read_off_the_event_loop(serve, puppet, monkeypatch):
    threads, build = set(), reader.build_listing
    monkeypatch.setattr(
        reader, "build_listing", lambda *a, **k: threads.add(threading.current_thread()) or build(*a, **k)
    )
    up = await puppet("modern", [tool(f"t{n}", description="x" * 1000) for n in range(100)])
    listed = await (await serve({"up": up})).wire("modern").result("tools/list")
    assert sum(each["name"].startswith("up__") for each in listed["tools"]) == 100
    assert threads and threading.current_thread() not in threads


async def test_a_definition_that_is_nested_too_deeply_is_withheld(serve, puppet):
    deep = json.loads('{"a":' * 250 + "1" + "}" * 250)
    gateway = await serve({"up": await puppet("modern", [tool("deep", _meta=deep), tool("echo")])})
    names = [each["name"] for each in (await gateway.wire("modern").result("tools/list"))["tools"]]
    assert "up__echo" in names and "up__deep" not in names


async def test_a_list_that_never_ends_costs_only_its_upstream(serve, puppet):
    (endless := await puppet("modern")).on["tools/list"] = lambda turn: {
        "tools": [tool(f"x{turn.message['id']}-{number}") for number in range(5000)],
        "nextCursor": "again",
    }
    assert await (await serve({"a": endless, "b": await puppet("modern")})).wire("modern").tool_names() == [
        "b__echo"
    ]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "object", "properties": {"n": {"type": "int"}}}, "'int'"),
        ({"type": "object", "$defs": {"a": {"anyOf": [{"items": {"type": ["string", "str"]}}]}}}, "'str'"),
        ({"type": "array"}, "root"),
        ("object", "inputSchema"),
        ({"type": "object", "required": True}, "required"),
        ({"type": "object", "properties": {"n": {"type": "number", "x-mcp-header": "N"}}}, "x-mcp-header"),
        (
            {"type": "object", "properties": {"n": {"type": "string", "x-mcp-header": "a\r\nb"}}},
            "x-mcp-header",
        ),
    ],
)
async def test_a_tool_with_a_broken_schema_is_withheld_and_the_operator_told(
    serve, puppet, logs, schema, reason
):
    sound = tool(
        "sound",
        inputSchema={"type": "object", "properties": {"type": {"const": {"type": "int"}}, "any": True}},
    )
    gateway = await serve({"up": await puppet("legacy", [tool("broken", inputSchema=schema), sound])})
    assert await gateway.wire("modern").tool_names() == ["up__sound"]
    assert (await gateway.wire("modern").error("tools/call", name="up__broken"))["code"] == -32602
    (withheld,) = (await gateway.upstream("up"))["withheld"]
    assert withheld["name"] == "broken" and reason in withheld["reason"]
    assert any(line["event"] == "withheld" and line["name"] == "broken" for line in logs)


async def test_awkward_names_become_legal_stable_and_distinct_and_route_back(serve, puppet):
    originals = ["x" * 54 + "1", "x" * 54 + "2", "a.b", "a:b", "a_b", "é 世", "a__b"]
    (up := await puppet("modern", [*map(tool, originals)])).on["tools/call"] = names_its_tool
    config = {"up": {"url": up.url, "prefix": "fifteen-letters"}}
    gateway = await serve(config)
    exposed = await gateway.wire("modern").tool_names()
    assert len(set(exposed)) == len(originals)
    assert all(re.fullmatch(r"fifteen-letters__[A-Za-z0-9_-]{1,31}", name) for name in exposed)
    assert [text_of(await gateway.wire("modern").call(name)) for name in exposed] == originals
    assert [event["tool"] for event in await gateway.events()] == [f"up__{name}" for name in originals]
    up.tools = up.tools[1:][::-1]
    assert await (await serve(config)).wire("modern").tool_names() == exposed[1:][::-1]


async def test_on_a_clash_the_first_upstream_wins_and_the_operator_is_told(serve, puppet):
    first, second = await puppet("modern", [tool("a.b")]), await puppet("legacy", [tool("a.b"), tool("c")])
    gateway = await serve({"one": {"url": first.url, "prefix": ""}, "two": {"url": second.url, "prefix": ""}})
    client = gateway.wire("modern")
    assert await client.tool_names() == ["a.b", "c"]
    await client.call("a.b")
    assert (len(first.seen("tools/call")), len(second.seen("tools/call"))) == (1, 0)
    reason = "'one' has the name, so it is only at /mcp/two"
    assert (await gateway.upstream("two"))["withheld"] == [{"name": "a.b", "reason": reason}]


@pytest.mark.parametrize("era", ERAS)
async def test_an_upstreams_own_path_shows_it_alone_under_its_own_names(serve, puppet, era):
    gateway = await serve(
        {
            "a": await puppet("legacy", [tool("x.y")], instructions="About a."),
            "b": await puppet("modern", prompts={}),
        }
    )
    client = await gateway.connect(era, path="/mcp/a")
    assert await client.tool_names() == ["x.y"]
    assert (await client.describe())["capabilities"] == {"tools": {"listChanged": True}}
    await client.call("x.y")
    assert (await client.error("tools/call", name="b__echo"))["code"] == -32602
    assert [event["tool"] for event in await gateway.events(outcome="ok")] == ["a__x.y"]


@pytest.mark.parametrize(("mode", "calls"), [("refuse", []), ("forward", ["hidden"])])
async def test_unlisted_tools(serve, puppet, mode, calls):
    up = await puppet("modern")
    await (
        (await serve({"up": {"url": up.url, "unlisted_tools": mode}}))
        .wire("modern")
        .send("tools/call", {"name": "up__hidden"})
    )
    assert [turn.params["name"] for turn in up.seen("tools/call")] == calls


async def test_a_tool_added_without_notice_is_found_on_a_second_look(serve, puppet, clock):
    client = (await serve({"up": (up := await puppet("modern"))})).wire("modern")
    await client.tool_names()
    up.tools.append(tool("new"))
    clock.advance(2)
    assert text_of(await client.call("up__new")) == "{}"


@pytest.mark.parametrize("era", ERAS)
async def test_instructions_are_the_operators_then_each_upstreams(serve, puppet, era):
    upstreams = {
        "b": await puppet("legacy", instructions="Use b."),
        "mute": await puppet("legacy"),
        "a": await puppet("modern", instructions="Use a."),
    }
    client = await (await serve(upstreams, instructions="Be brief.")).connect(era)
    assert (await client.describe())["instructions"] == "Be brief.\n\n## b\nUse b.\n\n## a\nUse a."


@pytest.mark.parametrize("era", ERAS)
async def test_capabilities_are_those_of_the_upstreams(serve, puppet, era):
    ui = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html"]}}
    upstreams = {
        "a": await puppet("legacy", resources={"subscribe": True}),
        "b": await puppet("modern", logging={}, extensions=ui),
    }
    assert (await (await (await serve(upstreams)).connect(era)).describe())["capabilities"] == {
        "tools": {"listChanged": True},
        "resources": {"listChanged": True, "subscribe": True},
        "logging": {},
        "extensions": ui,
    }


async def test_an_extensions_method_reaches_the_upstream_that_declares_extensions(serve, puppet):
    up = await puppet("modern", extensions={"com.example/skills": {}})
    up.on |= {"skills/list": lambda turn: {"skills": [1]}, "Tools/Call": names_its_tool}
    client = (await serve({"plain": await puppet("legacy"), "up": up})).wire("modern")
    assert (await client.result("skills/list"))["skills"] == [1]
    assert (await client.error("Tools/Call", name="echo"))["code"] == -32601


async def test_a_legacy_upstreams_list_gets_the_modern_hints_and_is_cached(serve, puppet, clock):
    up = await puppet("legacy")
    gateway = await serve({"up": up}, list_cache={"ttl_ms": 5000})
    for token in (ALICE, BOB):
        result = await gateway.wire("modern", token, "/mcp/up").result("tools/list")
        assert (result["resultType"], result["ttlMs"], result["cacheScope"]) == ("complete", 5000, "public")
    # Here an admin has the webhook tools too.
    assert (await gateway.wire("modern").result("tools/list"))["cacheScope"] == "private"
    assert len(up.seen("tools/list")) == 1
    clock.advance(6)
    await gateway.wire("modern").tool_names()
    assert len(up.seen("tools/list")) == 2


async def test_a_private_list_is_not_shared_and_makes_the_merged_one_private(serve, puppet):
    up = await puppet("modern")
    up.on["tools/list"] = lambda turn: {
        "tools": [tool(f"n{len(up.seen('tools/list'))}")],
        "ttlMs": 9000,
        "cacheScope": "private",
    }
    gateway = await serve({"up": up, "other": await puppet("legacy")})
    alice, bob, again = [
        await gateway.wire("modern", token).result("tools/list") for token in (ALICE, BOB, ALICE)
    ]
    assert (alice["ttlMs"], alice["cacheScope"]) == (9000, "private")
    assert alice["tools"] == again["tools"] != bob["tools"]


async def test_a_list_that_depends_on_capabilities_is_kept_apart(serve, puppet):
    up = await puppet("modern")
    up.on["tools/list"] = lambda turn: {
        "tools": [*map(tool, ["base", *turn.params["_meta"][f"{META}clientCapabilities"]])]
    }
    gateway = await serve({"up": up})
    plain, able = gateway.wire("modern"), gateway.wire("modern", capabilities={"sampling": {}})
    assert (await plain.tool_names(), await able.tool_names()) == (["up__base"], ["up__base", "up__sampling"])
    assert (await able.result("tools/list"))["cacheScope"] == "private"
    assert (await plain.error("tools/call", name="up__sampling"))["code"] == -32602


async def test_a_list_changed_inside_one_session_stays_that_callers(serve, puppet):
    unlocked = set()

    async def unlock(turn):
        unlocked.add(turn.session)
        await turn.send(method="notifications/tools/list_changed")
        return text("unlocked")

    up = await puppet("legacy")
    up.on |= {
        "tools/call": unlock,
        "tools/list": lambda turn: {"tools": [tool("login"), *[tool("vault")] * (turn.session in unlocked)]},
    }
    gateway = await serve({"up": up})
    alice, bob = await gateway.connect("legacy"), await gateway.connect("legacy", BOB)
    stream = await alice.listen()
    await alice.call("up__login")
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert (await alice.tool_names(), await bob.tool_names()) == (["up__login", "up__vault"], ["up__login"])
    assert (await bob.error("tools/call", name="up__vault"))["code"] == -32602


async def test_a_slow_list_is_left_out_and_announced_when_it_comes(serve, puppet, monkeypatch):
    monkeypatch.setattr("gateway.upstream.lists.cache.HTTP_WAIT_SECONDS", 0.3)
    release = asyncio.Event()

    async def slow(turn):
        await release.wait()
        return {"tools": [tool("late")]}

    (up := await puppet("modern")).on["tools/list"] = slow
    client = (await serve({"slow": up, "quick": await puppet("modern")})).wire("modern")
    stream = await client.listen()
    assert "slow__late" not in await client.tool_names()
    release.set()
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert await client.tool_names() == ["slow__late", "quick__echo"]


async def test_the_last_list_stands_when_a_refresh_fails(serve, puppet, clock):
    def fail(turn):
        raise Failure(-32603)

    client = (await serve({"up": (up := await puppet("modern"))})).wire("modern")
    await client.tool_names()
    up.on["tools/list"] = fail
    clock.advance(61)
    assert await client.tool_names() == ["up__echo"]
    await eventually(lambda: len(up.seen("tools/list")) == 2)


@pairs
async def test_prompts_resources_templates_and_completion(serve, sdk_server, puppet, era, upstream_era):
    gateway = await serve(
        {"other": await puppet("legacy", resources={}, prompts={}), "up": sdk_server(upstream_era)}
    )
    async with gateway.sdk(era) as client:
        assert "up__test_simple_prompt" in [prompt.name for prompt in (await client.list_prompts()).prompts]
        prompt = await client.get_prompt("up__test_prompt_with_arguments", {"arg1": "a", "arg2": "b"})
        assert prompt.messages[0].content.text == "A prompt. a b"
        assert "test://static-text" in [
            resource.uri for resource in (await client.list_resources()).resources
        ]
        assert (await client.read_resource("test://static-text")).contents[0].text == "Static words."
        (template,) = (await client.list_resource_templates()).resource_templates
        assert json.loads((await client.read_resource("test://template/7/data")).contents[0].text) == {
            "id": "7"
        }
    wire, argument = await gateway.connect(era), {"name": "id", "value": "v"}
    for reference, seen in (
        ({"type": "ref/prompt", "name": "up__test_simple_prompt"}, "test_simple_prompt"),
        ({"type": "ref/resource", "uri": template.uri_template}, template.uri_template),
    ):
        assert (await wire.result("completion/complete", ref=reference, argument=argument))["completion"][
            "values"
        ] == [f"v {seen}"]
