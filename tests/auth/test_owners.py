"""A user sees what is their agents', and may change no more than before."""

import pytest

from tests.support.harness import ADMIN, ALICE, BOB, TOKENS
from tests.support.waiting import eventually
from tests.support.wire import receipt_of

pytestmark = pytest.mark.every_store

STRANGER = "carol-token-for-tests"
HOLD = {"tools": ["up__echo"], "effect": "approve", "earn_trust": {"after": 3}}


async def test_each_list_has_the_agents_records_for_its_user_and_no_other(serve, puppet, receiver):
    webhooks = {"allow_networks": ["127.0.0.0/8"], "register": "all", "retry_schedule": ["1ms"]}
    gateway = await serve(
        {"up": await puppet("modern")},
        [HOLD],
        approvals={"hold": "1ms"},
        webhooks=webhooks,
        auth={"tokens": [*TOKENS, {"token": STRANGER, "principal": "carol"}]},
    )
    agent, receiver.answer = gateway.wire("modern", BOB), lambda delivery: 500
    await gateway.decide(receipt_of(await agent.call("up__echo", n=1)))
    held = receipt_of(await agent.call("up__echo", n=2))
    wanted = {"url": f"{receiver.url}/secret-path", "actions": ["deploy"]}
    _, handler = await gateway.rest("POST", "/v1/handlers", BOB, json=wanted)
    await agent.call("action__propose", action="deploy", payload={})

    async def dead():
        return (await gateway.get("/v1/triggers", ALICE, status="dead"))["items"]

    (trigger,) = await eventually(dead)
    for route in ("decisions", "trust", "handlers", "triggers"):
        seen = [(await gateway.get(f"/v1/{route}", token))["items"] for token in (ADMIN, ALICE, STRANGER)]
        everything, owners, strangers = ([each["id"] for each in items] for items in seen)
        assert everything and owners == everything and not strangers, route
        if route != "handlers":
            place = f"/v1/{route}/{owners[0]}"
            assert [(await gateway.rest("GET", place, token))[0] for token in (ALICE, STRANGER)] == [200, 404]
    assert await gateway.events(ALICE, owner="alice") == await gateway.events() and not await gateway.events(
        ALICE
    )
    assert [each["id"] for each in (await gateway.get("/v1/principals", ALICE))["items"]] == ["bob"]
    assert not (await gateway.get("/v1/principals", STRANGER, id="bob"))["items"]

    (listed,) = (await gateway.get("/v1/handlers", ALICE))["items"]
    assert "secret-path" not in listed["url"] and listed["objection"] and trigger["replay_objection"]
    assert await gateway.decide(held, token=ALICE) == 403
    for method, place in [
        ("POST", f"/v1/handlers/{handler['id']}/rotate"),
        ("DELETE", f"/v1/handlers/{handler['id']}"),
        ("POST", f"/v1/triggers/{trigger['id']}/replay"),
    ]:
        statuses = [(await gateway.rest(method, place, token))[0] for token in (ALICE, STRANGER)]
        assert statuses == [403, 404], place
