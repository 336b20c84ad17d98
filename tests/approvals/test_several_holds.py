"""A call that several things hold needs all of their deciders, and none of those loosens another."""

import pytest
from ruamel.yaml import YAML

from tests.servers.puppet import tool
from tests.support.harness import ALICE, BOB, FAY, GUS
from tests.support.oauth import OAUTH, personal_key
from tests.support.processes import ROOT
from tests.support.wire import receipt_of, value_of

EVERY = {"tools": ["up__*"]}
FINANCE = EVERY | {"approvers": ["finance"]}
OVER = {"budgets": [FINANCE | {"name": "b", "limit": 0, "per": "1d", "over": "approve"}]}
SECURITY = EVERY | {"effect": "approve", "approvers": ["security"]}


@pytest.mark.parametrize(
    ("policy", "other"),
    [
        (OVER | {"rules": [SECURITY]}, "sec"),
        (OVER | {"rules": [EVERY | {"effect": "confirm"}]}, "alice"),
        ({"rules": [SECURITY, FINANCE | {"effect": "approve", "mode": "tighten"}]}, "sec"),
        (
            {"rules": [EVERY | {"when": "args.n < 9", "effect": "confirm"}, FINANCE | {"effect": "approve"}]},
            "alice",
        ),
    ],
)
async def test_each_must_agree(serve, puppet, policy, other):
    gateway = await serve({"up": await puppet("modern")}, policy, approvals={"hold": "1ms"})
    key = (await gateway.mint(principal="sec", roles=["approver"], groups=["security"]))["key"]
    client, voters = gateway.wire("modern", BOB), [FAY, {"sec": key, "alice": ALICE}[other]]
    for n in ("1", "2"):
        held = receipt_of(await client.call("up__echo", n=n))
        assert await gateway.decide(held, token=GUS) == 403
        for token, status in zip(voters, ("pending_approval", "approved"), strict=True):
            assert held in [each["id"] for each in (await gateway.get("/v1/decisions", token))["items"]]
            assert (await gateway.decide(held, token=token), await gateway.status(held)) == (200, status)
        assert value_of(await client.collect(held)) == {"n": n}
        voters.reverse()


async def test_the_exposure_policy_only_tightens_the_rules_around_it(serve, puppet):
    exposure = YAML(typ="safe").load(ROOT / "policies" / "exposure.yaml")
    rules = [
        {"tools": ["up__read", "up__send"], "effect": "allow"},
        *exposure["rules"],
        {"tools": ["up__wipe"], "effect": "deny"},
        {"tools": ["up__pay"], "effect": "approve", "quorum": 2},
    ]
    tools = [tool("read", annotations={"openWorldHint": False}), *map(tool, ("send", "pay", "wipe", "other"))]
    up, policy = await puppet("modern", tools), exposure | {"rules": rules}
    gateway = await serve({"up": up}, policy, approvals={"hold": "1ms"}, policy={"default": "deny"})
    client = gateway.wire("modern", BOB)
    assert [name for name in await client.tool_names() if name.startswith("up__")] == [
        "up__read",
        "up__send",
        "up__pay",
    ]
    assert [value_of(await client.call(name)) for name in ("up__read", "up__send")] == [{}, {}]
    held = [receipt_of(await client.call(name)) for name in ("up__send", "up__pay")]
    decisions = [await gateway.get(f"/v1/decisions/{each}") for each in held]
    assert [(each["rule"], each["quorum"]) for each in decisions] == [
        ("exfiltration", 1),
        ("exfiltration", 2),
    ]
    for name in ("up__wipe", "up__other"):
        await client.error("tools/call", name=name)


async def test_a_rule_that_tightens_only_for_its_person_adds_to_a_personal_agents_own(serve, puppet):
    rules = [
        SECURITY | {"when": "principal.kind == 'agent'"},
        FINANCE | {"when": "principal.id == 'alice'", "effect": "approve", "mode": "tighten"},
    ]
    gateway = await serve({"up": await puppet("modern")}, rules, approvals={"hold": "1ms"}, auth=OAUTH)
    client = gateway.wire("modern", (await personal_key(gateway, ALICE))["key"])
    await gateway.decide(held := receipt_of(await client.call("up__echo")))
    assert await gateway.status(held) == "pending_approval"


async def test_one_vote_meets_several_terms_a_lapsed_one_does_no_harm_and_a_denial_resets_trust(
    serve, puppet, clock
):
    until = f"now < timestamp('{clock.moment(600).isoformat()}') && args.n > 1"
    rules = [
        EVERY | {"effect": "approve", "quorum": 2, "earn_trust": {"after": 1}},
        FINANCE | {"when": until, "effect": "approve", "mode": "tighten"},
    ]
    gateway = await serve({"up": await puppet("modern")}, rules, approvals={"hold": "1ms"})
    client = gateway.wire("modern")
    held = [receipt_of(await client.call("up__echo", n=n)) for n in (1, 2, 3)]
    assert [await gateway.decide(each, token=token) for each in held[:2] for token in (GUS, FAY)] == [200] * 4
    assert value_of(await client.call("up__echo", n=0)) == {"n": 0}
    await gateway.decide(held[2], "deny")
    assert receipt_of(await client.call("up__echo", n=0))
    clock.advance(601)
    assert value_of(await client.collect(held[1])) == {"n": 2}
