import json

import pytest

from tests.servers.puppet import text
from tests.support.guards import CARD, KEY, MASKED_CARD, details_of, guard
from tests.support.wire import ASKABLE, outcome_of, receipt_of, text_of

ON_THE_WAY_IN = guard(check=["arguments"])
HOLD = [{"name": "masked", "tools": ["up__*"], "when": f"args.a == '{MASKED_CARD}'", "effect": "approve"}]
KEEPING = {"activity": {"arguments": "full"}, "approvals": {"hold": "1ms"}}


def sent_to(up):
    return [turn.params["arguments"] for turn in up.seen("tools/call")]


async def test_the_rule_the_approver_the_event_and_the_upstream_have_one_value(serve, puppet):
    up = await puppet("modern")
    up.on["tools/call"] = lambda turn: (
        text("done")
        if "requestState" in turn.params
        else {
            "resultType": "input_required",
            "inputRequests": {"q": {"method": "roots/list"}},
            "requestState": "s",
        }
    )
    gateway = await serve({"up": up}, {"guards": [ON_THE_WAY_IN], "rules": HOLD}, **KEEPING)
    client, call = (
        gateway.wire("modern", capabilities=ASKABLE),
        {"name": "up__echo", "arguments": {"a": CARD}},
    )
    await gateway.decide(held := receipt_of(await client.call("up__echo", a=CARD)))
    assert text_of((await client.converse("tools/call", call, lambda _: {"roots": []}))["result"]) == "done"
    decision, events = await gateway.get(f"/v1/decisions/{held}"), await gateway.events()
    assert [decision["arguments"], events[0]["arguments"], *sent_to(up)] == [{"a": MASKED_CARD}] * 4
    assert "4111 " not in json.dumps(events)


@pytest.mark.parametrize(
    ("terms", "kept"),
    [
        ({"action": "block", "patterns": ["EMP-\\d+"]}, {"a": "[redacted:patterns]"}),
        ({"max_bytes": 300}, "[413 bytes]"),
    ],
)
async def test_a_blocked_call_does_not_run_and_its_event_lacks_the_text(serve, puppet, terms, kept):
    up = await puppet("modern")
    gateway = await serve({"up": up}, {"guards": [guard(check=["arguments"], **terms)]}, **KEEPING)
    result = await gateway.wire("modern").call("up__echo", a="EMP-" + "7" * 400)
    assert details_of(result) == {"code": "blocked", "guard": "g", "ran": "no"} and not sent_to(up)
    assert [(each["arguments"], each["ran"]) for each in await gateway.events()] == [(kept, "no")]


async def test_a_call_that_is_refused_before_its_guards_keeps_no_arguments(serve, puppet):
    policy = {"guards": [ON_THE_WAY_IN], "rate_limits": [{"tools": ["*"], "calls": 1, "per": "1h"}]}
    gateway = await serve({"up": await puppet("modern")}, policy, **KEEPING)
    for _ in range(2):
        await gateway.wire("modern").call("up__echo", a=CARD)
    await gateway.wire("modern").error("tools/call", name="up__ecko", arguments={"a": CARD})
    kept = [each["arguments"] for each in await gateway.events()]
    assert kept == [{"a": MASKED_CARD}, "[28 bytes]", "[28 bytes]"]


async def test_fixed_arguments_are_not_masked_and_a_mirrored_header_is_not_passed_on(serve, puppet):
    up = await puppet("modern")
    settings = {"url": up.url, "unlisted_tools": "forward", "tools": {"*": {"arguments": {"key": KEY}}}}
    gateway = await serve({"up": settings}, {"guards": [ON_THE_WAY_IN]})
    call = {"name": "up__unlisted", "arguments": {"a": CARD}}
    await (await gateway.wire("modern").send("tools/call", call, {"Mcp-Param-A": CARD})).last()
    assert (
        sent_to(up) == [{"a": MASKED_CARD, "key": KEY}]
        and CARD not in up.seen("tools/call")[0].headers.values()
    )


async def test_a_held_call_does_not_run_past_a_guard_that_came_later(serve, puppet):
    up, rules = await puppet("modern"), [{"tools": ["up__*"], "effect": "approve"}]
    gateway = await serve({"up": up}, rules, **KEEPING)
    client = gateway.wire("modern")
    held = [receipt_of(await client.call("up__echo", a=a)) for a in (CARD, "fine")]
    await gateway.reconfigure({"rules": rules, "guards": [ON_THE_WAY_IN]})
    assert [await gateway.decide(each) for each in held] == [200, 200]
    assert outcome_of(await client.collect(held[0])) == "cancelled"
    await client.collect(held[1])
    assert sent_to(up) == [{"a": "fine"}]


async def test_a_prompts_arguments_are_masked_and_a_uri_is_blocked(serve, puppet):
    up = await puppet("modern", prompts={}, resources={})
    up.on |= {
        "prompts/list": lambda _: {"prompts": [{"name": "p"}]},
        "prompts/get": lambda _: {"messages": []},
    }
    client = (await serve({"up": up}, {"guards": [ON_THE_WAY_IN]})).wire("modern")
    await client.result("prompts/get", name="up__p", arguments={"a": CARD})
    assert up.seen("prompts/get")[0].params["arguments"] == {"a": MASKED_CARD}
    error = await client.error("resources/read", uri=f"https://example.com/?k={KEY}")
    assert error["data"]["mcp-gateway/outcome"]["code"] == "blocked" and not up.seen("resources/read")


async def test_a_subscription_and_a_completion_are_guarded_too(serve, puppet):
    up = await puppet("legacy", prompts={}, resources={"subscribe": True}, completions={})
    up.on["prompts/list"] = lambda _: {"prompts": [{"name": "p"}]}
    up.on["completion/complete"] = lambda _: {"completion": {"values": []}}
    client = await (await serve({"up": up}, {"guards": [ON_THE_WAY_IN]})).connect("legacy")
    await client.error("resources/subscribe", uri=f"a://b?{KEY}")
    await client.result(
        "completion/complete",
        ref={"type": "ref/prompt", "name": "up__p"},
        argument={"name": "a", "value": CARD},
    )
    assert up.seen("completion/complete")[0].params["argument"] == {"name": "a", "value": MASKED_CARD}
    assert not up.seen("resources/subscribe")
