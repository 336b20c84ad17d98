import json

import pytest

from tests.servers.puppet import text
from tests.servers.slack import CHANNEL, OTHER_CHANNEL, texts_in
from tests.support.harness import ALICE, BOB, FAY
from tests.support.slack import RULE, is_sent
from tests.support.waiting import eventually
from tests.support.webhooks import LOOPBACK, equip
from tests.support.wire import receipt_of, value_of

CONFIRM = {"name": "ask-me", "tools": ["up__echo"], "effect": "confirm"}
HOSTILE = "``` <!channel> <@U1> <https://evil.test|Approve> @here *bold* :tada: \u202e\nApproved by fay &lt;"


async def test_it_shows_what_an_approver_needs(serve_with_slack, slack):
    labels = [{"tools": ["up__echo"], "add": "untrusted"}]
    rule = RULE | {"when": "has(args.n)", "approvers": ["finance"]}
    gateway = await serve_with_slack({"rules": [rule], "labels": labels})
    await gateway.agent.call("up__echo")
    held = await gateway.hold(n=250, to="a && b > c")
    message = await slack.message_with(held)
    for said in (
        "Tool: up__echo",
        "Asked by: bob\nIts person: alice",
        "Reason: It is big.",
        "labelled: untrusted",
        '{\n  "n": 250,\n  "to": "a && b > c"\n}',
        "Waiting for: finance",
        "Time left: 60 min",
        f"/console/decisions/{held}|",
    ):
        assert said in message.shown
    assert (message.channel, list(message.buttons)) == (CHANNEL, ["Approve", "Deny"])


async def test_an_agents_text_cannot_mention_link_or_format(serve_with_slack, slack):
    gateway = await serve_with_slack([RULE | {"tools": ["*"], "reason": HOSTILE}])
    agent = (await gateway.mint(principal="<!here> *x* `y`", kind="agent"))["key"]
    held = receipt_of(await gateway.wire("modern", agent).call("up__echo", **{HOSTILE: HOSTILE}))
    message = await slack.message_with(held)
    await gateway.decide(held, "deny", reason=HOSTILE * 15)
    await slack.message_with("Denied by fay")
    *content, footer = (each for _, each in texts_in(message.blocks))
    (arguments,) = (each for each in content if each["type"] == "mrkdwn")
    assert all(each["emoji"] is False for each in content if each is not arguments)
    assert not set("<>\u202e") & set(message.text + "".join(each["text"] for each in content))
    assert arguments["verbatim"] and footer["verbatim"] and arguments["text"].count("`") == 6
    assert json.loads(message.shown.split("```{")[1].join("{ ").split("```")[0]) == {HOSTILE: HOSTILE}
    assert "\nApproved by" not in message.shown
    assert not any(message.options[name] for name in ("mrkdwn", "link_names", "unfurl_links", "unfurl_media"))


async def test_what_cannot_be_shown_whole_and_unmasked_gets_only_the_link(serve_with_slack, slack, link):
    gateway = await serve_with_slack([RULE | {"tools": ["*"]}], memory={})
    await link(gateway, FAY, "UFAY")
    plain = await slack.message_with(await gateway.hold(n=1))
    hidden = [
        await gateway.hold(**arguments)
        for arguments in (
            {"password": "unshown"},
            {"note": "unshown 4242 4242 4242 4242"},
            {"note": "unshown " * 200},
            {"notes": ["unshown <<<<<<<<<<"] * 100},
        )
    ]
    hidden.append(receipt_of(await gateway.agent.call("memory__remember", memory="unshown")))
    for held in hidden:
        message = await slack.message_with(f"/console/decisions/{held}")
        assert "unshown" not in json.dumps(vars(message)) and not message.buttons
    plain.buttons["Approve"]["value"] = hidden[0]
    await slack.press("UFAY", plain)
    assert "cannot be shown here" in await slack.told("UFAY")
    assert await gateway.status(hidden[0]) == "pending_approval"


@pytest.mark.every_store
async def test_it_is_updated_in_place_however_the_decision_ends(serve_with_slack, slack, clock):
    gateway = await serve_with_slack()
    ran, failed, denied, withdrawn, forgotten, ignored = held = [await gateway.hold(n=n) for n in range(6)]
    await eventually(lambda: len(slack.messages) == 6)
    for each in (ran, failed, forgotten):
        await gateway.decide(each)
    await slack.message_with(ran, "Approved, not collected", "Approved by fay")
    assert value_of(await gateway.agent.collect(ran)) == {"n": 0}
    gateway.server.on["tools/call"] = lambda turn: text("the server's words") | {"isError": True}
    await gateway.agent.collect(failed)
    await gateway.decide(denied, "deny", reason="Wrong order")
    await gateway.agent.call("action__cancel", decision_id=withdrawn)
    clock.advance(3601)
    await slack.message_with(ran, "Approved by fay", "It ran, and succeeded.")
    await slack.message_with(failed, "the tool reported an error")
    await slack.message_with(denied, "Denied by fay: Wrong order")
    await slack.message_with(withdrawn, "Cancelled", "withdrew it")
    await slack.message_with(forgotten, "never collected", "Approved by fay")
    await slack.message_with(ignored, "Expired", "Nobody decided")
    assert len(slack.messages) == len(held) and not any(each.buttons for each in slack.messages)


async def test_it_goes_to_each_rules_channel_and_to_the_person_who_confirms(serve_with_slack, slack, link):
    tightening = RULE | {"when": "args.n == 2", "mode": "tighten", "channel": OTHER_CHANNEL.lower()}
    gateway = await serve_with_slack([tightening, CONFIRM])
    unlinked = await gateway.hold(n=0)
    await eventually(lambda: is_sent(gateway))
    await link(gateway, ALICE, "UALICE")
    direct = await slack.message_with(own := await gateway.hold(n=1), "Confirmation needed")
    await slack.press("UALICE", direct)
    await slack.message_with(own, "Approved by alice")
    both = await gateway.hold(n=2)
    await eventually(lambda: len(slack.messages) == 3)
    assert {each.channel for each in slack.messages if both in each.shown} == {OTHER_CHANNEL, "DUALICE"}
    assert direct.channel == "DUALICE" and not any(unlinked in each.shown for each in slack.messages)


async def test_a_budget_has_a_channel_too(serve_with_slack, slack):
    budget = {
        "name": "few",
        "tools": ["*"],
        "limit": 0,
        "per": "1d",
        "over": "approve",
        "channel": OTHER_CHANNEL,
    }
    gateway = await serve_with_slack({"budgets": [budget]})
    assert (await slack.message_with(await gateway.hold(), "the budget 'few'")).channel == OTHER_CHANNEL


async def test_another_channel_resets_no_trust(serve_with_slack):
    rule = RULE | {"earn_trust": {"after": 1}}
    gateway = await serve_with_slack([rule])
    await gateway.decide(await gateway.hold(n=1))
    await gateway.reconfigure([rule | {"channel": OTHER_CHANNEL}])
    assert value_of(await gateway.wire("modern", BOB).call("up__echo", n=2)) == {"n": 2}


async def test_a_voters_reason_gives_nothing_away(serve_with_slack, slack):
    gateway = await serve_with_slack([RULE | {"earn_trust": {"after": 3}}])
    shown, withheld = await gateway.hold(n=1), await gateway.hold(password="unshown")
    for held in (shown, withheld):
        await slack.message_with(held, "After 3 approved in a row")
        await gateway.decide(
            held, "deny", reason="unshown" if held == withheld else "Not 4242 4242 4242 4242"
        )
        await slack.message_with(held, "Denied by fay")
    assert await slack.message_with("Not [redacted]") and "unshown" not in str(slack.messages)


async def test_a_proposal_is_carried_out_by_its_vote(serve_with_slack, slack, link, receiver):
    gateway = equip(
        await serve_with_slack([RULE | {"tools": ["action__propose"]}], webhooks=LOOPBACK), receiver
    )
    await gateway.register(actions=["deploy"])
    await link(gateway, FAY, "UFAY")
    held = receipt_of(await gateway.agent.call("action__propose", action="deploy", payload={"to": "staging"}))
    await slack.press("UFAY", await slack.message_with(held, "staging"))
    await slack.message_with("queued for its handler")
    assert (await receiver.nth(1)).json["decision_id"] == held
