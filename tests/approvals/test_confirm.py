import asyncio

import pytest
from mcp import types

from tests.support.browser import button, one_store, sign_in
from tests.support.harness import ADMIN, ALICE, BOB, FAY
from tests.support.oauth import OAUTH, personal_key
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, outcome_of, receipt_of, text_of, value_of

CONFIRM = {"name": "ask-me", "tools": ["up__*"], "effect": "confirm", "approvers": ["finance"]}
CALL = {"name": "up__echo", "arguments": {"n": 1}}
ACCEPT = {"action": "accept", "content": {"verdict": "approve"}}


@pytest.fixture
def confirming(serve, puppet):
    async def start(*rules):
        upstream = await puppet("modern")
        gateway = await serve({"up": upstream}, list(rules), approvals={"hold": "1ms"}, auth=OAUTH)
        gateway.server = upstream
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


async def asked(gateway, era, answer, capabilities=ASKABLE):
    """A call that has been answered `answer`, and the question that it was asked."""
    client, questions = await gateway.connect(era, gateway.key, capabilities=capabilities), []
    call = asyncio.ensure_future(client.converse("tools/call", CALL, lambda q: questions.append(q) or answer))
    await eventually(lambda: questions)
    return call, questions


@pytest.mark.every_store
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("verdict", ["approve", "deny"])
async def test_the_client_opens_the_page_and_the_call_goes_on_by_itself(confirming, era, verdict):
    gateway = await confirming(CONFIRM)
    call, questions = await asked(gateway, era, ACCEPT)
    (held,), question = await gateway.pending(), questions[0]["params"]
    assert question["mode"] == "url" and question["url"].endswith(f"/console/decisions/{held}")
    assert ("elicitationId" in question) == (era == "legacy") and not gateway.server.seen("tools/call")
    await gateway.decide(held, verdict, ALICE, reason="Not now")
    result = (await call)["result"]
    assert value_of(result) == {"n": 1} if verdict == "approve" else "Not now" in text_of(result)

    async def counted():
        summary = await gateway.get("/v1/activity/summary")
        return {outcome: count for outcome, count in summary["calls"].items() if count}

    assert len(questions) == 1 and await counted() == {"ok" if verdict == "approve" else "denied": 1}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("answer", [ACCEPT, {"action": "decline"}, {"action": "cancel"}, {}])
async def test_no_answer_of_the_clients_is_a_verdict(confirming, clock, era, answer):
    gateway = await confirming(CONFIRM)
    call, questions = await asked(gateway, era, answer)
    while not (await asyncio.wait([call], timeout=0.05))[0]:
        clock.advance(10 * (answer is ACCEPT))
    held = receipt_of(call.result()["result"])
    client = await gateway.connect(era, gateway.key, capabilities=ASKABLE)
    for again in (client.collect(held), client.call("up__echo", n=1)):
        assert receipt_of(await again) == held and len(questions) == 1
    assert await gateway.pending() == [held] and not gateway.server.seen("tools/call")
    assert (
        len(await gateway.events()) <= 11
    )  # the two above, and fewer rounds than the official clients allow


async def test_a_round_is_for_its_own_call_only(confirming):
    gateway = await confirming(CONFIRM)
    client = gateway.wire("modern", gateway.key, capabilities=ASKABLE)
    state = (await client.result("tools/call", **CALL))["requestState"]
    await gateway.decide(*await gateway.pending(), token=ALICE)
    for who, call, stated in (
        (gateway.wire("modern", BOB), CALL, state),
        (client, CALL | {"arguments": {"n": 2}}, state),
        (client, CALL, state + "0"),
    ):
        assert (await who.error("tools/call", **call, requestState=stated))["code"] == -32602
    for _ in range(2):
        assert value_of(await client.result("tools/call", **CALL, requestState=state)) == {"n": 1}
    assert [turn.params.keys() - {"_meta"} for turn in gateway.server.seen("tools/call")] == [CALL.keys()]


@pytest.mark.parametrize("answered", [True, False])
async def test_a_legacy_client_is_told_when_its_question_is_over(confirming, answered):
    gateway = await confirming(CONFIRM)
    client = await gateway.connect("legacy", gateway.key, capabilities=ASKABLE)
    question = await (stream := await client.send("tools/call", CALL)).next()
    if answered:
        await client.respond(question, result=ACCEPT)
    await gateway.decide(*await gateway.pending(), token=ALICE)
    over, answer = await stream.rest()
    assert value_of(answer["result"]) == {"n": 1}
    assert (over["method"], over["params"]) == (
        ("notifications/elicitation/complete", {"elicitationId": question["params"]["elicitationId"]})
        if answered
        else ("notifications/cancelled", {"requestId": question["id"]})
    )


@pytest.mark.parametrize("era", ERAS)
async def test_nobody_is_asked_who_cannot_open_a_page_or_cannot_decide(confirming, era):
    gateway = await confirming(CONFIRM)
    for token, capabilities in ((gateway.key, {"elicitation": {}}), (ALICE, ASKABLE)):
        assert receipt_of(
            await (await gateway.connect(era, token, capabilities=capabilities)).call("up__echo")
        )


@pytest.mark.parametrize("era", ERAS)
async def test_with_an_approver_still_to_come_it_ends_in_a_receipt(confirming, era):
    gateway = await confirming(CONFIRM, {"tools": ["*"], "effect": "approve", "mode": "tighten"})
    call, _ = await asked(gateway, era, ACCEPT)
    await gateway.decide(*await gateway.pending(), token=ALICE)
    assert "waiting for a person's approval" in text_of((await call)["result"])


async def test_a_client_that_takes_tasks_gets_one_in_the_end(confirming):
    call, _ = await asked(await confirming(CONFIRM), "modern", {"action": "decline"}, ASKABLE | TASKS)
    assert (await call)["result"]["resultType"] == "task"


@pytest.mark.parametrize("era", ERAS)
async def test_the_tool_may_then_ask_its_own_question(confirming, era):
    gateway = await confirming(CONFIRM)
    own = {
        "method": "elicitation/create",
        "params": {"message": "Sure?", "requestedSchema": {"type": "object"}},
    }
    gateway.server.on["tools/call"] = lambda turn: (
        {"content": [{"type": "text", "text": "/".join(turn.params["inputResponses"])}]}
        if "inputResponses" in turn.params
        else {"resultType": "input_required", "inputRequests": {"sure": own}}
    )
    call, questions = await asked(gateway, era, ACCEPT)
    await gateway.decide(*await gateway.pending(), token=ALICE)
    assert text_of((await call)["result"]) == "sure" and len(questions) == 2


async def test_confirmations_earn_trust_which_their_person_can_take_back(confirming):
    gateway = await confirming(CONFIRM | {"earn_trust": {"after": 1}})
    call, _ = await asked(gateway, "modern", ACCEPT)
    await gateway.decide(*await gateway.pending(), token=ALICE)
    await call
    client = gateway.wire("modern", gateway.key, capabilities=ASKABLE)
    assert value_of(await client.call("up__echo", n=2)) == {"n": 2}
    (trust,) = (await gateway.get("/v1/trust", ALICE))["items"]
    for token, status in ((gateway.key, 403), (FAY, 403), (ALICE, 204)):
        assert (await gateway.rest("DELETE", f"/v1/trust/{trust['id']}", token))[0] == status
    assert trust["confirmer"] == "alice" and receipt_of(
        await gateway.wire("modern", gateway.key).call("up__echo", n=3)
    )


@one_store
@pytest.mark.parametrize("era", ["modern", pytest.param("legacy", marks=pytest.mark.slow)])
async def test_from_the_official_client_through_a_browser_to_the_result(confirming, page, era):
    gateway, opened = await confirming(CONFIRM), asyncio.Queue()

    async def open_page(_context, question):
        opened.put_nowait(question.url)
        return types.ElicitResult(action="accept")

    async with gateway.sdk(era, gateway.key, elicitation_callback=open_page) as client:
        call = asyncio.ensure_future(client.call_tool("up__echo", {"n": 1}))
        await sign_in(page, await opened.get(), ALICE)
        await button(page, "Approve").click()
        assert (await call).content[0].text == '{"n": 1}'
    await page.get_by_text("It ran, and succeeded.").wait_for()


async def test_a_legacy_call_that_is_made_again_takes_the_place_of_the_first(confirming):
    gateway = await confirming(CONFIRM)
    forgotten, _ = await asked(gateway, "legacy", ACCEPT)
    client = await gateway.connect("legacy", gateway.key, capabilities=ASKABLE)
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)), token=ALICE)
    assert receipt_of((await forgotten)["result"]) == held and not gateway.server.seen("tools/call")
    assert value_of(await client.collect(held)) == {"n": 1}
