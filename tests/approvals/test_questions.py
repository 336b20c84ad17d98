"""An approved call that has something to ask."""

import json

import pytest

from tests.servers.puppet import text
from tests.support.harness import BOB
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, receipt_of, text_of

FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
YES = {"action": "accept", "content": {}}


@pytest.fixture(params=ERAS)
async def approved_call_with_questions(request, serve_with_approval, puppet):
    """Its server asks twice. `started` counts the times that the tool began."""
    upstream = await puppet(request.param)
    gateway = await serve_with_approval(upstream)
    gateway.started = []

    async def legacy(turn):
        gateway.started.append(turn)
        return text(json.dumps([(await turn.ask("elicitation/create", **FORM))["result"] for _ in range(2)]))

    def modern(turn):
        answers = json.loads(turn.params.get("requestState", "[]")) + list(
            turn.params.get("inputResponses", {}).values()
        )
        gateway.started += [turn] * (not answers)
        question = {"q": {"method": "elicitation/create", "params": FORM}}
        more = {
            "resultType": "input_required",
            "inputRequests": question,
            "requestState": json.dumps(answers),
        }
        return text(json.dumps(answers)) if len(answers) == 2 else more

    upstream.on["tools/call"] = modern if request.param == "modern" else legacy
    return gateway


@pytest.mark.parametrize("era", ERAS)
async def test_its_questions_reach_the_requester(approved_call_with_questions, era):
    client = await approved_call_with_questions.connect(era, capabilities=ASKABLE)
    await approved_call_with_questions.decide(held := receipt_of(await client.call("up__echo", n=1)))
    final = await client.converse(
        "tools/call", {"name": "action__wait", "arguments": {"decision_id": held}}, lambda _: YES
    )
    assert (
        json.loads(text_of(final["result"])) == [YES, YES] and len(approved_call_with_questions.started) == 1
    )
    assert [event["type"] for event in await approved_call_with_questions.events(tool="up__echo")] == [
        "call",
        "execution",
    ]


async def test_each_request_state_works_once_and_only_for_that_call(approved_call_with_questions):
    client, call = (
        approved_call_with_questions.wire("modern", capabilities=ASKABLE),
        {"name": "up__echo", "arguments": {"n": 1}},
    )
    await approved_call_with_questions.decide(held := receipt_of(await client.call("up__echo", n=1)))
    first = await client.result("tools/call", **call)
    assert await approved_call_with_questions.status(held) == "awaiting_input"
    assert (await client.collect(held))["requestState"] == first["requestState"]
    retry = call | {
        "requestState": first["requestState"],
        "inputResponses": dict.fromkeys(first["inputRequests"], YES),
    }
    for sender, params in (
        (client, retry | {"arguments": {"n": 9}}),
        (approved_call_with_questions.wire("modern", BOB), retry),
    ):
        assert (await sender.error("tools/call", **params))["code"] == -32602
    assert (await client.result("tools/call", **retry))["resultType"] == "input_required"
    assert (await client.error("tools/call", **retry))["code"] == -32602
    other_era = await approved_call_with_questions.connect("legacy", capabilities=ASKABLE)
    assert json.loads(text_of((await other_era.converse("tools/call", call, lambda _: YES))["result"])) == [
        YES,
        YES,
    ]
    assert (await client.error("tools/call", **retry))["code"] == -32602 and len(
        approved_call_with_questions.started
    ) == 1


async def test_a_task_carries_them_under_keys_that_never_repeat(approved_call_with_questions):
    client, keys = approved_call_with_questions.wire("modern", capabilities=ASKABLE | TASKS), []
    await approved_call_with_questions.decide(held := (await client.call("up__echo", n=1))["taskId"])

    async def poll():
        task = await client.result("tasks/get", taskId=held)
        if asked := list(task.get("inputRequests", ())):
            keys.extend(asked)
            await client.result("tasks/update", taskId=held, inputResponses=dict.fromkeys(asked, YES))
        return task.get("result")

    assert json.loads(text_of(await eventually(poll))) == [YES, YES]
    assert len(set(keys)) == len(keys) == 2 and len(approved_call_with_questions.started) == 1


async def test_a_run_outlives_its_requesters_session_and_a_withdrawal_is_recorded(
    approved_call_with_questions,
):
    first = await approved_call_with_questions.connect("legacy", capabilities=ASKABLE)
    kept, withdrawn = [receipt_of(await first.call("up__echo", n=n)) for n in (1, 2)]
    for held in (kept, withdrawn):
        await approved_call_with_questions.decide(held)
        await (
            await first.send("tools/call", {"name": "action__wait", "arguments": {"decision_id": held}})
        ).next()
    await first.http_request("DELETE")
    second = await approved_call_with_questions.connect("legacy", capabilities=ASKABLE)
    final = await second.converse(
        "tools/call", {"name": "action__wait", "arguments": {"decision_id": kept}}, lambda _: YES
    )
    assert json.loads(text_of(final["result"])) == [YES, YES]
    await second.call("action__cancel", decision_id=withdrawn)
    assert [
        e["outcome"] for e in await approved_call_with_questions.events() if e["type"] == "execution"
    ] == ["ok", "cancelled"]


async def test_answers_do_not_count_against_a_rate_limit(approved_call_with_questions, serve):
    gateway = await serve(
        {"up": approved_call_with_questions.server},
        {"rate_limits": [{"tools": ["*"], "calls": 1, "per": "1h"}]},
    )
    final = await gateway.wire("modern", capabilities=ASKABLE).converse(
        "tools/call", {"name": "up__echo"}, lambda _: YES
    )
    assert json.loads(text_of(final["result"])) == [YES, YES]


async def test_a_call_that_is_cancelled_at_a_question_names_its_event(approved_call_with_questions):
    gateway = approved_call_with_questions
    client = gateway.wire("modern", BOB, capabilities=ASKABLE)
    await gateway.decide(held := receipt_of(await client.call("up__echo")))
    assert (await client.collect(held))["resultType"] == "input_required"
    await client.call("action__cancel", decision_id=held)
    assert (await gateway.get(f"/v1/decisions/{held}/event"))["outcome"] == "cancelled"
