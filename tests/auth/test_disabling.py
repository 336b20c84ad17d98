"""Offboarding."""

import asyncio
from urllib.parse import quote

import pytest

from tests.servers.identity_provider import CLIENT
from tests.servers.puppet import tool
from tests.support.cli import cli
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.oauth import (
    OAUTH,
    OAuthClient,
    personal_key,
    signed_in_client,
    signed_in_command_line,
    status_with,
)
from tests.support.waiting import eventually
from tests.support.webhooks import LOOPBACK
from tests.support.wire import ERAS, receipt_of

HOLD = {"tools": ["up__held"], "effect": "approve"}


async def change(gateway, person, action, token=ADMIN):
    return await gateway.rest("POST", f"/v1/people/{quote(person, safe='')}/{action}", token)


@pytest.mark.every_store
async def test_it_stops_the_person_and_all_their_agents_on_another_replica(serve, puppet, visit):
    up = await puppet("modern", [tool("held"), tool("slow")])
    up.on["tools/call"] = lambda turn: asyncio.Event().wait()
    here, there = [await serve({"up": up}, [HOLD], auth=OAUTH, approvals={"hold": "1ms"}) for _ in range(2)]
    alice = await visit(there, ALICE)
    clients = await signed_in_client(there, alice), await signed_in_command_line(there, alice)
    keys = [
        (await personal_key(there, ALICE))["key"],
        (await there.mint(principal="alice"))["key"],
        ALICE,
        BOB,
    ]
    tokens, late = [*keys, *(each.token for each in clients)], await OAuthClient(there).register()
    code = await late.code(alice)
    wires = [await there.connect(ERAS[n % 2], token) for n, token in enumerate(tokens)]
    held = [receipt_of(await wire.call("up__held", n=n)) for n, wire in enumerate(wires)]
    assert await there.decide(held[0]) == 200
    streams = [await wire.listen() for wire in wires]
    calls = [asyncio.ensure_future(wire.send("tools/call", {"name": "up__slow"})) for wire in wires]
    await eventually(lambda: len(up.seen("tools/call")) == len(wires))

    status, person = await change(here, "alice", "disable")
    assert (status, person["disabled"], person["disabled_by"]) == (200, True, "root")
    await asyncio.gather(
        *calls, *(stream.rest() for stream in streams), there.until_listed_as("cancelled", *held)
    )
    await eventually(lambda: all(turn.hung_up for turn in up.seen("tools/call")))
    assert {await status_with(each, token) for each in (here, there) for token in tokens} == {401}
    assert not await alice.is_signed_in() and "disabled your access" in (await alice.sign_in(ALICE)).text
    assert await status_with(there, FAY) == 200

    assert (await change(there, "alice", "enable"))[1]["disabled"] is False
    assert [await status_with(there, token) for token in tokens] == [200] * 4 + [401] * 2
    assert not await alice.is_signed_in()
    for answer in (await late.redeem(code), *[await each.try_to_refresh() for each in clients]):
        assert answer.json["error"] == "invalid_grant"
    await alice.sign_in(ALICE)
    assert await status_with(there, (await signed_in_client(there, alice)).token) == 200


@pytest.mark.parametrize("subject", ["auth0|5f7c", "ada@example.com", "a/b c%2F?#é"])
async def test_it_stops_a_providers_user_whatever_their_id_and_outlasts_a_restart(
    serve, provider, visit, subject
):
    provider.user, auth = {"sub": subject, "name": "Ada"}, OAUTH | {"jwt": [provider.settings(login=CLIENT)]}
    gateway = await serve(auth=auth)
    ada, token = await visit(gateway), provider.jwt()
    await ada.get("/sign-in/sso")
    assert await ada.is_signed_in() and await status_with(gateway, token) == 200
    assert (await gateway.cli("people", "disable", f"sso:{subject}", "--json")).json["name"] == "Ada"
    assert not await ada.is_signed_in() and await status_with(gateway, token) == 401
    assert (await ada.get("/sign-in/sso")).status == 403
    await gateway.stop()
    assert await status_with(await serve(auth=auth), provider.jwt()) == 401


@pytest.mark.every_store
async def test_it_stops_their_handlers_until_they_are_enabled(serve_with_webhooks, puppet, receiver):
    gateway = await serve_with_webhooks(
        {"up": await puppet("modern")}, webhooks=LOOPBACK | {"register": "all"}
    )
    _, admin = await gateway.rest("POST", "/v1/keys", json={"principal": "alice", "roles": ["admin"]})
    await gateway.register(admin["key"], actions=["deploy"])
    await gateway.register(admin["key"], "/events", events=["tool_call.completed"])
    await gateway.register(BOB, actions=["own"])
    await gateway.register(ADMIN, actions=["kept"])
    receiver.answer, gus = lambda delivery: 500, gateway.wire("modern", GUS)
    trigger = await gateway.propose(client=gus)
    await receiver.nth(2)

    async def stopped_are(*wanted):
        return [each["stopped"] for each in (await gateway.get("/v1/handlers"))["items"]] == list(wanted)

    await change(gateway, "alice", "disable")
    await eventually(lambda: stopped_are(False, True, True, True))
    triggers = len((await gateway.get("/v1/triggers"))["items"])
    assert (await gus.call("action__propose", action="deploy"))["isError"]
    await gus.call("up__echo")
    assert len((await gateway.get("/v1/triggers"))["items"]) == triggers
    receiver.clock.advance(3600)
    assert "stopped" in (await gateway.reaches(trigger, status="dead"))["note"]
    assert (await gateway.rest("POST", f"/v1/triggers/{trigger}/replay"))[0] == 409

    receiver.answer = lambda delivery: 200
    await change(gateway, "alice", "enable")
    await eventually(lambda: stopped_are(False, False, False, False))
    await gateway.rest("POST", f"/v1/triggers/{trigger}/replay")
    await gateway.reaches(trigger, status="delivered")


async def test_only_an_admin_disables_and_only_another_person(serve):
    gateway = await serve()
    for person, token, status in [
        ("alice", FAY, 403),
        ("root", ADMIN, 409),
        ("bob", ADMIN, 404),
        ("x", ADMIN, 404),
    ]:
        assert (await change(gateway, person, "disable", token))[0] == status
    assert [(await change(gateway, "alice", "disable"))[0] for _ in range(2)] == [200, 200]
    assert len((await gateway.get("/v1/audit", action="person.disabled"))["items"]) == 1


@pytest.mark.every_store
async def test_the_list_has_each_person_with_what_is_known_of_them(serve, provider, clock):
    gateway = await serve(auth=OAUTH | {"jwt": [provider.settings(roles={"approver": ["finance"]})]})
    await personal_key(gateway, provider.jwt(name="Ada Lovelace", email="ada@example.com"))
    people = {each["id"]: each for each in (await gateway.get("/v1/people"))["items"]}
    assert people.keys() == {"root", "alice", "fay", "gus", "sso:ada"}
    known = {"name": "Ada Lovelace", "email": "ada@example.com", "groups": ["finance"], "roles": ["approver"]}
    assert people["sso:ada"].items() >= (known | {"agents": 1, "has_credential": True}).items()
    clock.advance(31 * 86400)
    (ada,) = (await gateway.get("/v1/people", q="lovelace"))["items"]
    assert (ada["confirmed_at"], ada["has_credential"]) == (people["sso:ada"]["confirmed_at"], False)


async def test_the_command_works_on_the_store_and_a_running_gateway_follows(serve):
    gateway = await serve()
    assert await status_with(gateway, BOB) == 200
    assert (await cli("people", "disable", "alice", "-c", gateway.file, "--json")).json["disabled"]

    async def is_stopped():
        return await status_with(gateway, BOB) == 401

    await eventually(is_stopped)
    listed = (await cli("people", "list", "--search", "fay", "-c", gateway.file)).out
    assert "fay\t-\t-\tfinance\tapprover\t0" in listed


async def test_a_held_call_stays_ended_even_if_no_gateway_ran_in_between(serve, puppet):
    config = {
        "upstreams": {"up": await puppet("modern", [tool("held")])},
        "rules": [HOLD],
        "approvals": {"hold": "1ms"},
    }
    gateway = await serve(**config)
    held = receipt_of(await gateway.wire("modern", BOB).call("up__held"))
    await gateway.stop()
    for action in ("disable", "enable"):
        assert (await cli("people", action, "alice", "-c", gateway.file)).status == 0
    gateway = await serve(**config)
    assert await gateway.decide(held) == 409
    assert await gateway.decide(receipt_of(await gateway.wire("modern", BOB).call("up__held"))) == 200
