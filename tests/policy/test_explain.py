"""`policy explain` agrees with the gateway."""

import pytest

from tests.servers.puppet import tool
from tests.support.cli import cli
from tests.support.harness import ALICE, BOB, FAY, TOKENS
from tests.support.wire import outcome_of, text_of

TOOLS = [tool("look", annotations={"readOnlyHint": True}), tool("wipe")]
RULES = [
    {"name": "reads", "tools": ["*"], "when": "tool.read_only", "effect": "allow"},
    {"name": "finance", "tools": ["*"], "when": "'finance' in principal.groups", "effect": "allow"},
    {"name": "agents", "tools": ["*"], "when": "principal.owner == 'alice'", "effect": "approve"},
    {"name": "rest", "tools": ["*"], "effect": "deny"},
]


async def explain(gateway, *arguments):
    return await cli("policy", "explain", *arguments, "-c", gateway.file, "--json")


async def test_it_looks_up_the_callers_groups_and_the_tools_annotations(serve, puppet, provider):
    auth = {"tokens": TOKENS, "jwt": [provider.settings()]}
    gateway = await serve({"up": await puppet("modern", TOOLS)}, RULES, auth=auth, approvals={"hold": "1ms"})
    key = (await gateway.mint(principal="books", kind="agent", groups=["finance"]))["key"]
    assert (await explain(gateway, "up__wipe", "--principal", "books")).json["rule"] == "finance"
    for token in (ALICE, BOB, FAY, key, provider.jwt()):
        for name in ("up__look", "up__wipe"):
            await (await gateway.wire("modern", token).send("tools/call", {"name": name})).last()
    events = await gateway.events()
    assert {event["rule"] for event in events} == {rule["name"] for rule in RULES}
    for event in events:
        found = (await explain(gateway, event["tool"], "--principal", event["principal"])).json
        assert found["rule"] == event["rule"] == (await explain(gateway, "--event", event["id"])).json["rule"]
    assert (await explain(gateway, "up__wipe", "--principal", "fay", "--group", "x")).json["rule"] == "rest"


async def test_it_says_what_it_could_not_look_up(serve, puppet):
    gateway = await serve({"up": (up := await puppet("modern", TOOLS))}, RULES)
    for groups in ([], ["finance"]):
        await gateway.mint(principal="carol", groups=groups)
    assert (
        "another credential makes it a user in"
        in (await explain(gateway, "up__wipe", "--principal", "carol")).err
    )
    assert (
        "no token, key or recorded call" in (await explain(gateway, "up__wipe", "--principal", "nobody")).err
    )
    assert "no upstream lists that tool" in (await explain(gateway, "up__typo")).err
    alone = await cli(
        "policy", "explain", "up__look", "--principal", "carol", "-f", gateway.file.with_name("policy.yaml")
    )
    assert "taken for a user in no group" in alone.err and "taken to have no annotations" in alone.err
    await gateway.wire("modern").call("up__look")
    await up.stop()
    ran = await explain(gateway, "up__look")
    assert ran.json["rule"] == "reads" and "is unreachable" in ran.err


async def test_it_takes_the_name_that_a_client_sees(serve, puppet):
    up = await puppet("modern", [tool("pay.out", annotations={"readOnlyHint": True})])
    gateway = await serve({"up": {"url": up.url, "prefix": "other"}}, RULES)
    (name,) = await gateway.wire("modern").tool_names()
    found = (await explain(gateway, name)).json
    assert (found["subject"], found["rule"]) == ("up__pay.out", "reads")


@pytest.mark.every_store
async def test_an_event_is_found_by_those_who_may_see_it(serve, puppet):
    rules = [{"name": "pin", "tools": ["*"], "when": "args.password == 'x'", "effect": "deny"}]
    gateway = await serve({"up": await puppet("modern")}, rules)
    await gateway.wire("modern", BOB).call("up__echo", password="x")
    (event,) = await gateway.events()
    statuses = [
        (await gateway.rest("GET", f"/v1/activity/{event['id']}", token))[0] for token in (BOB, ALICE, FAY)
    ]
    assert statuses == [200, 200, 404]
    assert "give them with --args" in (await explain(gateway, "--event", event["id"])).err
    found = (await explain(gateway, "--event", event["id"], "--args", '{"password": "y"}')).json
    assert (found["effect"], found["recorded"]) == ("allow", {"outcome": "denied", "rule": "pin"})
    assert "no event with that id" in (await explain(gateway, "--event", "evt_" + "f" * 24)).err


@pytest.mark.parametrize(("effect", "default"), [("deny", "allow"), ("allow", "deny")])
async def test_a_denial_leads_with_the_condition_that_could_not_be_evaluated(serve, puppet, effect, default):
    rules = [
        {"name": "big", "tools": ["*"], "when": "args.amount > 5", "effect": effect, "reason": "Too much"}
    ]
    gateway = await serve({"up": await puppet("modern")}, rules, policy={"default": default})
    result = await gateway.wire("modern").call("up__echo", amuont=1)
    lead = "The policy rule 'big' could not read the arguments ("
    assert (
        outcome_of(result) == "denied"
        and text_of(result).startswith(lead)
        and "Too much" not in text_of(result)
    )
    assert (await cli("policy", "explain", "up__echo", "-c", gateway.file)).out.startswith(f"deny: {lead}")
