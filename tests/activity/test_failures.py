"""An event says why its call failed, and a held call counts once."""

import asyncio

import pytest
from mcp.types import ElicitResult

from tests.servers.puppet import Failure, text, tool
from tests.support.harness import ADMIN, ALICE, BOB
from tests.support.waiting import eventually
from tests.support.wire import receipt_of

pytestmark = pytest.mark.every_store

RULES = [
    {
        "name": "closed",
        "tools": ["up__echo"],
        "when": "args.n == 1",
        "effect": "deny",
        "reason": "Not today.",
    },
    {"name": "big", "tools": ["up__echo"], "when": "args.n > 100", "effect": "approve"},
]


def answer(turn):
    arguments = turn.params["arguments"]
    if "error" in arguments:
        raise Failure(-32000, arguments["error"])
    return text(arguments["refuse"], isError=True) if "refuse" in arguments else text("done")


@pytest.fixture
def serve_failing(serve, puppet):
    async def start(**config):
        upstream = await puppet("modern", [tool("echo")])
        upstream.on["tools/call"] = answer
        gateway = await serve({"up": upstream}, RULES, **{"approvals": {"hold": "1ms"}, **config})
        gateway.server = upstream
        return gateway

    return start


async def call(gateway, token=ALICE, name="up__echo", **arguments):
    message = {"name": name, "arguments": {"n": 0, **arguments}}
    await (await gateway.wire("modern", token).send("tools/call", message)).last()


async def test_each_kind_of_failure_has_its_cause(serve_failing):
    gateway = await serve_failing()
    await call(gateway)
    await call(gateway, refuse="The order is closed.")
    await call(gateway, error="No database")
    await call(gateway, n=1)
    await call(gateway, name="up__other")
    await gateway.server.stop()
    await call(gateway)
    events = await gateway.events()
    assert [(each["outcome"], each["code"]) for each in events] == [
        ("ok", None),
        ("tool_error", None),
        ("upstream_error", None),
        ("denied", "denied"),
        ("invalid", None),
        ("upstream_error", "upstream_unavailable"),
    ]
    assert [each["error"] for each in events[:3]] == [
        None,
        "The order is closed.",
        "No database (error -32000)",
    ]
    assert "Not today" in events[3]["error"] and "up__other" in events[4]["error"] and events[5]["error"]
    assert [each["ran"] for each in events] == ["yes", "yes", "maybe", "no", "no", "no"]
    assert (events[0]["guards"], events[0]["shadow"]) == ([], [])


async def test_an_error_is_masked_and_cut_short(serve_failing):
    gateway = await serve_failing()
    await call(
        gateway, password="hunter22", refuse=f"hunter22 is wrong, as is sk-cs-{'a' * 40}. " + "x" * 9000
    )
    (event,) = await gateway.events()
    assert "is wrong" in event["error"] and len(event["error"]) < 600
    assert "hunter22" not in event["error"] and "a" * 40 not in event["error"]


async def test_no_event_of_a_held_call_repeats_its_secret(serve_failing):
    gateway = await serve_failing()
    client = gateway.wire("modern")
    gateway.server.on["tools/call"] = lambda turn: text("hunter22 is wrong", isError=True)
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=500, password="hunter22")))
    await client.collect(held)
    events = await gateway.events()
    assert [each["error"] for each in events] == [None, "[redacted] is wrong", "[redacted] is wrong"]
    assert [each["ran"] for each in events] == [None, "yes", None]


async def test_an_approved_call_whose_server_is_down_did_not_run(serve_failing):
    gateway = await serve_failing()
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=500)))
    await gateway.server.stop()
    await client.collect(held)
    assert [each["ran"] for each in await gateway.events()] == [None, "no"]


async def test_a_call_whose_question_its_client_cannot_take_may_have_run(serve_failing):
    gateway = await serve_failing()
    question = {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": {}}}
    gateway.server.on["tools/call"] = lambda turn: {
        "resultType": "input_required",
        "inputRequests": {"q": question},
    }
    await call(gateway)
    assert [(each["outcome"], each["ran"]) for each in await gateway.events()] == [("invalid", "maybe")]


async def test_a_call_that_is_cancelled_at_its_question_may_have_run(serve_failing):
    gateway = await serve_failing(approvals={"hold": "60s"})
    form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    asking = {
        "resultType": "input_required",
        "inputRequests": {"q": {"method": "elicitation/create", "params": form}},
    }
    gateway.server.on["tools/call"] = lambda turn: asking

    async def withdraw(context, params):
        await gateway.wire("modern").call("action__cancel", decision_id=held)
        return ElicitResult(action="accept", content={})

    async with gateway.sdk("legacy", elicitation_callback=withdraw) as client:
        calling = asyncio.create_task(client.call_tool("up__echo", {"n": 500}))
        await gateway.decide(held := (await eventually(gateway.pending))[0])
        await calling
    assert [(each["outcome"], each["ran"]) for each in await gateway.events(tool="up__echo")] == [
        ("cancelled", "maybe")
    ] * 2


async def test_a_servers_words_are_not_kept_where_arguments_are_not(serve_failing):
    gateway = await serve_failing(activity={"arguments": "none"})
    await call(gateway, refuse="No patient is called Ada.")
    await call(gateway, n=1)
    servers, gateways = await gateway.events()
    assert servers["error"] is None and "Not today" in gateways["error"]


async def test_the_filters_are_the_same_in_the_api_and_the_command(serve_failing):
    gateway = await serve_failing()
    await call(gateway)
    await call(gateway, BOB, refuse="Closed.")
    await call(gateway, ADMIN, n=1)

    for query, expected in [
        ([("outcome", "ok"), ("outcome", "denied")], ["root", "alice"]),
        ([("failed", "true")], ["root", "bob"]),
        ([("owner", "alice")], ["bob", "alice"]),
        ([("rule", "closed")], ["root"]),
        ([("upstream", "up"), ("tool", "up__e*"), ("until", "1h")], []),
    ]:
        _, body = await gateway.rest("GET", "/v1/activity", params=query)
        flags = [word for name, value in query for word in (f"--{name}", value) if word != "true"]
        printed = await gateway.cli("activity", *flags, "--json")
        assert [each["principal"] for each in body["items"]] == expected, query
        assert sorted(each["principal"] for each in printed.json["items"]) == sorted(expected), query
    assert "Closed." in (await gateway.cli("activity", "--failed")).out
    wrong = await gateway.cli("activity", "--outcome", "nope")
    assert wrong.status == 2 and "rate_limited" in wrong.err


async def test_a_filter_that_takes_one_value_refuses_two(serve):
    gateway = await serve()
    status, body = await gateway.rest("GET", "/v1/activity", params=[("rule", "a"), ("rule", "b")])
    assert status == 400 and "takes one value" in str(body) and "rule" in str(body)


async def test_a_held_call_counts_once_however_often_it_is_asked_after(serve_failing, clock):
    gateway = await serve_failing()
    client = gateway.wire("modern", BOB)

    async def calls(token=ADMIN, **query):
        return (await gateway.get("/v1/activity/summary", token, **query))["calls"]

    held = receipt_of(await client.call("up__echo", n=500))
    await client.call("up__echo", n=500)
    await client.collect(held)
    assert await calls() == {"pending_approval": 1}
    clock.advance(1800)
    await gateway.decide(held)
    await client.collect(held)
    await client.collect(held)
    assert await calls() == await calls(ALICE, owner="alice") == await calls(BOB) == {"ok": 1}
    assert await calls(since="10m") == {"ok": 1}
    assert (await gateway.get("/v1/activity/summary"))["events"] == len(await gateway.events()) > 4


@pytest.mark.parametrize("hold", ["1ms", "60s"])
async def test_a_held_call_that_never_runs_is_counted_by_how_it_ended(serve_failing, clock, hold):
    gateway = await serve_failing(approvals={"hold": hold})
    client = gateway.wire("modern", BOB)
    calls = asyncio.gather(*(client.call("up__echo", n=n) for n in (501, 502, 503)))

    async def all_held():
        return len(held := await gateway.pending()) == 3 and held

    denied, withdrawn, expired = await eventually(all_held)
    await gateway.decide(denied, "deny")
    await client.call("action__cancel", decision_id=withdrawn)
    clock.advance(3601)
    assert await gateway.status(expired) == "expired"
    await calls
    assert len(await gateway.events(tool="up__echo")) == 3  # before they are indexed, and after
    summary = await gateway.get("/v1/activity/summary", ALICE, owner="alice", tool="up__echo")
    assert summary["calls"] == {"denied": 2, "cancelled": 1}
    assert summary["events"] == len(await gateway.events(tool="up__echo")) == 3


async def test_a_decision_has_its_tools_error_and_its_event(serve_failing):
    gateway = await serve_failing()
    client, held = gateway.wire("modern", BOB), []
    for arguments in ({}, {"refuse": "More than was paid."}, {"error": "No database"}):
        held.append(receipt_of(await client.call("up__echo", n=500, **arguments)))
        assert (await gateway.rest("GET", f"/v1/decisions/{held[-1]}/event"))[0] == 404
        await gateway.decide(held[-1])
        await call(gateway, BOB, n=500, **arguments)
    good, refused, failed = [await gateway.get(f"/v1/decisions/{each}") for each in held]
    assert (good["status"], good["outcome"], good["error"]) == ("completed", "ok", None)
    assert (refused["status"], refused["outcome"]) == ("completed", "tool_error")
    assert refused["error"] == "More than was paid." and "No database" in failed["error"]
    event = await gateway.get(f"/v1/decisions/{held[1]}/event", ALICE)
    assert (event["id"], event["decision_id"]) == (refused["event_id"], held[1])
    listed = await gateway.cli("approvals", "list", "--failed", "--json")
    assert [each["id"] for each in listed.json["items"]] == held[:0:-1]
