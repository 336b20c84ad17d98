import asyncio
import re

import pytest
from aiohttp import web

from tests.servers.identity_provider import CLIENT
from tests.support.harness import ADMIN, ALICE, FAY, GUS, TOKENS
from tests.support.slack import RULE
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, text_of, value_of

MODES = ("socket", "signed")


@pytest.mark.every_store
@pytest.mark.parametrize("mode", MODES)
async def test_a_quorum_is_met_by_one_vote_in_slack_and_one_in_the_console(
    serve_with_slack, slack, link, visit, mode
):
    gateway = await serve_with_slack([RULE | {"quorum": 2}], mode)
    console = await link(gateway, FAY, "UFAY")
    message = await slack.message_with(held := await gateway.hold(n=1))
    await slack.press("UFAY", message)
    await slack.message_with("Approved by fay", "Waiting for: 2 from the approvers (1 so far)")
    assert (await console.post(f"/decisions/{held}", do="approve")).status == 409  # she is one person
    await slack.press("UFAY", message)
    assert "needs someone else" in await slack.told("UFAY")
    await (await visit(gateway, GUS)).post(f"/decisions/{held}", do="approve")
    assert value_of(await gateway.agent.collect(held)) == {"n": 1}
    assert await slack.message_with("Approved by fay\nApproved by gus", "succeeded") is message
    votes = (await gateway.get("/v1/audit", action="vote.cast"))["items"]
    assert {vote["actor"]: vote["details"].get("via") for vote in votes} == {"fay": "slack", "gus": None}


@pytest.mark.parametrize("mode", MODES)
async def test_deny_asks_for_a_reason_which_the_agent_gets(serve_with_slack, slack, link, mode):
    gateway = await serve_with_slack(mode=mode)
    await link(gateway, FAY, "UFAY")
    await slack.press("UFAY", await slack.message_with(held := await gateway.hold()), "Deny")
    await eventually(lambda: slack.views)
    assert await gateway.status(held) == "pending_approval"
    await slack.submit("UFAY", "Wrong order")
    await slack.message_with("Denied by fay: Wrong order")
    denial = await gateway.agent.collect(held)
    assert outcome_of(denial) == "denied" and "Wrong order" in text_of(denial)


async def test_anyone_else_is_told_privately_why_not(serve_with_slack, slack, link):
    gateway = await serve_with_slack([RULE | {"approvers": ["finance"]}])
    for token, user in ((FAY, "UFAY"), (GUS, "UGUS"), (ADMIN, "UROOT")):
        await link(gateway, token, user)
    message = await slack.message_with(held := await gateway.hold())
    for label in ("Approve", "Deny"):
        for user, why in (
            ("UNEW", "/console/slack"),
            ("UGUS", "groups: finance"),
            ("UROOT", "approver role"),
        ):
            await slack.press(user, message, label)
            assert why in await slack.told(user)
    await slack.press("UFAY", message, team="TOTHER")
    assert "not linked" in await slack.told("UFAY")
    assert not slack.views and await gateway.status(held) == "pending_approval"
    late = slack.press_of("UFAY", message, "Approve")
    await slack.press("UFAY", message, "Deny")
    await eventually(lambda: slack.views)
    await gateway.decide(held)
    for act in (slack.send(late), slack.submit("UFAY", "No")):
        await act
        assert "already approved" in await slack.told("UFAY")


async def test_a_vote_has_the_rights_that_its_person_has_now(serve_with_slack, slack, link):
    gateway = await serve_with_slack([RULE | {"approvers": ["finance"]}])
    key = await gateway.mint(principal="ida", roles=["approver"], groups=["finance"])
    for token, user in ((FAY, "UFAY"), (GUS, "UGUS"), (key["key"], "UIDA")):
        await link(gateway, token, user)
    await gateway.mint(principal="ida", roles=["approver"], groups=["finance"])
    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    swapped = {"fay": {"groups": []}, "gus": {"groups": ["finance"]}}
    await gateway.reconfigure(auth={"tokens": [each | swapped.get(each["principal"], {}) for each in TOKENS]})
    message = await slack.message_with(await gateway.hold())
    for user, why in (("UIDA", "no longer holds"), ("UFAY", "groups: finance")):
        await slack.press(user, message)
        assert why in await slack.told(user)
    await slack.press("UGUS", message)
    await slack.message_with("Approved by gus")


async def test_disabling_someone_ends_their_link_for_good(serve_with_slack, slack, link, visit):
    gateway = await serve_with_slack()
    await link(gateway, FAY, "UFAY")
    message = await slack.message_with(await gateway.hold())
    for change in ("disable", "enable"):
        await gateway.rest("POST", f"/v1/people/fay/{change}")
        await slack.press("UFAY", message)
        assert "no longer holds" in await slack.told("UFAY")
    assert "has stopped working" in (await (await visit(gateway, FAY)).get("/slack")).text
    await link(gateway, FAY, "UFAY")
    await slack.press("UFAY", message)
    await slack.message_with("Approved by fay")


@pytest.mark.every_store
async def test_an_account_counts_only_once_its_person_has_accepted_it(serve_with_slack, slack, visit, clock):
    gateway = await serve_with_slack(mode="signed")
    fay, gus = await visit(gateway, FAY), await visit(gateway, GUS)
    message = await slack.message_with(await gateway.hold())

    async def command_of(visitor):
        return re.search(r'id="command">(.*)<', (await visitor.post("/slack", do="begin")).text)[1]

    command = await command_of(fay)
    assert "/console/slack" in await slack.command("UFAY", "/mcp-gateway")
    assert "wrong" in await slack.command("UFAY", "/mcp-gateway link \x00é")
    assert "to fay" in await slack.command("UTHIEF", command.replace("link", "LINK "))
    assert "used" in await slack.command("UFAY", command)
    assert "UTHIEF" in (await fay.get("/slack")).text
    for visitor, account in ((fay, "T0001:UFAY"), (gus, "T0001:UTHIEF")):
        assert (await visitor.post("/slack", do="accept", id=account)).status == 409
    await slack.press("UTHIEF", message)
    assert "not linked" in await slack.told("UTHIEF")
    command = await command_of(fay)
    clock.advance(601)
    assert "out of date" in await slack.command("UFAY", command)
    assert (await gateway.rest("POST", "/slack/link", FAY))[0] == 404


async def test_one_account_is_one_person(serve_with_slack, slack, link):
    gateway = await serve_with_slack()
    message = await slack.message_with(await gateway.hold())
    await link(gateway, FAY, "UOLD")
    fay = await link(gateway, FAY, "UNEW")
    alice = await link(gateway, ALICE, "UNEW")
    assert "Link your Slack account" in (await fay.get("/access")).text
    await alice.post("/slack", do="unlink")
    for user in ("UOLD", "UNEW"):
        await slack.press(user, message)
        assert "not linked" in await slack.told(user)
    for action in ("slack.linked", "slack.unlinked"):
        records = (await gateway.get("/v1/audit", action=action))["items"]
        assert sorted(record["target"] for record in records) == ["alice", "fay", "fay"]


async def test_a_request_must_be_signed_and_fresh_and_counts_once(serve_with_slack, slack, link, logs):
    gateway = await serve_with_slack(mode="signed")
    message = await slack.message_with(held := await gateway.hold())
    await slack.send(early := slack.press_of("UFAY", message, "Approve"))
    await slack.told("UFAY")
    await link(gateway, FAY, "UFAY")
    press = slack.press_of("UFAY", message, "Approve")
    for flaw in (
        {"secret": "another"},
        {"age": 310},
        {"age": -310},
        {"X-Slack-Signature": ""},
        {"X-Slack-Request-Timestamp": "9" * 400},
    ):
        assert (await slack.post(press, **flaw))[0] == 401
    assert str(logs).count("check slack.signing_secret") == 1
    assert (await slack.post(press | {"more": "x" * 300_000}))[0] == 413
    for odd in (early, {"type": "shortcut"}, press | {"actions": []}, [1], "text"):
        await slack.send(odd)
    await slack.press("UNEW", message)
    await slack.told("UNEW")
    assert await gateway.status(held) == "pending_approval"
    await asyncio.gather(*(slack.send(press) for _ in range(3)))
    await slack.message_with("Approved by fay")
    assert not slack.private


@pytest.mark.parametrize("mode", MODES)
async def test_slack_has_its_answer_before_the_vote_is_checked(serve_with_slack, slack, link, mode):
    gateway, listed = await serve_with_slack(mode=mode), asyncio.Event()
    await link(gateway, FAY, "UFAY")
    message = await slack.message_with(held := await gateway.hold())

    async def slow_list(turn):
        await listed.wait()
        return {"tools": gateway.server.tools}

    gateway.server.on["tools/list"] = slow_list
    await slack.press("UFAY", message)
    assert await gateway.pending() == [held]
    listed.set()
    await slack.message_with("Approved by fay")


async def test_a_private_answer_waits_out_a_429(serve_with_slack, slack):
    gateway = await serve_with_slack()
    answers = [None, web.Response(status=429, headers={"Retry-After": "0.05"})]
    slack.before["chat.postEphemeral"] = answers.pop
    await slack.press("UNEW", await slack.message_with(await gateway.hold()))
    assert "not linked" in await slack.told("UNEW")


@pytest.mark.parametrize("oauth", [True, False])
async def test_someone_from_the_identity_provider_votes_as_it_last_described_them(
    serve_with_slack, slack, link, visit, provider, clock, oauth
):
    issuer = provider.settings(login=CLIENT, roles={"approver": ["finance"]})
    gateway = await serve_with_slack(auth={"tokens": TOKENS, "jwt": [issuer], "oauth": {"enabled": oauth}})
    provider.user["name"] = "Ada"
    await (ada := await visit(gateway)).get("/sign-in/sso")
    await link(gateway, ada, "UADA")
    await slack.press("UADA", await slack.message_with(await gateway.hold(n=1)))
    await slack.message_with("Approved by Ada (sso:ada)")
    provider.user["groups"], message = [], await slack.message_with(await gateway.hold(n=2))
    if not oauth:  # so the gateway cannot ask by itself
        await ada.get("/sign-in/sso")
    await slack.press("UADA", message)
    assert "approver role" in await slack.told("UADA")
    late = slack.press_of("UADA", message, "Approve")
    await provider.stop()
    clock.advance(0 if oauth else 13 * 3600)
    await slack.send(late)
    assert ("does not answer" if oauth else "Sign in at") in await slack.told("UADA")


async def test_a_token_without_its_persons_roles_gains_none_by_a_link(
    serve_with_slack, slack, link, provider
):
    issuer = provider.settings(roles={"approver": ["finance"]}, role_scope="manage")
    gateway = await serve_with_slack(auth={"tokens": TOKENS, "jwt": [issuer]})
    await link(gateway, provider.jwt(), "UADA")
    await slack.press("UADA", message := await slack.message_with(await gateway.hold()))
    assert "approver role" in await slack.told("UADA")
    await link(gateway, provider.jwt(scope="manage"), "UADA")
    await slack.press("UADA", message)
    await slack.message_with("Approved by sso:ada")
