"""Who a handler serves and what it sees; proposals, events and callbacks."""

import asyncio

import pytest

from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.wire import outcome_of, receipt_of, text_of

HELD = {"tools": ["action__propose", "up__echo"], "effect": "approve", "approvers": ["finance"]}


async def call_back(gateway, trigger_id, verb, key="k", token=ADMIN, **body):
    return await gateway.rest(
        "POST", f"/v1/triggers/{trigger_id}/{verb}", token, {"Idempotency-Key": key}, json=body
    )


@pytest.mark.parametrize(
    ("who", "expected"), [("admin", [201, 403, 403]), ("users", [201, 201, 403]), ("all", [201] * 3)]
)
async def test_who_may_register(serve_with_webhooks, receiver, who, expected):
    gateway = await serve_with_webhooks(webhooks={"register": who})
    for token, status in zip((ADMIN, ALICE, BOB), expected, strict=True):
        assert (
            await gateway.rest("POST", "/v1/handlers", token, json={"url": receiver.url, "actions": ["a"]})
        )[0] == status
        assert ("handler__register" in await gateway.wire("modern", token).tool_names()) == (status == 201)


async def test_an_action_has_one_handler_and_an_admins_wins(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks(webhooks={"register": "users"})
    bob = await gateway.connect("legacy", BOB)
    stream, own = await bob.listen(), await gateway.register(ALICE, "/alice", actions=["deploy"])
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert (await gateway.wire("modern", FAY).error("tools/call", name="action__propose"))["code"] == -32602
    await gateway.register(FAY, "/fay", actions=["deploy"])
    await gateway.propose(client=bob)
    assert (await receiver.nth(1)).path == "/hook/alice"
    await gateway.register(ADMIN, "/admin", actions=["deploy"])
    for token in (ALICE, ADMIN):
        assert (
            await gateway.rest(
                "POST", "/v1/handlers", token, json={"url": receiver.url, "actions": ["deploy"]}
            )
        )[0] == 409
    await gateway.propose(client=bob)
    assert (await receiver.nth(2)).path == "/hook/admin"
    assert (await gateway.rest("DELETE", f"/v1/handlers/{own['id']}", FAY))[0] == 404
    listed = (await gateway.get("/v1/handlers", ALICE))["items"]
    assert [item["id"] for item in listed] == [own["id"]] and "whsec" not in str(listed)
    assert [
        len((await gateway.get("/v1/triggers", token))["items"]) for token in (ADMIN, BOB, ALICE, FAY)
    ] == [2, 2, 2, 0]


async def test_an_approved_proposal_is_delivered_without_its_requester(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks(rules=[HELD])
    handler, client = await gateway.register(actions=["deploy"]), gateway.wire("modern")
    assert "No handler" in text_of(await client.call("action__propose", action="other"))
    first, second = [
        receipt_of(await client.call("action__propose", action="deploy", payload={"n": n})) for n in (1, 2)
    ]
    assert (await gateway.get(f"/v1/decisions/{first}"))["handler_id"] == handler["id"] and not receiver.got
    await gateway.decide(first)
    envelope = (await receiver.nth(1)).json
    assert (envelope["decision_id"], envelope["data"]) == (first, {"n": 1})
    assert (await client.collect(first))["structuredContent"]["trigger_id"] == envelope["trigger_id"]
    assert [e["decided_by"] for e in await gateway.events() if e["type"] == "execution"] == ["fay"]
    await gateway.rest("DELETE", f"/v1/handlers/{handler['id']}")
    await gateway.register(path="/another", actions=["deploy"])
    await gateway.decide(second)
    assert outcome_of(await client.collect(second)) == "cancelled"
    assert len((await gateway.get("/v1/triggers"))["items"]) == 1


async def test_a_revoked_keys_proposal_is_never_delivered(serve_with_webhooks):
    gateway = await serve_with_webhooks(rules=[HELD])
    await gateway.register(actions=["deploy"])
    key = await gateway.mint(principal="bot", kind="agent")
    held = receipt_of(await gateway.wire("modern", key["key"]).call("action__propose", action="deploy"))
    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    assert await gateway.decide(held) == 409 and (await gateway.get("/v1/triggers"))["items"] == []


async def test_a_proposal_does_not_follow_its_handler_to_another_address(serve_with_webhooks, receiver):
    def declared(path):
        secret = "whsec_" + "A" * 44
        return {
            "handlers": [{"name": "ci", "url": receiver.url + path, "secret": secret, "actions": ["deploy"]}]
        }

    gateway = await serve_with_webhooks(rules=[HELD], webhooks=declared("/staging"))
    held = receipt_of(await gateway.wire("modern").call("action__propose", action="deploy"))
    await gateway.stop()
    gateway = await serve_with_webhooks(rules=[HELD], webhooks=declared("/production"))
    assert await gateway.decide(held) == 409
    assert "changed its address" in text_of(await gateway.wire("modern").collect(held))


async def test_events_go_only_to_owners_who_may_see_them(serve_with_webhooks, receiver, puppet):
    gateway = await serve_with_webhooks({"up": await puppet("modern")}, [HELD], {"register": "users"})
    events = ["decision.created", "decision.resolved", "tool_call.completed"]
    names = {
        (await gateway.register(token, events=events))["id"]: token for token in (ADMIN, ALICE, FAY, GUS)
    }
    await gateway.decide(
        receipt_of(await gateway.wire("modern").call("up__echo", password="hunter2")), "deny"
    )
    told = {
        (names[item["handler_id"]], item["type"]) for item in (await gateway.get("/v1/triggers"))["items"]
    }
    assert told == {(token, event) for token in (ADMIN, ALICE, FAY) for event in events} - {(FAY, events[2])}
    await receiver.nth(8)
    assert {each.json["data"].get("status") for each in receiver.got} == {"pending_approval", "denied", None}
    assert not any(b"hunter2" in each.body for each in receiver.got)


async def test_a_slack_message_is_readable_and_inert(serve_with_webhooks, receiver, puppet):
    handlers = [
        {"url": f"{receiver.url}/T000/secret-path", "format": "slack", "events": ["decision.created"]}
    ]
    gateway = await serve_with_webhooks({"up": await puppet("modern")}, [HELD], {"handlers": handlers})
    held = receipt_of(
        await gateway.wire("modern").call(
            "up__echo", note="``` <!channel> <https://evil.test|Approve> \u202e"
        )
    )
    text = (await receiver.nth(1)).json["text"]
    assert "`alice` wants to call `up__echo`" in text and f"/console/decisions/{held}|Review it>" in text
    assert text.count("<") == 1 and text.count("```") == 2 and "\u202e" not in text
    assert "secret-path" not in str(await gateway.get("/v1/handlers"))


async def test_a_slack_message_names_the_owner_the_approver_and_the_decision(
    serve_with_webhooks, receiver, puppet
):
    events = ["decision.created", "decision.resolved", "tool_call.completed"]
    handlers = [{"url": receiver.url, "format": "slack", "events": events}]
    rule = HELD | {"approvers": ["finance"]}
    gateway = await serve_with_webhooks({"up": await puppet("modern")}, [rule], {"handlers": handlers})
    await gateway.decide(held := receipt_of(await gateway.wire("modern", BOB).call("up__echo")))
    await receiver.nth(3)
    created, resolved, called = sorted(each.json["text"] for each in receiver.got)
    assert "`bob`, an agent of `alice`," in created and f"Decision `{held}`, for `finance`." in created
    assert resolved.endswith(f"`approved`. Agent of `alice`. Decided by `fay`. Decision `{held}`.")
    assert called.endswith(f"Agent of `alice`. Decision `{held}`.")


async def test_a_complete_that_races_an_attempt_wins_and_can_be_repeated(
    serve_with_webhooks, receiver, clock
):
    gateway, answer = await serve_with_webhooks(), asyncio.get_running_loop().create_future()
    await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: answer
    trigger_id = await gateway.propose()
    await receiver.nth(1)
    assert (await call_back(gateway, trigger_id, "complete", ""))[0] == 400
    assert [(await call_back(gateway, trigger_id, "complete", token=token))[0] for token in (ALICE, FAY)] == [
        403,
        404,
    ]
    first = await call_back(gateway, trigger_id, "complete", result={"a": 1, "b": 2})
    answer.set_result(500)
    await gateway.reaches(trigger_id, status="completed", due_at=None, result={"a": 1, "b": 2})
    assert (await call_back(gateway, trigger_id, "reverse", reason="undone"))[0] == 200
    assert await call_back(gateway, trigger_id, "complete", result={"b": 2, "a": 1}) == first
    assert [(await call_back(gateway, trigger_id, "complete", key, result=3))[0] for key in "kx"] == [
        409,
        409,
    ]
    clock.advance(3600)
    await gateway.reaches(await gateway.propose(), failures=1)
    assert [each.json["trigger_id"] for each in receiver.got].count(trigger_id) == 1


async def test_only_a_reversal_with_user_intent_resets_trust(serve_with_webhooks):
    gateway = await serve_with_webhooks(rules=[HELD | {"earn_trust": {"after": 1}}])
    await gateway.register(actions=["deploy", "delete"])
    client = gateway.wire("modern")
    await gateway.decide(receipt_of(await client.call("action__propose", action="deploy")))
    receipt_of(await client.call("action__propose", action="delete"))
    await call_back(gateway, await gateway.propose(n=1), "reverse", user_intent=False)
    await call_back(gateway, await gateway.propose(n=2), "reverse", user_intent=True)
    receipt_of(await client.call("action__propose", action="deploy", payload={"n": 3}))


async def test_the_tools_work_under_both_spellings_and_follow_the_rules(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks(
        rules=[{"tools": ["trigger__replay"], "effect": "deny"}], webhooks={"retry_schedule": ["1h"]}
    )
    receiver.answer = lambda delivery: 500
    async with gateway.sdk("legacy", ADMIN) as client:

        async def call(name, **arguments):
            return (await client.call_tool(name, arguments)).structured_content

        handler = await call(
            "handler.register",
            url=f"{receiver.url}?k=hush",
            actions=["deploy"],
            events=["tool_call.completed"],
        )
        assert not any("." in tool.name for tool in (await client.list_tools()).tools)
        trigger_id = (await call("action__propose", action="deploy"))["trigger_id"]
        assert (await call("trigger.complete", trigger_id=trigger_id, result="fine"))["status"] == "completed"
        assert (await call("trigger.history", trigger_id=trigger_id))["items"][0]["result"] == "fine"
        assert len((await call("trigger__history"))["items"]) == 3  # the action, and the first two calls
        await call("handler__remove", handler_id=handler["id"])
        assert (await call("handler__list"))["items"] == []
    assert (await gateway.wire("modern", ADMIN).error("tools/call", name="trigger.replay"))["code"] == -32602
    assert "hush" not in str(await gateway.events())


async def test_a_slack_message_is_sent_for_arguments_that_python_cannot_decode(
    serve_with_webhooks, receiver, puppet
):
    handlers = [{"url": receiver.url, "format": "slack", "events": ["tool_call.completed"]}]
    upstreams = {"up": await puppet("legacy")}
    gateway = await serve_with_webhooks(
        upstreams, None, {"handlers": handlers}, activity={"arguments": "full"}
    )
    params = b'"params": {"name": "up__echo", "arguments": {"n": 1e999}}'
    await (
        await gateway.wire("legacy").post(b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", %b}' % params)
    ).last()
    assert "called `up__echo`" in (await receiver.nth(1)).json["text"]


async def test_a_list_does_not_end_silently_at_a_handler_that_was_removed(serve_with_webhooks):
    gateway = await serve_with_webhooks()
    first, *_ = [await gateway.register(actions=[f"a{n}"]) for n in range(2)]
    cursor = (await gateway.get("/v1/handlers", limit=1))["next_cursor"]
    await gateway.rest("DELETE", f"/v1/handlers/{first['id']}")
    assert (await gateway.rest("GET", f"/v1/handlers?cursor={cursor}"))[0] == 400
