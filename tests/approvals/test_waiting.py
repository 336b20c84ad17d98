"""What reaches a client while its call waits, and after it has stopped waiting."""

import asyncio

import pytest
from aiohttp import web

from tests.servers.puppet import text
from tests.support.harness import ALICE, BOB, FAY
from tests.support.waiting import eventually
from tests.support.wire import ERAS, outcome_of, receipt_of, text_of, value_of

HELD = {"name": "up__echo", "arguments": {"n": 1}}
CREATED = "notifications/decisions/created"


async def mentions_to(client):
    result = await client.call("up__echo", n=0)
    assert value_of(result) == {"n": 0}
    return [each["text"] for each in result["content"][1:]]


async def seconds_until_done(clock, call):
    """To the minute."""
    began, call = clock.now(), asyncio.ensure_future(call)
    while not (await asyncio.wait([call], timeout=0.05))[0]:
        clock.advance(60)
    receipt_of(call.result())
    return clock.now() - began


@pytest.mark.parametrize("era", ERAS)
async def test_action_wait_has_its_own_time(serve_with_approval, era):
    gateway = await serve_with_approval(approvals={"wait": "30m"})
    client = await gateway.connect(era)
    held = receipt_of(await client.call("up__echo", n=1))
    asked = {"name": "action__wait", "arguments": {"decision_id": held}, "_meta": {"progressToken": 1}}
    stream = await client.send("tools/call", asked)  # its headers come with the first progress
    await gateway.decide(held)
    assert value_of((await stream.last())["result"]) == {"n": 1}


@pytest.mark.every_store
async def test_a_client_that_gave_up_on_a_wait_gets_short_ones(serve_with_approval, clock):
    gateway = await serve_with_approval(approvals={"wait": "10m", "expire": "1d"})
    client = gateway.wire("modern")
    held = receipt_of(await client.call("up__echo", n=1))
    for _ in range(2):
        assert await seconds_until_done(clock, client.collect(held)) >= 600
    asked = {"name": "action__wait", "arguments": {"decision_id": held}, "_meta": {"progressToken": 1}}
    (await client.send("tools/call", asked)).close()
    assert receipt_of(await client.collect(held)) == held
    clock.advance(700)
    assert receipt_of(await client.collect(held)) == held


@pytest.mark.parametrize("era", ERAS)
async def test_progress_comes_while_it_waits_and_the_tools_own_goes_on_from_there(
    serve_with_approval, clock, era
):
    gateway = await serve_with_approval(approvals={"hold": "1h"})

    async def work(turn):
        for done in (0, 1, 2):
            told = {"progressToken": turn.params["_meta"]["progressToken"], "progress": done, "total": 2}
            await turn.send(method="notifications/progress", params=told)
        return text("done")

    gateway.server.on["tools/call"] = work
    stream = await (await gateway.connect(era)).send(
        "tools/call", HELD | {"_meta": {"progressToken": "mine"}}
    )
    first = await stream.next()
    clock.advance(1)
    second = await stream.next()
    await gateway.decide(*(pending := await gateway.pending()))
    *rest, answer = await stream.rest()
    told = [each["params"] for each in (first, second, *rest)]
    values = [each["progress"] for each in told]
    assert values == sorted(set(values)) and values[-2:] == [1, 2] and len(values) >= 5
    assert {each["progressToken"] for each in told} == {"mine"} and text_of(answer["result"]) == "done"
    assert f"/console/decisions/{pending[0]}" in told[0]["message"]


@pytest.mark.parametrize(
    ("notify", "told"),
    [("all", {BOB, FAY}), ("approvers", {FAY}), ("none", set())],
    ids=["all", "some", "none"],
)
async def test_who_hears_of_a_new_decision_unasked(serve_with_approval, notify, told):
    gateway = await serve_with_approval(approvals={"notify": notify})
    streams = {token: await (await gateway.connect("legacy", token)).listen() for token in (BOB, FAY)}
    asking = await gateway.wire("modern", BOB).send(
        "subscriptions/listen", {"notifications": {"mcp-gateway/decisions": True}}
    )
    await asking.next()
    await gateway.wire("modern", BOB).call("up__echo", n=1)
    assert (await asking.next())["method"] == CREATED
    await gateway.stop()
    heard = {token: [each["method"] for each in await stream.rest()] for token, stream in streams.items()}
    assert {token for token, methods in heard.items() if CREATED in methods} == told


@pytest.mark.every_store
@pytest.mark.parametrize("era", ERAS)
async def test_an_uncollected_call_is_mentioned_once_to_its_requester(serve_with_approval, era):
    gateway = await serve_with_approval()
    client = await gateway.connect(era, BOB)
    held, collected, _pending = [receipt_of(await client.call("up__echo", n=n)) for n in (1, 2, 3)]
    assert await mentions_to(client) == []
    for each in (held, collected):
        await gateway.decide(each)
    assert await mentions_to(gateway.wire("modern", ALICE)) == []
    result = await client.collect(collected)
    (mention,) = result["content"][1:]
    assert held in mention["text"] and "has not run" in mention["text"]
    assert result["_meta"]["mcp-gateway/uncollected"] == [held] and await mentions_to(client) == []
    assert len((await client.collect(collected))["content"]) == 1  # it is no part of the stored result
    assert value_of(await client.collect(held)) == {"n": 1} and await mentions_to(client) == []


@pytest.mark.every_store
async def test_mentions_outlast_a_restart_and_calls_at_once_share_them(serve_with_approval, serve):
    gateway = await serve_with_approval()
    for held in [receipt_of(await gateway.wire("modern").call("up__echo", n=n)) for n in range(1, 8)]:
        await gateway.decide(held)
    await gateway.stop()
    client, told = (await serve(**gateway.config)).wire("modern"), []

    async def all_are_told():
        for mentions in await asyncio.gather(*(mentions_to(client) for _ in range(3))):
            told.extend(mentions)
        return len(told) >= 7

    await eventually(all_are_told)
    assert len(set(told)) == len(told) == 7 and await mentions_to(client) == []


async def test_it_is_mentioned_only_where_it_can_be_collected(serve, puppet):
    upstreams = {name: await puppet("modern") for name in ("up", "other")}
    rules = [{"tools": ["up__*"], "when": "args.n > 0", "effect": "approve"}]
    gateway = await serve(upstreams, rules, approvals={"hold": "1ms"})
    await gateway.decide(receipt_of(await gateway.wire("modern").call("up__echo", n=1)))
    assert len((await gateway.wire("modern", path="/mcp/other").call("echo"))["content"]) == 1
    assert len(await mentions_to(gateway.wire("modern"))) == 1


@pytest.mark.parametrize("era", ERAS)
async def test_a_call_whose_client_has_hung_up_does_not_run_behind_its_models_back(serve_with_approval, era):
    gateway = await serve_with_approval(approvals={"hold": "1h"})
    client = await gateway.connect(era)
    (await client.send("tools/call", HELD | {"_meta": {"progressToken": 1}})).close()
    await gateway.decide(*(pending := await gateway.pending()))
    await eventually(gateway.events)
    assert not gateway.runs() and await gateway.status(pending[0]) == "approved"
    assert pending[0] in (await mentions_to(client))[0]


@pytest.mark.parametrize("era", ERAS)
async def test_a_result_that_came_too_late_for_its_client_is_mentioned_too(serve_with_approval, era):
    gateway, freed = await serve_with_approval(approvals={"hold": "1h"}), asyncio.Event()

    async def slow(turn):
        await freed.wait()
        return text("done")

    gateway.server.on["tools/call"], echo = slow, gateway.server.on["tools/call"]
    client = await gateway.connect(era)
    stream = await client.send("tools/call", HELD | {"_meta": {"progressToken": 1}})
    await gateway.decide(*(pending := await gateway.pending()))
    await eventually(gateway.runs)
    stream.close()
    gateway.server.on["tools/call"] = echo
    assert await mentions_to(client) == []
    freed.set()
    (mention,) = await eventually(lambda: mentions_to(client))
    assert "has run" in mention and text_of(await client.collect(pending[0])) == "done"


async def test_its_approver_sees_that_nobody_came_for_it(serve_with_approval, visit, clock):
    gateway = await serve_with_approval()
    fay, client = await visit(gateway, FAY), gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))
    assert "has not run yet" in (await gateway.cli("approvals", "show", held)).err
    assert "not collected by the requester" in (await fay.get()).text
    assert "not collected" not in (await (await visit(gateway, ALICE)).get()).text
    assert "approved, not collected" in (await fay.get(f"/decisions/{held}")).text
    clock.advance(3601)
    assert "never collected" in (await fay.get(f"/decisions/{held}")).text
    assert "did not collect it" in (await gateway.get(f"/v1/decisions/{held}"))["note"]
    assert await mentions_to(client) == [] and "did not collect it" in text_of(await client.collect(held))


@pytest.mark.parametrize("era", ERAS)
async def test_a_wait_that_its_client_has_silently_given_up_runs_nothing(serve_with_approval, clock, era):
    gateway = await serve_with_approval(approvals={"wait": "10m"})
    client = await gateway.connect(era)
    held = receipt_of(await client.call("up__echo", n=1))
    asked = {"name": "action__wait", "arguments": {"decision_id": held}, "_meta": {"progressToken": 1}}
    forgotten = await client.send("tools/call", asked)
    clock.advance(5)
    assert receipt_of(await client.collect(held)) == held
    await gateway.decide(held)
    assert receipt_of((await forgotten.last())["result"]) == held and not gateway.runs()
    assert held in (await mentions_to(client))[0]
    replays = [(await client.collect(held))["_meta"]["mcp-gateway/decision"]["replay"] for _ in range(2)]
    assert replays == [False, True]


async def test_a_mention_is_not_spent_on_a_client_that_has_hung_up(serve_with_approval):
    gateway, freed = await serve_with_approval(), asyncio.Event()
    client, echo = await gateway.connect("legacy"), gateway.server.on["tools/call"]
    await gateway.decide(receipt_of(await client.call("up__echo", n=1)))

    async def slow(turn):
        told = {"progressToken": turn.params["_meta"]["progressToken"], "progress": 1}
        await turn.send(method="notifications/progress", params=told)
        await freed.wait()
        return text("done")

    gateway.server.on["tools/call"] = slow
    (await client.send("tools/call", HELD | {"arguments": {"n": 0}, "_meta": {"progressToken": 1}})).close()
    await gateway.events()
    gateway.server.on["tools/call"] = echo
    freed.set()

    async def has_ended():
        return "ok" in await gateway.outcomes()

    await eventually(has_ended)
    assert len(await mentions_to(client)) == 1


async def test_a_receipt_has_the_mention_too(serve_with_approval):
    gateway = await serve_with_approval()
    await gateway.decide(held := receipt_of(await gateway.wire("modern").call("up__echo", n=1)))
    assert held in (await gateway.wire("modern").call("up__echo", n=2))["content"][1]["text"]


async def test_what_is_being_collected_is_not_mentioned(serve_with_approval):
    gateway, asked, freed = await serve_with_approval(), asyncio.Event(), asyncio.Event()
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))

    async def slow_list(turn):
        asked.set()
        await freed.wait()
        return {"tools": gateway.server.tools}

    gateway.server.on["tools/list"] = slow_list
    collecting = asyncio.ensure_future(client.collect(held))
    await asked.wait()
    assert len((await client.call("action__pending"))["content"]) == 1
    freed.set()
    assert len((await collecting)["content"]) == 1


async def test_an_answer_that_some_clients_would_not_wait_for_does_not_use_the_mention_up(
    serve_with_approval, clock
):
    gateway = await serve_with_approval()
    client, echo = gateway.wire("modern"), gateway.server.on["tools/call"]
    await gateway.decide(receipt_of(await client.call("up__echo", n=1)))
    gateway.server.on["tools/call"] = lambda turn: clock.advance(6) or echo(turn)
    assert len(await mentions_to(client)) == 1
    gateway.server.on["tools/call"] = echo
    assert len(await mentions_to(client)) == 1


async def test_with_nothing_to_mention_even_slow_calls_stop_reading_the_store(
    serve_with_approval, clock, store_class, monkeypatch
):
    gateway, scanned, scan = await serve_with_approval(), [], store_class.scan
    client, echo = gateway.wire("modern"), gateway.server.on["tools/call"]
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))
    gateway.server.on["tools/call"] = lambda turn: clock.advance(6) or echo(turn)
    await client.collect(held)

    def counting(store, table, index, **options):
        scanned.extend([index] * index.startswith("uncollected:"))
        return scan(store, table, index, **options)

    monkeypatch.setattr(store_class, "scan", counting)
    for _ in range(8):
        assert await mentions_to(client) == []
    assert len(scanned) < 4


async def test_a_call_that_runs_after_all_loses_its_note(serve_with_approval):
    gateway = await serve_with_approval()
    client, echo = gateway.wire("modern"), gateway.server.on["tools/call"]
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))
    gateway.server.on["tools/call"] = lambda turn: web.Response(status=429)
    assert len((await client.collect(held))["content"]) == 1  # the refusal says it all
    assert "could not run" in (await gateway.get(f"/v1/decisions/{held}"))["note"]
    gateway.server.on["tools/call"] = echo
    assert value_of(await client.collect(held)) == {"n": 1}
    assert (await gateway.get(f"/v1/decisions/{held}"))["note"] is None


async def test_a_requester_who_did_come_is_not_blamed(serve_with_approval, visit, clock):
    gateway = await serve_with_approval()
    client, fay = gateway.wire("modern"), await visit(gateway, FAY)
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))
    await gateway.server.stop()
    assert outcome_of(await client.collect(held)) == "upstream_unavailable"
    for seconds in (0, 3601):
        clock.advance(seconds)
        page = (await fay.get(f"/decisions/{held}")).text
        assert "could not run (upstream_unavailable)" in page and " collected" not in page


async def test_a_null_progress_token_is_none(serve_with_approval, clock):
    gateway = await serve_with_approval(approvals={"hold": "10s"})
    sending = asyncio.ensure_future(
        gateway.wire("modern").send("tools/call", HELD | {"_meta": {"progressToken": None}})
    )
    while not (await asyncio.wait([sending], timeout=0.05))[0]:
        clock.advance(2)
    (answer,) = await sending.result().rest()
    assert receipt_of(answer["result"])


@pytest.mark.every_store
@pytest.mark.parametrize(("era", "is_told"), [("legacy", True), ("modern", False)])
async def test_a_result_after_a_long_wait_is_mentioned_to_a_client_that_may_have_left_silently(
    serve_with_approval, clock, era, is_told
):
    gateway = await serve_with_approval(approvals={"wait": "10m"})
    client = await gateway.connect(era)
    held = receipt_of(await client.call("up__echo", n=1))
    sending = asyncio.ensure_future(
        client.send("tools/call", {"name": "action__wait", "arguments": {"decision_id": held}})
    )
    while not (await asyncio.wait([sending], timeout=0.1))[0]:  # until its first keep-alive
        clock.advance(5)
    await gateway.decide(held)
    assert value_of((await sending.result().last())["result"]) == {"n": 1}
    clock.advance(2)
    assert ["has run" in each for each in await mentions_to(client)] == [True] * is_told
    assert await mentions_to(client) == []
