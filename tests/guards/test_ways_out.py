"""Every way by which a server's words reach a client."""

import json

import pytest

from tests.servers.puppet import Failure, text, tool
from tests.support.guards import CARD, KEY, MASKED_CARD, details_of, guard
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, META, TASKS, outcome_of, receipt_of, text_of

CALL = {"name": "up__echo"}
HOLD = [{"tools": ["up__*"], "effect": "approve"}]
pairs = pytest.mark.parametrize(("era", "upstream_era"), [("modern", "legacy"), ("legacy", "modern")])


def is_masked(value):
    return MASKED_CARD in json.dumps(value) and "4111" not in json.dumps(value)


@pytest.fixture
def guarded(serve, puppet):
    async def start(upstream_era="modern", rules=(), **terms):
        up = await puppet(upstream_era, prompts={}, resources={}, logging={}, **TASKS)
        up.on["prompts/list"] = lambda turn: {"prompts": [{"name": "echo"}]}
        policy = {"guards": [guard(**terms)], "rules": rules}
        gateway = await serve({"up": up}, policy, approvals={"hold": "1ms"}, memory={})
        gateway.server = up
        return gateway

    return start


async def test_the_official_client_accepts_a_masked_result_and_the_event_counts_its_finds(guarded):
    gateway = await guarded()
    kinds = {"type": "object", "properties": {"card": {"type": "integer"}, "key": {"type": "string"}}}
    gateway.server.tools = [tool("echo", outputSchema=kinds)]
    result = text(f"{CARD} {KEY}", structuredContent={"card": 4111111111111111, "key": KEY}, _meta={"a": KEY})
    result["content"].append({"type": "resource", "resource": {"uri": f"a://b?{KEY}", "text": CARD}})
    gateway.server.on["tools/call"] = lambda turn: result
    for era in ERAS:
        async with gateway.sdk(era) as client:
            got = await client.call_tool("up__echo", {})
        assert got.structured_content == {"card": 0, "key": "[redacted:secrets]"}
        assert is_masked(got.model_dump(mode="json")) and KEY not in got.model_dump_json()
    finds = {"card": 3, "secrets": 4}
    assert (await gateway.events())[0]["guards"] == [
        {"guard": "g", "check": "results", "action": "mask", "finds": finds}
    ]


@pairs
async def test_prompts_resources_and_errors(guarded, era, upstream_era, logs):
    def fails(turn):
        raise Failure(-32000, f"No {CARD}", card=CARD)

    gateway = await guarded(upstream_era)
    client, on = await gateway.connect(era), gateway.server.on
    on["prompts/get"] = lambda turn: {
        "messages": [{"role": "user", "content": {"type": "text", "text": CARD}}]
    }
    on["resources/read"] = lambda turn: {"contents": [{"uri": "a://b", "text": CARD}]}
    on["tools/call"] = fails
    assert is_masked(await client.result("prompts/get", **CALL))
    assert is_masked(await client.result("resources/read", uri="a://b"))
    assert is_masked(await client.error("tools/call", **CALL))
    assert [line["finds"] for line in logs if line["event"] == "a guard fired"] == [{"card": 1}] * 2
    assert "4111" not in json.dumps([await gateway.events(), logs], default=str)


@pairs
@pytest.mark.parametrize("action", ["mask", "block"])
async def test_progress_and_logs_keep_their_order(guarded, era, upstream_era, action):
    async def talks(turn):
        token = turn.params["_meta"]["progressToken"]
        for n, words in enumerate((CARD + " " * 100_000, "fine")):
            await turn.send(
                method="notifications/progress",
                params={"progressToken": token, "progress": n, "message": words},
            )
        await turn.send(method="notifications/message", params={"level": "error", "data": {"n": CARD}})
        return text("done")

    (gateway := await guarded(upstream_era, action=action)).server.on["tools/call"] = talks
    params = CALL | {"_meta": {"progressToken": 4111111111111111, f"{META}logLevel": "info"}}
    *said, last = await (await (await gateway.connect(era)).send("tools/call", params)).rest()
    assert said[0]["params"].pop("progressToken") == 4111111111111111 and text_of(last["result"]) == "done"
    assert list(map(is_masked, said)) == ([True, False, True] if action == "mask" else [False])
    assert (await gateway.events())[0]["guards"][0]["finds"] == {"card": 2}


@pairs
async def test_a_question_is_masked_and_can_still_be_answered(guarded, era, upstream_era):
    form = {"message": f"Use {CARD}?", "requestedSchema": {"type": "object", "properties": {}}}

    async def asks(turn):
        if upstream_era == "legacy":
            await turn.ask("elicitation/create", **form)
        elif turn.params.get("requestState") != KEY:
            asked = {"q": {"method": "elicitation/create", "params": form}}
            return {"resultType": "input_required", "inputRequests": asked, "requestState": KEY}
        return text("done")

    (gateway := await guarded(upstream_era, check=["arguments", "results"])).server.on["tools/call"] = asks
    client, asked = await gateway.connect(era, capabilities=ASKABLE), []
    call = CALL | {"arguments": {"a": KEY}}
    last = await client.converse("tools/call", call, lambda q: asked.append(q) or {"action": "decline"})
    assert list(map(is_masked, asked)) == [True] and text_of(last["result"]) == "done"


@pytest.mark.parametrize("action", ["mask", "block"])
async def test_a_task_stays_a_task(guarded, action):
    gateway = await guarded(action=action)
    state = {"taskId": "t", "status": "working", "statusMessage": CARD}
    gateway.server.on["tools/call"] = lambda turn: {"resultType": "task", **state}
    gateway.server.on["tasks/get"] = lambda turn: state | {"status": "completed", "result": text(CARD)}
    client = gateway.wire("modern", capabilities=TASKS)
    made = await client.call("up__echo")
    ended = await client.result("tasks/get", taskId=made["taskId"])
    assert ended["status"] == "completed" and "4111 " not in json.dumps([made, ended])
    assert (
        is_masked(ended["result"]["content"])
        if action == "mask"
        else outcome_of(ended["result"]) == "blocked"
    )


async def test_a_blocked_result_says_that_the_tool_ran(guarded):
    gateway = await guarded(action="block")
    result = await gateway.wire("modern").call("up__echo", a=CARD)
    assert details_of(result) == {"code": "blocked", "guard": "g", "ran": "yes"} and "did run" in text_of(
        result
    )
    (event,) = await gateway.events(guard="g")
    assert (event["outcome"], event["code"], event["ran"]) == ("denied", "blocked", "yes")
    assert "4111" not in json.dumps([result, event["arguments"], event["error"]])


@pytest.mark.every_store
@pytest.mark.parametrize("action", ["mask", "block"])
async def test_an_approved_calls_result_is_guarded_before_it_is_stored(guarded, action):
    gateway = await guarded(rules=HOLD, action=action)
    gateway.server.on["tools/call"] = lambda turn: text(CARD)
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo")))
    first = await client.collect(held)
    await gateway.reconfigure(HOLD)
    assert text_of(await client.collect(held)) == text_of(first) and "4111" not in text_of(first)
    event = await gateway.get(f"/v1/decisions/{held}/event")
    assert (event["ran"], event["guards"][0]["action"], await gateway.status(held)) == (
        "yes",
        action,
        "completed",
    )
    assert len(gateway.server.seen("tools/call")) == 1


async def test_a_stored_result_passes_a_guard_that_came_later(guarded):
    gateway = await guarded(rules=HOLD, find=["iban"])
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", a=CARD)))
    assert CARD in text_of(await client.collect(held))
    await gateway.reconfigure({"rules": HOLD, "guards": [guard()]})
    assert is_masked((await client.collect(held))["content"])


async def test_a_built_in_tools_result(guarded):
    client = (await guarded()).wire("modern")
    await client.call("memory__remember", memory=f"the card is {CARD}")
    found = (await client.call("memory__search", query="card"))["structuredContent"]
    assert found["items"][0]["memory"] == f"the card is {MASKED_CARD}"


async def test_guards_apply_in_order_and_only_where_they_match(serve, puppet):
    guards = [
        guard(name="noted", find=["email"], action="flag"),
        guard(name="elsewhere", tools=["other__*"], action="block"),
        guard(name="cards"),
        guard(name="short", max_bytes=1000),
    ]
    gateway = await serve({"up": await puppet("modern")}, {"guards": guards})
    shown = text_of(
        await gateway.wire("modern").call("up__echo", a=f"a@example.com {CARD} " + "x" * 2_000_000)
    )
    assert f"a@example.com {MASKED_CARD} xxx" in shown and "has cut this text" in shown and len(shown) < 1000
    fired = [(each["guard"], each["action"]) for each in (await gateway.events(guard="*"))[0]["guards"]]
    assert fired == [("noted", "flag"), ("cards", "mask"), ("short", "cut")]
    assert await gateway.events(guard="elsewhere") == []


async def test_a_legacy_server_is_not_left_waiting_for_the_answer_to_a_blocked_question(guarded):
    gateway = await guarded("legacy", action="block")
    form = {"message": CARD, "requestedSchema": {"type": "object", "properties": {}}}
    gateway.server.on["tools/call"] = lambda turn: turn.ask("elicitation/create", **form)
    result = await gateway.wire("modern", capabilities=ASKABLE).call("up__echo")
    assert details_of(result) == {"code": "blocked", "guard": "g", "ran": "maybe"}
    await eventually(lambda: gateway.server.seen("notifications/cancelled"))
    assert len(gateway.server.seen("tools/call")) == 1
