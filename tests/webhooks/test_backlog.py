"""What is meant for a disabled handler is kept, and can be sent later."""

import asyncio

import pytest

from gateway.webhooks import backlog
from tests.support.harness import ALICE, BOB, FAY
from tests.support.waiting import eventually
from tests.support.wire import receipt_of, text_of

pytestmark = pytest.mark.every_store

EVENT = "tool_call.completed"


async def status_of(gateway, handler, **wanted):
    async def check():
        listed = (await gateway.get("/v1/handlers"))["items"]
        found = next(each for each in listed if each["id"] == handler["id"])
        return found.items() >= wanted.items() and found

    return await eventually(check)


async def disable(gateway, receiver, handler, cause):
    receiver.answer = lambda delivery: 410
    await cause

    async def is_disabled():
        return (await status_of(gateway, handler, dead_letters=1))["disabled_at"]

    await eventually(is_disabled)
    receiver.answer = lambda delivery: 200
    receiver.got.clear()


async def test_its_events_are_sent_when_it_is_enabled_with_replay(serve_with_webhooks, puppet, receiver):
    gateway = await serve_with_webhooks({"up": await puppet("modern")})
    handler, client = await gateway.register(events=[EVENT]), gateway.wire("modern")
    await disable(gateway, receiver, handler, client.call("up__echo", n=0))
    for n in (1, 2, 3):
        await client.call("up__echo", n=n)
    await status_of(gateway, handler, dead_letters=4, dropped=0)
    assert not receiver.got

    assert (await gateway.cli("handlers", "enable", handler["id"], "--replay")).status == 0
    await receiver.nth(4)
    assert sorted(each.json["data"]["arguments"]["n"] for each in receiver.got) == [0, 1, 2, 3]
    await status_of(gateway, handler, dead_letters=0, disabled_at=None)


async def test_enabling_alone_leaves_the_backlog(serve_with_webhooks, puppet, receiver):
    gateway = await serve_with_webhooks({"up": await puppet("modern")})
    handler, client = await gateway.register(events=[EVENT]), gateway.wire("modern")
    await disable(gateway, receiver, handler, client.call("up__echo", n=0))
    status, enabled = await gateway.rest("POST", f"/v1/handlers/{handler['id']}/enable")
    assert (status, enabled["dead_letters"]) == (200, 1)
    await client.call("up__echo", n=1)
    assert (await receiver.nth(1)).json["data"]["arguments"] == {"n": 1}
    await status_of(gateway, handler, dead_letters=1)


@pytest.mark.parametrize("bound", ["events", "bytes"])
async def test_it_is_bounded_and_counts_what_it_drops(
    serve_with_webhooks, puppet, receiver, monkeypatch, bound
):
    if bound == "bytes":
        monkeypatch.setattr(backlog, "MAX_BYTES", 25_000)
    gateway = await serve_with_webhooks(
        {"up": await puppet("modern")},
        webhooks={"max_backlog": 2} if bound == "events" else {},
        activity={"arguments": "full"},
    )
    handler, client = await gateway.register(events=[EVENT]), gateway.wire("modern")
    await disable(gateway, receiver, handler, client.call("up__echo"))
    for _ in range(5):
        await client.call("up__echo", words="x" * 10_000)
    await status_of(gateway, handler, dead_letters=3, dropped=3)

    async def none_is_pending():
        return not (await gateway.get("/v1/triggers", status="pending"))["items"]

    await eventually(none_is_pending)
    assert (await gateway.rest("POST", f"/v1/handlers/{handler['id']}/enable"))[1]["dropped"] == 3


async def test_an_attempt_that_succeeds_as_its_handler_is_disabled_is_no_dead_letter(
    serve_with_webhooks, receiver, clock
):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1ms", "1h"]})
    await gateway.register(actions=["deploy"])
    late = asyncio.get_running_loop().create_future()
    receiver.answer = lambda delivery: [500, late, 410][len(receiver.got) - 1]
    trigger = await gateway.propose()
    await receiver.nth(2)
    await gateway.reaches(await gateway.propose(), status="dead")
    clock.advance(5)
    await gateway.reaches(trigger, status="dead")
    late.set_result(200)
    await gateway.reaches(trigger, status="delivered", dead_at=None)


async def test_an_action_approved_meanwhile_joins_it(serve_with_webhooks, receiver):
    hold = {"tools": ["action__propose"], "when": "args.payload.n > 0", "effect": "approve"}
    gateway = await serve_with_webhooks(rules=[hold])
    handler, client = await gateway.register(actions=["deploy"]), gateway.wire("modern")
    held = receipt_of(await client.call("action__propose", action="deploy", payload={"n": 1}))
    await disable(gateway, receiver, handler, gateway.propose(n=0))
    refused = await client.call("action__propose", action="deploy", payload={"n": 2})
    assert refused["isError"] and "is disabled" in text_of(refused)
    assert (await gateway.events())[-1]["ran"] == "no"

    assert await gateway.decide(held) == 200
    decision = await gateway.get(f"/v1/decisions/{held}")
    assert decision["status"] == "completed"
    assert "disabled" in (await client.collect(held))["structuredContent"]["note"]
    await gateway.reaches(decision["trigger_id"], status="dead")
    await gateway.rest("POST", f"/v1/handlers/{handler['id']}/enable", json={"replay": True})
    await gateway.reaches(decision["trigger_id"], status="delivered")


async def test_a_pending_trigger_is_sent_now_whether_or_not_it_has_attempts_left(
    serve_with_webhooks, receiver
):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1h", "24h"]})
    await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: 500
    await gateway.reaches(trigger := await gateway.propose(), failures=1, attempts_left=1)
    assert (await gateway.cli("triggers", "replay", trigger)).status == 0
    await gateway.reaches(trigger, status="pending", failures=2, attempts_left=0)
    receiver.answer = lambda delivery: 200
    assert (await gateway.rest("POST", f"/v1/triggers/{trigger}/replay"))[0] == 200
    await gateway.reaches(trigger, status="delivered")
    assert len({each.headers["webhook-id"] for each in receiver.got}) == 1 and len(receiver.got) == 3


async def test_a_replay_reaches_only_the_handlers_that_it_names(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1ms"], "register": "users"})
    receiver.answer = lambda delivery: 500
    handlers, triggers = [], []
    for token, proposer in ((ALICE, BOB), (FAY, FAY)):
        handlers.append(await gateway.register(token, actions=["deploy"]))
        triggers.append(await gateway.propose(client=gateway.wire("modern", proposer)))
        await gateway.reaches(triggers[-1], status="dead")
    receiver.answer = lambda delivery: 200
    body = {"since": "1h", "handler_ids": [handlers[0]["id"]]}
    assert (await gateway.rest("POST", "/v1/triggers/replay", FAY, json=body))[1]["replayed"] == 0
    answers = await asyncio.gather(
        *(gateway.rest("POST", "/v1/triggers/replay", json=body) for _ in range(3))
    )
    assert sorted((each["replayed"], each["skipped"]) for _, each in answers) == [(0, 0), (0, 0), (1, 0)]
    await gateway.reaches(triggers[0], status="delivered")
    await gateway.reaches(triggers[1], status="dead")
