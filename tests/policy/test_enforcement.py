"""Policy in the running gateway."""

import pytest

from tests.servers.puppet import tool
from tests.support.harness import ALICE, BOB, FAY, TOKENS
from tests.support.waiting import eventually
from tests.support.wire import ERAS, outcome_of, text_of

pytestmark = pytest.mark.every_store


@pytest.mark.parametrize("era", ERAS)
async def test_a_denied_call_is_explained_and_a_barred_tool_looks_unknown(serve, puppet, era):
    upstream = await puppet(
        "modern", [tool("pay"), tool("wipe"), tool("read", annotations={"readOnlyHint": True})]
    )
    rules = [
        {"name": "reads", "tools": ["*"], "when": "tool.read_only && !tool.destructive", "effect": "allow"},
        {"name": "cap", "tools": ["up__pay"], "when": "args.n > 9", "effect": "deny", "reason": "Too much."},
        {"name": "finance", "tools": ["up__*"], "when": "'finance' in principal.groups", "effect": "allow"},
    ]
    gateway = await serve({"up": {"url": upstream.url, "prefix": "x"}}, rules, policy={"default": "deny"})
    fay, alice = await gateway.connect(era, FAY), await gateway.connect(era, ALICE)
    assert (await fay.tool_names(), await alice.tool_names()) == (
        ["x__pay", "x__wipe", "x__read"],
        ["x__read"],
    )
    denied = await fay.call("x__pay", n=10)
    assert outcome_of(denied) == "denied" and "Too much" in text_of(denied)
    assert text_of(await fay.call("x__pay", n=9)) == '{"n": 9}'
    for name in ("x__wipe", "x__nope"):
        assert await alice.error("tools/call", name=name) == {
            "code": -32602,
            "message": f"Unknown tool: '{name}'",
        }
    assert len(upstream.seen("tools/call")) == 1
    recorded = [(event["outcome"], event["rule"]) for event in await gateway.events()]
    assert recorded == [("denied", "cap"), ("ok", "finance"), ("denied", None), ("invalid", None)]
    if era == "modern":
        assert (await fay.result("tools/list"))["cacheScope"] == "private"


async def test_resources_prompts_and_completion_follow_the_rules(serve, puppet):
    upstream = await puppet("modern", resources={"subscribe": True}, prompts={}, completions={})
    upstream.on |= {
        "resources/list": lambda turn: {
            "resources": [{"uri": f"doc://{n}/a", "name": n} for n in ("open", "secret")]
        },
        "resources/read": lambda turn: {"contents": []},
        "prompts/list": lambda turn: {"prompts": [{"name": "open"}, {"name": "secret"}]},
        "prompts/get": lambda turn: {"messages": []},
    }
    rules = [
        {"resources": ["doc://secret/*"], "prompts": ["up__secret"], "effect": "deny"},
        {"prompts": ["*"], "when": "args.topic == 'pay'", "effect": "deny"},
    ]
    client = await (await serve({"up": upstream}, rules)).connect("modern")
    assert [item["name"] for item in (await client.result("resources/list"))["resources"]] == ["open"]
    assert [item["name"] for item in (await client.result("prompts/list"))["prompts"]] == ["up__open"]
    typed = {"argument": {"name": "a", "value": ""}}
    for method, params in [
        ("resources/read", {"uri": "doc://secret/a"}),
        ("resources/read", {"uri": "doc://open/a", "URI": "doc://secret/a"}),
        ("prompts/get", {"name": "up__secret"}),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "up__secret"}, **typed}),
        (
            "completion/complete",
            {"ref": {"type": "ref/prompt", "name": "up__open", "Name": "secret"}, **typed},
        ),
        ("completion/complete", {"ref": {"type": "ref/resource", "uri": "doc://secret/{x}"}, **typed}),
    ]:
        assert (await client.error(method, **params))["code"] == -32602
    assert (
        "denies"
        in (await client.error("prompts/get", name="up__open", arguments={"topic": "pay"}))["message"]
    )
    assert not any(
        upstream.seen(method) for method in ("resources/read", "prompts/get", "completion/complete")
    )
    assert (await client.listen("doc://secret/a", "doc://open/a")).agreed["resourceSubscriptions"] == [
        "doc://open/a"
    ]
    await client.result("resources/read", uri="doc://open/a")
    await client.result("prompts/get", name="up__open", arguments={"topic": "cats"})


async def test_a_rate_limit_is_per_principal_and_shared_by_replicas(serve, puppet, clock):
    upstreams = {"up": await puppet("modern")}
    policy = {"rate_limits": [{"tools": ["up__*"], "calls": 3, "per": "1m"}]}
    first, second = await serve(upstreams, policy), await serve(upstreams, policy)
    results = [await gateway.wire("modern").call("up__echo") for gateway in (first, second) * 2]
    assert [result.get("isError") for result in results[:3]] == [None] * 3
    assert outcome_of(results[3]) == "rate_limited" == (await first.outcomes())[3]
    assert "isError" not in await first.wire("modern", BOB).call("up__echo")
    clock.advance(60)
    assert "isError" not in await first.wire("modern").call("up__echo")


async def test_retry_after_is_the_time_until_every_limit_has_room(serve, puppet, clock):
    limits = [{"tools": ["up__*"], "calls": 1, "per": "10m"}, {"tools": ["*"], "calls": 2, "per": "1h"}]
    client = (await serve({"up": await puppet("modern")}, {"rate_limits": limits})).wire("modern")
    for left in (200, 2600):
        assert "isError" not in await client.call("up__echo")
        clock.advance(400)
        refused = await client.call("up__echo")
        wait = refused["_meta"]["mcp-gateway/outcome"]["retry_after"]
        assert left - 60 < wait <= left + 1 and f"Wait {wait} s" in text_of(refused)
        clock.advance(wait)
    assert "isError" not in await client.call("up__echo")


async def test_an_anonymous_call_that_needs_approval_is_denied(serve, puppet):
    rules = [{"tools": ["up__echo"], "when": "args.n > 1", "effect": "approve"}]
    gateway = await serve({"up": await puppet("modern")}, rules, auth={"anonymous": True, "tokens": TOKENS})
    client = await gateway.connect("modern", None)
    assert await client.tool_names() == ["up__echo"]
    assert outcome_of(await client.call("up__echo", n=2)) == "denied" and not await gateway.pending()


async def test_a_glob_that_matches_no_tool_is_warned_about(serve, puppet, logs):
    await serve({"up": await puppet("modern")}, [{"tools": ["up__e*", "up.echo"], "effect": "deny"}])
    assert await eventually(lambda: [line["glob"] for line in logs if "glob" in line]) == ["up.echo"]
