import asyncio

import pytest
from aiohttp import web

from gateway.upstream.adapters import suspended
from tests.servers.puppet import Failure, text, tool
from tests.support.harness import ALICE, BOB
from tests.support.processes import unruly
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, outcome_of, text_of, value_of

FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
VISIT = {"mode": "url", "message": "Sign in", "url": "https://example.com/in"}
YES = {"action": "accept", "content": {"name": "Ada", "color": "green"}}
ANSWERS = {
    "elicitation/create": YES,
    "sampling/createMessage": {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hi"}},
    "roots/list": {"roots": [{"uri": "file:///work"}]},
}
CALL = {"name": "up__echo", "arguments": {"a": 1, "b": 2}}


def answer(question):
    return ANSWERS[question["method"]]


def asks(era, method="elicitation/create", params=FORM):
    """A tool that asks once, in its era's way, and returns what it was told."""

    async def call(turn):
        if era == "legacy":
            reply = await turn.ask(method, **params)
            return text("done", got=reply.get("result"), failed=reply.get("error"))
        if "inputResponses" in turn.params:
            return text("done", got=turn.params["inputResponses"]["k"], state=turn.params["requestState"])
        requests = {"k": {"method": method, "params": params}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": "upstream's own"}

    return call


@pytest.fixture
def server_that_asks(puppet):
    async def start(era, *question):
        server = await puppet(era, [tool("echo"), tool("other")])
        server.on["tools/call"] = asks(era, *question)
        return server

    return start


def retry_of(result, **changes):
    responses = dict.fromkeys(result["inputRequests"], YES)
    return CALL | {"inputResponses": responses, "requestState": result["requestState"]} | changes


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    "upstream",
    [
        ("modern", "http"),
        ("legacy", "http"),
        pytest.param(("modern", "stdio"), marks=pytest.mark.slow),
        ("legacy", "stdio"),
        ("legacy", "sse"),
    ],
    ids="-".join,
)
async def test_every_kind_of_question_is_bridged(serve, sdk_server, era, upstream):
    gateway = await serve({"up": sdk_server(*upstream)})
    client = await gateway.connect(era, capabilities=ASKABLE)
    expected = {"ask_name": "Hello, Ada!", "ask_twice": "Ada likes green", "ask_three": "Hi Ada file:///work"}
    for name, words in expected.items():
        assert (
            text_of((await client.converse("tools/call", {"name": f"up__{name}"}, answer))["result"]) == words
        )
    prompt = await client.converse("prompts/get", {"name": "up__test_input_required_result_prompt"}, answer)
    assert prompt["result"]["messages"][0]["content"]["text"] == "A prompt. Ada green"
    # One event for each request: a modern client makes one more for each round.
    assert (await gateway.outcomes()).count("ok") == 3
    assert (
        (await gateway.outcomes()).count("input_required") >= 4
        if era == "modern"
        else len(await gateway.events()) == 3
    )


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("upstream_era", ERAS)
async def test_progress_arrives_while_the_question_is_still_open(serve, sdk_server, era, upstream_era):
    client = await (await serve({"up": sdk_server(upstream_era)})).connect(era, capabilities=ASKABLE)
    stream = await client.send(
        "tools/call", {"name": "up__report_then_ask", "_meta": {"progressToken": "mine"}}
    )
    assert (await stream.next())["params"] == {"progressToken": "mine", "progress": 1, "total": 2}
    second = await stream.next()
    assert second["method"] == "elicitation/create" if era == "legacy" else second["result"]["inputRequests"]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize(
    ("params", "declared"), [(FORM, {}), (FORM, {"elicitation": {"url": {}}}), (VISIT, {"elicitation": {}})]
)
async def test_a_client_is_never_asked_what_it_did_not_declare(
    serve, server_that_asks, era, upstream_era, params, declared
):
    client = await (
        await serve({"up": await server_that_asks(upstream_era, "elicitation/create", params)})
    ).connect(era, capabilities=declared)
    (message,) = await (await client.send("tools/call", CALL)).rest()
    if upstream_era == "legacy":  # which is told, and decides what to do without an answer
        assert message["result"]["failed"]["code"] == -32601
    else:
        assert (
            message["error"]["code"] == -32021
            and "elicitation" in message["error"]["data"]["requiredCapabilities"]
        )


async def test_a_legacy_client_with_no_stream_gets_an_error_and_no_hang(serve, server_that_asks):
    client = await (await serve({"up": await server_that_asks("modern")})).connect(
        "legacy", capabilities=ASKABLE
    )
    message = await (await client.send("tools/call", CALL, {"Accept": "application/json"})).last()
    assert "no stream" in message["error"]["message"]


async def test_a_legacy_client_that_takes_only_json_is_asked_on_its_get_stream(serve, server_that_asks):
    client = await (await serve({"up": await server_that_asks("modern")})).connect(
        "legacy", capabilities=ASKABLE
    )
    stream = await client.listen()
    call = asyncio.create_task(client.send("tools/call", CALL, {"Accept": "application/json"}))
    await client.respond(await stream.next(), result=YES)
    assert (await (await call).last())["result"]["got"] == YES


@pytest.mark.parametrize("upstream_era", ERAS)
async def test_a_legacy_clients_error_reaches_the_server_or_ends_the_call(
    serve, server_that_asks, upstream_era
):
    client = await (await serve({"up": await server_that_asks(upstream_era)})).connect(
        "legacy", capabilities=ASKABLE
    )
    stream, error = await client.send("tools/call", CALL), {"code": -1, "message": "Rejected by the user"}
    await client.respond(await stream.next(), error=error)
    final = await stream.next()
    assert (final["result"]["failed"] if upstream_era == "legacy" else final["error"]) == error


async def test_only_the_session_that_was_asked_can_answer(serve, server_that_asks):
    gateway = await serve({"up": await server_that_asks("legacy")})
    asked, other = [await gateway.connect("legacy", token, capabilities=ASKABLE) for token in (ALICE, BOB)]
    stream = await asked.send("tools/call", CALL)
    question = await stream.next()
    await other.respond(question, result={"action": "decline"})
    await asked.respond(question, result=YES)
    assert (await stream.next())["result"]["got"] == YES


@pytest.mark.parametrize("upstream_era", ERAS)
async def test_request_state_is_sealed_to_principal_tool_and_arguments(serve, server_that_asks, upstream_era):
    gateway = await serve({"up": (up := await server_that_asks(upstream_era)), "twin": up})
    alice, bob = (gateway.wire("modern", token, capabilities=ASKABLE) for token in (ALICE, BOB))
    first = await alice.result("tools/call", **CALL)
    state = first["requestState"]
    assert "upstream" not in state
    misuses = [
        (bob, {}),
        (alice, {"name": "up__other"}),
        (alice, {"name": "twin__echo"}),
        (alice, {"arguments": {"a": 1, "b": 3}}),
        *(
            (alice, {"requestState": forged})
            for forged in (state + "x", state[::-1], "", "é", 5, "upstream's own")
        ),
    ]
    for client, changes in misuses:
        assert (await client.error("tools/call", **retry_of(first, **changes)))["code"] == -32602
    assert len(up.seen("tools/call")) == 1
    final = await alice.result("tools/call", **retry_of(first, arguments={"b": 2, "a": 1}))
    assert final["got"] == YES and (upstream_era == "legacy" or final["state"] == "upstream's own")


async def test_request_state_outlives_a_restart_and_then_expires(serve, server_that_asks, clock):
    gateway = await serve({"up": (up := await server_that_asks("modern"))})
    first = await gateway.wire("modern", capabilities=ASKABLE).result("tools/call", **CALL)
    await gateway.stop()
    client = (await serve({"up": up})).wire("modern", capabilities=ASKABLE)
    assert (await client.result("tools/call", **retry_of(first)))["got"] == YES
    clock.advance(3601)
    assert (await client.error("tools/call", **retry_of(first)))["code"] == -32602


async def test_a_parked_call_runs_once_asks_again_if_unanswered_and_takes_no_replay(serve, server_that_asks):
    client = (await serve({"up": (up := await server_that_asks("legacy"))})).wire(
        "modern", capabilities=ASKABLE
    )
    first = await client.result("tools/call", **CALL)
    again = await client.result("tools/call", **retry_of(first, inputResponses={"wrong": YES}))
    assert again["inputRequests"] == first["inputRequests"]
    assert (await client.error("tools/call", **retry_of(again, inputResponses={"q1": 5})))["code"] == -32602
    assert (await client.result("tools/call", **retry_of(again)))["got"] == YES
    assert (await client.error("tools/call", **retry_of(again)))["code"] == -32602
    assert len(up.seen("tools/call")) == 1


async def test_a_persons_time_does_not_count_against_the_upstreams_timeout(serve, server_that_asks):
    up = await server_that_asks("legacy")
    gateway = await serve({"up": {"url": up.url, "timeout": "500ms"}})
    client = gateway.wire("modern", capabilities=ASKABLE)
    first = await client.result("tools/call", **CALL)
    up.on["tools/call"] = lambda turn: asyncio.Future()
    assert outcome_of(await client.call("up__other")) == "outcome_unknown"  # so the timeout has passed
    assert (await client.result("tools/call", **retry_of(first)))["got"] == YES


async def test_an_abandoned_call_is_cancelled_upstream_and_frees_its_place(
    serve, server_that_asks, clock, monkeypatch
):
    monkeypatch.setattr(suspended, "MAX_SUSPENDED_PER_PRINCIPAL", 1)
    gateway = await serve({"up": (up := await server_that_asks("legacy"))})
    alice, bob = (gateway.wire("modern", token, capabilities=ASKABLE) for token in (ALICE, BOB))
    first = await alice.result("tools/call", **CALL)
    assert "too many calls" in text_of(await alice.result("tools/call", **CALL))
    assert "inputRequests" in await bob.result("tools/call", **CALL)
    clock.advance(601)
    await eventually(lambda: len(up.seen("notifications/cancelled")) == 3)
    assert {t.params["requestId"] for t in up.seen("notifications/cancelled")} == {
        t.message["id"] for t in up.seen("tools/call")
    }
    assert (await alice.error("tools/call", **retry_of(first)))["code"] == -32602
    assert "inputRequests" in await alice.result("tools/call", **CALL)


async def test_a_legacy_client_that_never_answers_is_given_up_on(serve, server_that_asks, clock):
    client = await (await serve({"up": await server_that_asks("modern")})).connect(
        "legacy", capabilities=ASKABLE
    )
    stream = await client.send("tools/call", CALL)
    question = await stream.next()
    clock.advance(601)
    withdrawal, final = await stream.rest()
    assert (
        withdrawal["params"] == {"requestId": question["id"]}
        and "did not answer" in final["error"]["message"]
    )


async def test_a_server_that_withdraws_its_question_is_heard(serve, puppet):
    withdraw = asyncio.Event()

    async def impatient(turn):
        await turn.send(id="q", method="elicitation/create", params=FORM)
        await withdraw.wait()
        await turn.send(method="notifications/cancelled", params={"requestId": "q"})
        await asyncio.Future()

    (up := await puppet("legacy")).on["tools/call"] = impatient
    stream = await (await (await serve({"up": up})).connect("legacy", capabilities=ASKABLE)).send(
        "tools/call", CALL
    )
    question = await stream.next()
    withdraw.set()
    assert await stream.next() == {
        "jsonrpc": "2.0",
        "method": "notifications/cancelled",
        "params": {"requestId": question["id"]},
    }


async def test_a_server_that_asks_for_ever_is_stopped(serve, puppet):
    (up := await puppet("modern")).on["tools/call"] = lambda t: {
        "resultType": "input_required",
        "inputRequests": {"k": {"method": "roots/list"}},
    }
    client = await (await serve({"up": up})).connect("legacy", capabilities=ASKABLE)
    assert "32 rounds" in (await client.converse("tools/call", CALL, answer))["error"]["message"]


@pytest.mark.parametrize(
    ("era", "upstream_era", "params"),
    [("legacy", "modern", VISIT), ("modern", "legacy", VISIT | {"elicitationId": "e"})],
)
async def test_a_url_elicitation_has_an_id_only_for_legacy_clients(
    serve, server_that_asks, era, upstream_era, params
):
    client = await (
        await serve({"up": await server_that_asks(upstream_era, "elicitation/create", params)})
    ).connect(era, capabilities=ASKABLE)
    seen = []
    await client.converse(
        "tools/call", CALL, lambda question: seen.append(question["params"]) or {"action": "accept"}
    )
    assert bool(seen[0].pop("elicitationId", None)) == (era == "legacy") and seen == [VISIT]


async def test_the_url_required_error_becomes_a_question_for_modern_clients(serve, puppet):
    def needs_a_visit(turn):
        if signed_in:
            return text("in")
        raise Failure(-32042, elicitations=[VISIT | {"elicitationId": "e"}])

    signed_in = False
    (up := await puppet("legacy")).on["tools/call"] = needs_a_visit
    gateway = await serve({"up": up})
    client = gateway.wire("modern", capabilities=ASKABLE)
    assert (await (await gateway.connect("legacy")).error("tools/call", **CALL))["code"] == -32042
    assert (await gateway.wire("modern").error("tools/call", **CALL))["code"] == -32021
    assert (
        "declined"
        in (await client.converse("tools/call", CALL, lambda q: {"action": "decline"}))["error"]["message"]
    )
    first = await client.result("tools/call", **CALL)
    assert list(first["inputRequests"].values()) == [{"method": "elicitation/create", "params": VISIT}]
    signed_in = True
    assert text_of(await client.result("tools/call", **retry_of(first))) == "in"


@pytest.mark.parametrize(("isolation", "other"), [("shared", BOB), ("shared", ALICE)])
async def test_a_question_whose_call_is_unclear_is_refused_not_guessed(serve, clock, isolation, other):
    gateway = await serve({"up": unruly(isolation=isolation)})
    alice, second = (gateway.wire("modern", token, capabilities=ASKABLE) for token in (ALICE, other))
    assert value_of((await alice.converse("tools/call", {"name": "up__ask"}, answer))["result"]) == YES
    sleeping = await second.send("tools/call", {"name": "up__sleep", "_meta": {"progressToken": 1}})
    assert "cannot tell which caller" in value_of(await alice.call("up__ask"))["message"]
    sleeping.close()
    await eventually(lambda: gateway.events(outcome="cancelled"))
    if other == BOB:  # whose call may still be running, unheeded
        assert "cannot tell which caller" in value_of(await alice.call("up__ask"))["message"]
        clock.advance(61)
    assert "inputRequests" in await alice.call("up__ask")


async def test_a_question_on_the_get_stream_goes_to_the_one_open_call(serve, puppet):
    async def asks_aside(turn):
        (aside,) = [listener for listener in up.listeners if listener.session == turn.session]
        return text("done", got=(await aside.ask("elicitation/create", **FORM))["result"])

    (up := await puppet("legacy")).on["tools/call"] = asks_aside
    client = (await serve({"up": up})).wire("modern", capabilities=ASKABLE)
    assert (await client.converse("tools/call", CALL, answer))["result"]["got"] == YES


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("roots", ["always", None])
async def test_roots_asked_for_outside_any_call_reach_a_local_process_only_if_allowed(serve, era, roots):
    client = await (await serve({"up": unruly("error", "roots", roots=roots)})).connect(
        era, capabilities=ASKABLE
    )
    learned = value_of((await client.converse("tools/call", {"name": "up__roots"}, answer))["result"])
    assert learned == ANSWERS["roots/list"] if roots else learned["code"] == -32600


@pytest.mark.parametrize(
    ("roots", "told"), [(None, {"roots": {}, "sampling": {}}), ("never", {"sampling": {}})]
)
async def test_a_legacy_server_is_told_only_what_the_caller_declared(serve, roots, told):
    client = (await serve({"up": unruly(roots=roots)})).wire(
        "modern", capabilities={"roots": {}, "sampling": {}}
    )
    assert value_of(await client.call("up__capabilities")) == told


async def test_a_change_of_roots_reaches_the_clients_own_session_and_the_next_call_answers(serve, puppet):
    up = await puppet("legacy")
    client = await (await serve({"up": up})).connect("legacy", capabilities=ASKABLE)
    await client.call("up__echo")
    await client.notify("notifications/roots/list_changed")
    (told,) = await eventually(lambda: up.seen("notifications/roots/list_changed"))
    assert told.session == up.seen("tools/call")[0].session
    (aside,) = [listener for listener in up.listeners if listener.session == told.session]
    asking = asyncio.create_task(aside.ask("roots/list"))
    assert await asyncio.create_task(aside.ask("ping")) == {"jsonrpc": "2.0", "id": 2, "result": {}}
    await client.converse("tools/call", CALL, answer)
    assert (await asking)["result"] == ANSWERS["roots/list"]


async def test_a_principals_own_process_can_ask_during_parallel_calls(serve, clock):
    client = (await serve({"up": unruly()})).wire("modern", capabilities=ASKABLE)
    sleeping = await client.send("tools/call", {"name": "up__sleep", "_meta": {"progressToken": 1}})
    clock.advance(1)
    replies = await asyncio.gather(
        *(client.converse("tools/call", {"name": "up__ask"}, answer) for _ in range(2))
    )
    assert [value_of(reply["result"]) for reply in replies] == [YES, YES]
    sleeping.close()


async def test_a_later_round_that_fails_does_not_claim_that_nothing_ran(serve, server_that_asks):
    up = await server_that_asks("modern")
    client = await (await serve({"up": up})).connect("legacy", capabilities=ASKABLE)
    stream = await client.send("tools/call", CALL)
    up.on["tools/call"] = lambda turn: web.Response(status=429)
    await client.respond(await stream.next(), result=YES)
    assert outcome_of((await stream.next())["result"]) == "outcome_unknown"
