"""What is settled anew for each call: the time, shadow rules, and rate limits with a condition."""

from datetime import UTC, datetime

import pytest

from tests.servers.puppet import tool
from tests.support.harness import ALICE, BOB, FAY
from tests.support.oauth import OAUTH, personal_key
from tests.support.wire import outcome_of, receipt_of


def shadow(name, effect, **more):
    return {"name": name, "tools": ["up__*"], "effect": effect, "mode": "shadow", **more}


async def test_a_verdict_by_the_time_is_not_cached_and_is_made_again_before_a_run(serve, puppet, clock):
    end = datetime.fromtimestamp(clock.now() + 600, UTC).isoformat()
    rules = [
        {"tools": ["up__*"], "when": f"now > timestamp('{end}')", "effect": "deny"},
        {"tools": ["up__*"], "effect": "approve"},
    ]
    gateway = await serve({"up": await puppet("modern")}, rules, approvals={"hold": "1ms"})
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo")))
    clock.advance(601)
    assert outcome_of(await client.collect(held)) == outcome_of(await client.call("up__echo")) == "denied"
    assert "up__echo" in await client.tool_names()


async def test_a_shadow_rule_hides_holds_and_stops_nothing(serve, puppet):
    rules = [shadow("all", "deny"), shadow("big", "approve", when="args.n > 9")]
    gateway = await serve({"up": await puppet("modern")}, rules)
    client = gateway.wire("modern")
    assert await client.tool_names() == ["up__echo"]
    await client.call("up__echo", n=1)
    await client.call("up__echo", n=10)
    params = b'{"name":"up__echo","arguments":{"n":1,"n":2}}'
    repeated = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":%b}' % params
    await (await gateway.wire("legacy").post(repeated)).last()
    both = [{"rule": "all", "effect": "deny"}, {"rule": "big", "effect": "approve"}]
    assert [(e["outcome"], e["rule"], e["shadow"]) for e in await gateway.events()] == [
        ("ok", None, both[:1]),
        *[("ok", None, both)] * 2,
    ]


@pytest.mark.every_store
async def test_the_rules_after_it_decide_and_activity_finds_what_it_would_have_done(serve, puppet):
    rules = [
        {"tools": ["up__*"], "when": "has(args.first)", "effect": "allow"},
        shadow("open", "allow"),
        {"tools": ["up__echo"], "effect": "approve"},
    ]
    up = await puppet("modern", [tool("echo")])
    gateway = await serve({"up": up}, rules, approvals={"hold": "1ms"})
    client = gateway.wire("modern")
    await client.call("up__echo", first=1)
    await gateway.decide(held := receipt_of(await client.call("up__echo")))
    await client.collect(held)
    await gateway.reconfigure([rules[1], {"tools": ["up__*"], "effect": "deny"}])
    await client.error("tools/call", name="up__echo")
    assert (await gateway.get("/v1/activity/summary", shadow="open"))["calls"] == {"ok": 1, "denied": 1}
    assert [event["outcome"] for event in await gateway.events(shadow="*")] == [
        "pending_approval",
        "ok",
        "denied",
    ]


async def test_rate_limits_by_owner_for_all_and_on_a_condition(serve, puppet):
    limits = [
        {"tools": ["up__owned"], "by": "owner"},
        {"tools": ["up__shared"], "by": "all"},
        {"tools": ["up__large"], "when": "args.n > 9"},
        {"tools": ["up__named"], "when": "principal.id == 'alice'"},
    ]
    up = await puppet("modern", [tool(name) for name in ("owned", "shared", "large", "named")])
    policy = {"rate_limits": [limit | {"calls": 1, "per": "1h"} for limit in limits]}
    gateway = await serve({"up": up}, policy, auth=OAUTH)
    agent = (await personal_key(gateway, ALICE))["key"]

    async def limited(name, *calls):
        return [
            bool((await gateway.wire("modern", token).call(name, n=n)).get("isError")) for token, n in calls
        ]

    assert await limited("up__owned", (ALICE, 1), (BOB, 1), (FAY, 1)) == [False, True, False]
    assert await limited("up__shared", (ALICE, 1), (FAY, 1)) == [False, True]
    assert await limited("up__large", *[(ALICE, n) for n in (1, 10, 1, 10, "?")]) == [False] * 3 + [True] * 2
    assert await limited("up__named", (BOB, 1), (BOB, 1), (ALICE, 1), (agent, 1)) == [False] * 3 + [True]
