"""A call that goes on once its person has connected: by URL elicitation, or as an approved call."""

import asyncio

import mcp_types as types
import pytest

from gateway.pipeline.connect_requests import MAX_ROUNDS, WAIT_SECONDS
from tests.servers.puppet import tool
from tests.support.connections import TOKEN_OF, by_oauth, paste, sign_in_there, whoami
from tests.support.harness import ALICE, BOB, FAY
from tests.support.oauth import OAUTH, personal_key
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, outcome_of, receipt_of, text_of

HELD = {"rules": [{"tools": ["up__edit"], "effect": "approve"}], "approvals": {"hold": "1ms"}}
CALL = {"name": "up__whoami", "arguments": {}}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("name", "said", "questions"),
    [("up__whoami", "ada", 1), ("up__connect", "is connected", 1), ("up__edit", "ada", 2)],
)
async def test_the_official_client_is_asked_to_open_the_link_and_its_call_goes_on(
    serve, hosted, authorizer, visit, era, name, said, questions
):
    gateway = await serve({"up": by_oauth(server := await hosted())}, auth=OAUTH)
    server.needs["edit"], alice, asked, visits = "write", await visit(gateway, ALICE), [], []

    async def open_it(_context, params):
        asked.append(params.url)
        visits.append(asyncio.ensure_future(sign_in_there(alice, authorizer, "ada")))
        return types.ElicitResult(action="accept")

    async with gateway.sdk(
        era, (await personal_key(gateway, ALICE))["key"], elicitation_callback=open_it
    ) as client:
        result = await client.call_tool(name, {})
    await asyncio.gather(*visits)
    assert not result.is_error and said in result.content[0].text
    assert asked == [f"http://localhost:{gateway.port}/console/connect/up"] * questions
    assert len(server.seen("tools/call")) == (name != "up__connect")
    assert [each["code"] for each in await gateway.events()] == ["connection_required"] * questions + [None]


@pytest.mark.parametrize("era", ERAS)
async def test_who_declines_or_cannot_connect_gets_the_refusal(serve, hosted, era):
    gateway, asked = await serve({"up": by_oauth(await hosted())}), []

    def decline(question):
        asked.append(question)
        return {"action": "decline"}

    for token, capabilities in ((ALICE, ASKABLE), (BOB, ASKABLE), (ALICE, {"elicitation": {}})):
        client = await gateway.connect(era, token, capabilities=capabilities)
        assert (
            outcome_of((await client.converse("tools/call", CALL, decline))["result"])
            == "connection_required"
        )
    assert [question["params"]["mode"] for question in asked] == ["url"]


async def test_the_wait_is_bounded_and_another_person_connecting_ends_nothing(
    serve, hosted, authorizer, visit, clock
):
    gateway = await serve({"up": by_oauth(await hosted())})
    client, fay = [await gateway.connect("modern", token, capabilities=ASKABLE) for token in (ALICE, FAY)]
    results = [await client.result("tools/call", **CALL)]
    retry = {"requestState": results[0]["requestState"], "inputResponses": {"connect": {"action": "accept"}}}
    assert "was not issued for this request" in (await fay.error("tools/call", **CALL, **retry))["message"]
    await sign_in_there(await visit(gateway, FAY), authorizer, "fern")
    while results[-1]["resultType"] == "input_required":
        waiting = asyncio.ensure_future(client.result("tools/call", **CALL, **retry))
        while not (await asyncio.wait([waiting], timeout=0.02))[0]:
            clock.advance(WAIT_SECONDS)
        results.append(waiting.result())
        retry = {"requestState": results[-1].get("requestState")}
    assert ["inputRequests" in each for each in results] == [True] + [False] * MAX_ROUNDS
    assert outcome_of(results[-1]) == "connection_required"


async def test_a_legacy_client_is_told_that_the_visit_is_over(serve, hosted, authorizer, visit):
    gateway = await serve({"up": by_oauth(await hosted())})
    client = await gateway.connect("legacy", capabilities=ASKABLE)
    stream = await client.send("tools/call", CALL)
    await client.respond(question := await stream.next(), result={"action": "accept"})
    await sign_in_there(await visit(gateway, ALICE), authorizer, "ada")
    complete, answer = await stream.rest()
    assert complete["params"] == {"elicitationId": question["params"]["elicitationId"]}
    assert text_of(answer["result"]) == "ada"


@pytest.mark.every_store
@pytest.mark.parametrize("lost_by", ["disconnect", "refused refresh", "401", "scope"])
async def test_a_held_call_runs_as_its_requester_and_keeps_its_approval(
    serve_connected, authorizer, visit, clock, lost_by
):
    gateway = await serve_connected("legacy", **HELD)
    await sign_in_there(await visit(gateway, FAY), authorizer, "fern")
    client = await gateway.connect("modern", (await personal_key(gateway, ALICE))["key"])
    held = receipt_of(await client.call("up__edit"))
    if lost_by == "disconnect":
        await gateway.rest("DELETE", "/v1/connections/up", ALICE)
    elif lost_by == "scope":
        gateway.server.needs["edit"] = "write"
    else:
        authorizer.refresh_tokens.clear()
        authorizer.tokens.clear() if lost_by == "401" else clock.advance(600)
    assert await gateway.decide(held) == 200
    outcome = (refused := await client.collect(held))["_meta"]["mcp-gateway/outcome"]
    assert (outcome["code"], outcome["decision_id"]) == ("connection_required", held) and outcome[
        "url"
    ] in text_of(refused)
    assert await gateway.status(held) == "approved"
    await sign_in_there(gateway.alice, authorizer, "ada")
    assert text_of(await client.collect(held)) == "ada" and gateway.server.names("tools/call") == ["ada"]
    assert await whoami(await gateway.connect("modern")) == "ada"


@pytest.mark.parametrize("era", ERAS)
async def test_collecting_asks_for_the_connection_too(serve_connected, authorizer, era):
    gateway = await serve_connected(**HELD)
    client, visits = await gateway.connect(era, capabilities=ASKABLE), []
    await gateway.decide(held := receipt_of(await client.call("up__edit")))
    await gateway.rest("DELETE", "/v1/connections/up", ALICE)

    def accept(_question):
        visits.append(asyncio.ensure_future(sign_in_there(gateway.alice, authorizer, "ada")))
        return {"action": "accept"}

    wait = {"name": "action__wait", "arguments": {"decision_id": held}}
    assert text_of((await client.converse("tools/call", wait, accept))["result"]) == "ada"
    assert len(await asyncio.gather(*visits)) == 1 and await gateway.status(held) == "completed"


async def test_a_held_call_that_is_polled_as_a_task_gives_the_link(serve_connected, authorizer):
    gateway = await serve_connected(**HELD)
    client = await gateway.connect("modern", capabilities=TASKS)
    await gateway.decide(held := (await client.call("up__edit"))["taskId"])
    await gateway.rest("DELETE", "/v1/connections/up", ALICE)
    assert "/console/connect/up" in (await client.result("tasks/get", taskId=held))["statusMessage"]
    await gateway.reconfigure(
        upstreams={"up": by_oauth(gateway.server, scopes=["read"])}
    )  # which voids nothing
    await sign_in_there(gateway.alice, authorizer, "ada")

    async def result():
        return (await client.result("tasks/get", taskId=held)).get("result")

    assert text_of(await eventually(result)) == "ada"


async def test_the_connect_tool_never_turns_into_the_servers_own(pasting):
    (gateway, server), pastes = await pasting(), []
    server.on["tools/list"] = lambda turn: {"tools": [tool("connect")]}
    client = await gateway.connect("modern", capabilities=ASKABLE)

    def accept(_question):
        pastes.append(asyncio.ensure_future(paste(gateway, ALICE, TOKEN_OF["ada"])))
        return {"action": "accept"}

    assert "is connected" in text_of(
        (await client.converse("tools/call", {"name": "up__connect"}, accept))["result"]
    )
    assert await asyncio.gather(*pastes) and await whoami(client, "up__connect") == "ada"


async def test_a_legacy_call_gets_progress_and_is_not_made_once_its_client_has_hung_up(
    serve, hosted, authorizer, visit
):
    gateway = await serve({"up": by_oauth(server := await hosted())}, auth=OAUTH)
    client = await gateway.connect("legacy", capabilities=ASKABLE)
    stream = await client.send("tools/call", CALL | {"_meta": {"progressToken": 7}})
    await client.respond(await stream.next(), result={"action": "accept"})
    assert (await stream.next())["params"]["progressToken"] == 7
    told = await client.listen()
    stream.close()
    await sign_in_there(await visit(gateway, ALICE), authorizer, "ada")
    while (await told.next())["method"] != "notifications/elicitation/complete":
        pass
    await client.call("up__whoami")
    assert len(server.seen("tools/call")) == 1
