import pytest

from tests.support.harness import ADMIN, ALICE, BOB, FAY
from tests.support.oauth import OAUTH, personal_key
from tests.support.wire import outcome_of, receipt_of, value_of

CONFIRM = {"name": "ask-me", "tools": ["up__*"], "effect": "confirm", "approvers": ["finance"]}


@pytest.fixture
def confirming(serve, puppet):
    async def start(*rules):
        gateway = await serve(
            {"up": await puppet("modern")}, list(rules), approvals={"hold": "1ms"}, auth=OAUTH
        )
        gateway.key = (await personal_key(gateway, ALICE))["key"]
        return gateway

    return start


@pytest.mark.every_store
async def test_only_an_agents_own_person_confirms_and_needs_no_role(confirming):
    gateway = await confirming({"tools": ["*"], "when": "principal.id == 'x'", "effect": "deny"}, CONFIRM)
    for token in (gateway.key, BOB):
        client = gateway.wire("modern", token)
        held = receipt_of(await client.call("up__echo", n=1))
        assert (await gateway.get("/v1/decisions", FAY))["items"] == []
        votes = [await gateway.decide(held, token=voter) for voter in (token, FAY, ADMIN, ALICE)]
        assert votes == [403, 403, 403, 200] and value_of(await client.collect(held)) == {"n": 1}


async def test_without_such_a_person_it_is_approve(confirming):
    gateway = await confirming(CONFIRM)
    for token in (ALICE, (await gateway.mint(principal="bot", kind="agent"))["key"]):
        held = receipt_of(await gateway.wire("modern", token).call("up__echo"))
        assert [await gateway.decide(held, token=voter) for voter in (ALICE, FAY)] == [403, 200]


async def test_a_person_cannot_confirm_what_they_would_need_approval_for(confirming):
    needed = {"tools": ["up__*"], "when": "principal.kind == 'user'", "effect": "approve"}
    gateway = await confirming(CONFIRM)
    client = gateway.wire("modern", gateway.key)
    await gateway.decide(held := receipt_of(await client.call("up__echo")), token=ALICE)
    await gateway.reconfigure([needed, CONFIRM])
    assert outcome_of(await client.collect(held)) == "denied"
    held = receipt_of(await client.call("up__echo"))
    for token, status in ((FAY, "pending_approval"), (ALICE, "approved")):
        assert (await gateway.decide(held, token=token), await gateway.status(held)) == (200, status)
