"""A step in the `execute` list sees every call that runs, however it came to."""

import asyncio
import json

import msgspec
import pytest
from aiohttp import web

from gateway import app
from gateway.activity.recorder import CallRecord
from gateway.base.errors import InvalidRequest
from gateway.catalog.builtin import READS, BuiltinTool
from gateway.features import auth
from gateway.features.feature import Feature
from gateway.pipeline.call import OptionalStep
from gateway.pipeline.rounds import through_all_rounds
from gateway.protocol.call import GATEWAY, Call, Result
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import fields_of
from gateway.store.contract import Conflict, StoreError
from tests.servers.puppet import tool
from tests.support.harness import GUS
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, receipt_of, text_of

RULES = [
    {"tools": ["up__*", "memory__remember"], "when": "has(args.hold) || has(args.tags)", "effect": "approve"},
    {"tools": ["action__propose"], "when": "has(args.payload)", "effect": "approve"},
    {"tools": ["up__forbidden"], "when": "has(args.n)", "effect": "deny"},
]


@pytest.fixture
def with_step(serve, puppet, aiohttp_raw_server, monkeypatch):
    async def accept(request):
        return web.Response()

    async def start(step, hold="1ms"):
        monkeypatch.setattr(auth, "still_authorized", lambda _: step)
        upstream = await puppet("modern", [tool("echo"), tool("other"), tool("forbidden")])
        url = str((await aiohttp_raw_server(accept)).make_url("/"))
        handler = {"name": "ops", "url": url, "secret": "whsec_" + "A" * 32, "actions": ["deploy"]}
        webhooks = {"handlers": [handler], "allow_networks": ["127.0.0.0/8"]}
        config = {"memory": {}, "approvals": {"hold": hold}, "webhooks": webhooks}
        gateway = await serve({"up": upstream}, RULES, **config)
        gateway.server, gateway.client = upstream, gateway.wire("modern")
        return gateway

    return start


async def triggers_of(gateway):
    return (await gateway.get("/v1/triggers"))["items"]


@pytest.mark.parametrize(
    ("name", "direct", "held"),
    [
        ("up__echo", {}, {"hold": True}),
        ("memory__remember", {"memory": "one"}, {"memory": "two", "tags": []}),
        ("action__propose", {"action": "deploy"}, {"action": "deploy", "payload": {}}),
    ],
)
async def test_direct_and_approved_calls_each_pass_it_once(with_step, name, direct, held):
    seen = []

    async def step(call, next):
        if call.plan.subject.name == name:
            seen.append((json.loads(bytes(call.request.arguments)), call.record.decision_id))
        return await next(call)

    gateway = await with_step(step)
    assert "isError" not in await gateway.client.call(name, **direct)
    decision = receipt_of(await gateway.client.call(name, **held))
    assert seen == [(direct, None)]
    await gateway.decide(decision)
    for _ in range(2):
        assert "isError" not in await gateway.client.collect(decision)
    assert seen == [(direct, None), (held, decision)]


async def test_a_step_that_raises_stops_each_kind_of_call(with_step):
    async def step(call, next):
        if call.tool.governed:
            raise Refusal("denied", "Not today")
        return await next(call)

    gateway = await with_step(step)
    client = gateway.client
    assert outcome_of(await client.call("up__echo")) == "denied"
    call = receipt_of(await client.call("up__echo", hold=True))
    proposal = receipt_of(await client.call("action__propose", action="deploy", payload={}))
    for decision in (call, proposal):
        await gateway.decide(decision)
        refused = await client.collect(decision)
        assert outcome_of(refused) == "denied" and "Not today" in text_of(refused)
    assert not gateway.server.seen("tools/call") and not await triggers_of(gateway)


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (InvalidRequest("Not so"), "completed", "Not so"),
        (KeyError("secret"), "outcome_unknown", "its log has"),
    ],
)
async def test_an_approved_call_ends_whatever_a_step_raises(with_step, logs, error, status, said):
    async def step(call, next):
        if call.tool.governed:
            raise error
        return await next(call)

    gateway = await with_step(step)
    await gateway.decide(decision := receipt_of(await gateway.client.call("up__echo", hold=True)))
    result = await gateway.client.collect(decision)
    assert result["isError"] and said in text_of(result) and "secret" not in text_of(result)
    assert await gateway.status(decision) == status
    logs.clear()


async def note(call, next):
    if call.tool.governed:
        call.record.rule = "noted"
    return await next(call)


async def test_what_a_step_notes_is_in_the_event_of_each_kind_of_call(with_step):
    gateway = await with_step(note)
    await gateway.client.call("up__echo")
    call = receipt_of(await gateway.client.call("up__echo", hold=True))
    proposal = receipt_of(await gateway.client.call("action__propose", action="deploy", payload={}))
    for decision in (call, proposal):
        await gateway.decide(decision)
        await gateway.client.collect(decision)
    noted = [(event["type"], event["tool"]) for event in await gateway.events() if event["rule"] == "noted"]
    assert noted == [("call", "up__echo"), ("execution", "up__echo"), ("execution", "action__propose")]


async def test_what_a_step_notes_is_in_the_event_of_a_call_that_waited_for_its_approval(with_step):
    gateway = await with_step(note, hold="20s")
    waiting = asyncio.create_task(gateway.client.call("up__echo", hold=True))
    await gateway.decide(*await eventually(gateway.pending))
    await waiting
    assert [(event["outcome"], event["rule"]) for event in await gateway.events()] == [("ok", "noted")]


async def test_a_tool_cannot_be_added_after_the_features_that_hold_and_record_calls(serve, monkeypatch):
    async def late(call: Call, arguments: msgspec.Struct, record: CallRecord) -> Result: ...

    async def open_late(*_):
        return Feature(tools=[BuiltinTool("late__tool", late, READS)])

    monkeypatch.setattr(app, "open_operators", open_late)
    with pytest.raises(RuntimeError, match="late__tool must come before"):
        await serve()


async def test_a_denied_call_never_reaches_it(with_step):
    gateway = await with_step(lambda call, next: pytest.fail("it was reached"))
    assert outcome_of(await gateway.client.call("up__forbidden", n=1)) == "denied"


async def test_an_optional_step_is_asked_once_for_each_plan_and_left_out_of_the_others(with_step):
    asked, ran = [], []

    def is_needed(plan):
        asked.append(plan.subject.name)
        return plan.subject.name == "up__echo"

    gateway = await with_step(
        OptionalStep(lambda call, next: ran.append(call.tool.name) or next(call), is_needed)
    )
    for name in ["up__echo", "up__other"] * 3:
        await gateway.client.call(name)
    assert (asked, ran) == (["up__echo", "up__other"], ["echo"] * 3)


@pytest.mark.every_store
async def test_of_two_votes_that_both_carry_out_a_proposal_one_commits(with_step):
    both, conflicts = asyncio.Barrier(2), []

    async def step(call, next):
        if call.commit is not None:
            await both.wait()
        try:
            return await next(call)
        except Conflict:
            conflicts.append(call)
            raise

    gateway = await with_step(step)
    proposal = receipt_of(await gateway.client.call("action__propose", action="deploy", payload={}))
    assert sorted(await asyncio.gather(gateway.decide(proposal), gateway.decide(proposal, token=GUS))) == [
        200,
        409,
    ]
    assert len(await triggers_of(gateway)) == len(conflicts) == 1
    assert [event["type"] for event in await gateway.events()] == ["call", "execution"]


async def test_a_store_failure_between_rounds_does_not_invite_a_second_run():
    async def send(call):
        if "requestState" in call.params:
            raise StoreError("down")
        return Result(fields_of(requestState="later"), "input_required")

    with pytest.raises(Refusal) as refusal:
        await through_all_rounds(Call(GATEWAY, "tools/call", ask=send), send)
    assert refusal.value.code == "outcome_unknown"
