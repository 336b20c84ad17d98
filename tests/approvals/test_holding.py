"""A held call, from its receipt to its result."""

import asyncio

import pytest

from tests.servers.puppet import Failure, text
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.waiting import eventually
from tests.support.wire import ERAS, TASKS, outcome_of, receipt_of, text_of

pytestmark = pytest.mark.every_store

CREATED = "notifications/decisions/created"


@pytest.mark.parametrize("era", ERAS)
async def test_a_call_approved_within_the_hold_simply_returns(serve_with_approval, era):
    gateway = await serve_with_approval(approvals={"hold": "1h"})
    call = asyncio.ensure_future((await gateway.connect(era)).call("up__echo", n=5))
    (held,) = await eventually(gateway.pending)
    assert not gateway.runs() and await gateway.decide(held) == 200
    assert text_of(await call) == '{"n": 5}'
    (event,) = await gateway.events()
    assert [event[key] for key in ("type", "outcome", "rule", "decision_id", "decided_by")] == [
        "call",
        "ok",
        "big",
        held,
        "fay",
    ]


@pytest.mark.parametrize("era", ERAS)
async def test_a_receipt_leads_to_the_result_which_is_kept(serve_with_approval, era):
    gateway = await serve_with_approval()
    client = await gateway.connect(era)
    receipt = await client.call("up__echo", n=5)
    held = receipt_of(receipt)
    assert all(
        part in text_of(receipt) for part in ("action__wait", "It is big", f"/console/decisions/{held}")
    )
    assert receipt_of(await client.collect(held)) == held
    assert [item["id"] for item in (await client.call("action.pending"))["structuredContent"]["items"]] == [
        held
    ]
    await gateway.decide(held)
    assert await gateway.status(held) == "approved" and not gateway.runs()
    results = [await client.collect(held) for _ in range(2)]
    assert [(text_of(r), r["_meta"]["mcp-gateway/decision"]["replay"]) for r in results] == [
        ('{"n": 5}', False),
        ('{"n": 5}', True),
    ]
    assert gateway.runs() == [{"n": 5}] and await gateway.decide(held, "deny") == 409
    events = [(e["type"], e["outcome"], e["decided_by"]) for e in await gateway.events(tool="up__echo")]
    assert events == [("call", "pending_approval", None), ("execution", "ok", "fay")]


async def test_an_approval_covers_only_that_call_by_that_principal_once(serve_with_approval):
    gateway = await serve_with_approval()
    alice, bob = gateway.wire("modern"), gateway.wire("modern", BOB)
    held = receipt_of(await alice.call("up__echo", n=1, note="x"))
    await gateway.decide(held)
    assert held not in (
        receipt_of(await alice.call("up__echo", n=1000, note="x")),
        receipt_of(await bob.call("up__echo", n=1, note="x")),
    )
    for tool in ("action__wait", "action__cancel"):
        assert "no decision" in text_of(await bob.call(tool, decision_id=held))
    assert not gateway.runs()
    await asyncio.gather(alice.call("up__echo", n=1, note="x"), alice.call("up__echo", note="x", n=1))
    assert gateway.runs() == [{"n": 1, "note": "x"}]


async def test_a_client_that_gave_up_retries_into_the_same_decision(serve_with_approval, clock):
    gateway = await serve_with_approval(approvals={"hold": "10m"})
    client = gateway.wire("modern")
    call = asyncio.ensure_future(client.call("up__echo", n=5))
    (held,) = await eventually(gateway.pending)
    call.cancel()
    await eventually(gateway.events)
    clock.advance(90)
    await gateway.decide(held)
    assert (await client.call("up__echo", n=5))["content"] == text('{"n": 5}')["content"]
    clock.advance(59)
    assert "did not run again" in (await client.call("up__echo", n=5))["content"][1]["text"]
    clock.advance(2)
    again = asyncio.ensure_future(client.call("up__echo", n=5))
    (second,) = await eventually(gateway.pending)
    await gateway.decide(second, "deny")
    assert outcome_of(await again) == "denied" and len(gateway.runs()) == 1


async def test_a_run_survives_its_requesters_disconnect(serve_with_approval):
    gateway, finish = (
        await serve_with_approval(approvals={"hold": "1h"}),
        asyncio.get_running_loop().create_future(),
    )
    gateway.server.on["tools/call"] = lambda turn: finish
    client = gateway.wire("modern")
    call = asyncio.ensure_future(client.call("up__echo", n=5))
    (held,) = await eventually(gateway.pending)
    await gateway.decide(held)
    await eventually(gateway.runs)
    call.cancel()
    await eventually(gateway.events)
    assert "cannot be cancelled" in text_of(await client.call("action__cancel", decision_id=held))
    finish.set_result(text("done"))
    assert text_of(await client.collect(held)) == "done" and len(gateway.runs()) == 1
    assert [event["type"] for event in await gateway.events(tool="up__echo")] == ["call", "execution"]


async def test_denial_expiry_and_cancellation_run_nothing(serve_with_approval, clock):
    gateway = await serve_with_approval()
    client = gateway.wire("modern")
    denied, cancelled, late, uncollected = [
        receipt_of(await client.call("up__echo", n=n)) for n in (1, 2, 3, 4)
    ]
    await gateway.decide(denied, "deny", reason="Not today")
    assert "Not today" in text_of(await client.collect(denied))
    assert outcome_of(await client.call("up__echo", n=1)) == "denied"
    await client.call("action__cancel", decision_id=cancelled)
    clock.advance(3000)
    await gateway.decide(uncollected)
    clock.advance(601)
    assert [await gateway.decide(each) for each in (denied, cancelled, late)] == [409] * 3
    assert await gateway.status(uncollected) == "approved"
    clock.advance(3000)
    outcomes = [outcome_of(await client.collect(each)) for each in (cancelled, late, uncollected)]
    assert outcomes == ["cancelled", "expired", "expired"] and not gateway.runs()
    assert receipt_of(await client.call("up__echo", n=3)) != late


async def test_who_may_see_and_decide(serve_with_approval):
    gateway = await serve_with_approval(approvers=["finance"], quorum=2, owner_may_approve=False)
    hal, owner = [
        (await gateway.mint(principal=name, groups=["finance"], roles=["approver"]))["key"]
        for name in ("hal", "alice")
    ]
    held = receipt_of(await gateway.wire("modern", BOB).call("up__echo", n=1))
    own = receipt_of(await gateway.wire("modern", FAY).call("up__echo", n=1))
    assert [await gateway.decide(held, token=token) for token in (ADMIN, BOB, ALICE, GUS, owner)] == [403] * 5
    assert await gateway.decide(own, token=FAY) == 403
    seen = [
        len((await gateway.get("/v1/decisions", token))["items"]) for token in (ADMIN, FAY, BOB, GUS, ALICE)
    ]
    assert seen == [2, 2, 1, 0, 1] and (await gateway.rest("GET", f"/v1/decisions/{held}", GUS))[0] == 404
    assert [await gateway.decide(held) for _ in range(2)] == [200, 409]
    assert await gateway.status(held) == "pending_approval"
    await gateway.decide(held, token=hal)
    assert (await gateway.get(f"/v1/decisions/{held}"))["decided_by"] == "fay, hal"
    await gateway.decide(own, "deny", hal)
    assert await gateway.status(own) == "denied"


async def test_max_pending_holds_under_concurrency(serve_with_approval):
    gateway = await serve_with_approval(approvals={"max_pending": 3})
    results = await asyncio.gather(*(gateway.wire("modern").call("up__echo", n=n) for n in range(1, 9)))
    assert sorted(map(outcome_of, results)) == ["pending_approval"] * 3 + ["rate_limited"] * 5
    receipt_of(await gateway.wire("modern", BOB).call("up__echo", n=1))
    assert (
        outcome_of(await gateway.wire("modern", BOB).call("up__echo", n=1, blob="x" * (1 << 20))) == "denied"
    )


@pytest.mark.parametrize(
    ("change", "runs"),
    [({"effect": "deny"}, 0), ({"effect": "approve", "quorum": 2}, 0), ({"effect": "allow"}, 1)],
)
async def test_policy_is_checked_again_before_the_run(serve_with_approval, serve, change, runs):
    gateway = await serve_with_approval()
    held = receipt_of(await gateway.wire("modern").call("up__echo", n=5))
    await gateway.decide(held)
    await gateway.stop()
    restarted = await serve({"up": gateway.server}, [{"tools": ["up__echo"], **change}])
    result = await restarted.wire("modern").collect(held)
    assert len(gateway.runs()) == runs and (runs or outcome_of(result) == "denied")


async def test_an_upstreams_error_is_kept_and_its_outage_spares_the_approval(serve_with_approval):
    gateway = await serve_with_approval()
    client = gateway.wire("modern")
    first, second = [receipt_of(await client.call("up__echo", n=n)) for n in (1, 2)]
    await gateway.decide(first), await gateway.decide(second)

    def fail(turn):
        raise Failure(-32000, "broken")

    gateway.server.on["tools/call"] = fail
    for _ in range(2):
        assert (await client.error("tools/call", name="action__wait", arguments={"decision_id": first}))[
            "message"
        ] == "broken"
    assert await gateway.status(first) == "failed" and len(gateway.runs()) == 1
    await gateway.server.stop()

    async def is_down():
        return (await gateway.upstream("up"))["health"] == "down"

    await eventually(is_down)
    assert outcome_of(await client.collect(second)) == "upstream_unavailable"
    assert (await gateway.wire("modern", capabilities=TASKS).result("tasks/get", taskId=second))[
        "status"
    ] == "working"
    assert await gateway.status(second) == "approved"


async def test_a_client_that_takes_tasks_gets_one(serve_with_approval):
    gateway = await serve_with_approval()
    client = gateway.wire("modern", capabilities=TASKS)
    assert (await client.describe())["capabilities"]["extensions"] == TASKS["extensions"]
    tasks = [await client.call("up__echo", n=n) for n in (1, 2, 3)]
    assert {(task["resultType"], task["status"]) for task in tasks} == {("task", "working")}
    approved, denied, cancelled = [task["taskId"] for task in tasks]
    await gateway.decide(approved), await gateway.decide(denied, "deny")
    assert (await gateway.wire("modern", BOB, capabilities=TASKS).error("tasks/get", taskId=approved))[
        "code"
    ] == -32602
    await client.result("tasks/cancel", taskId=cancelled)

    async def finished():
        return (await client.result("tasks/get", taskId=approved)).get("result")

    assert text_of(await eventually(finished)) == '{"n": 1}'
    assert outcome_of((await client.result("tasks/get", taskId=denied))["result"]) == "denied"
    assert (await client.result("tasks/get", taskId=cancelled))["status"] == "cancelled"
    assert gateway.runs() == [{"n": 1}]


async def test_guidance_and_tools_are_only_for_those_who_can_be_held(serve_with_approval):
    gateway = await serve_with_approval(when="principal.kind == 'agent'")
    for token, applies in ((BOB, True), (ALICE, False)):
        for path in ("/mcp", "/mcp/up"):
            client = await gateway.connect("legacy", token, path=path)
            assert ("action__wait" in client.welcome.get("instructions", "")) is applies
            assert ("action__wait" in await client.tool_names()) is applies


async def test_a_new_decision_is_announced_to_those_concerned_on_any_replica(serve_with_approval):
    here = await serve_with_approval(approvers=["finance"])
    there = await serve_with_approval(here.server, approvers=["finance"])
    told = [await (await there.connect("legacy", token)).listen() for token in (ALICE, FAY)]
    untold = [
        await (await there.connect(era, token)).listen() for era, token in (("legacy", GUS), ("modern", FAY))
    ]
    opted = await there.wire("modern", FAY).send(
        "subscriptions/listen", {"notifications": {"mcp-gateway/decisions": True}}
    )
    assert (await opted.next())["params"]["notifications"] == {"mcp-gateway/decisions": True}
    held = receipt_of(await here.wire("modern").call("up__echo", n=1))
    for stream in (*told, opted):
        message = await stream.next()
        assert (message["method"], message["params"]["decision_id"]) == (CREATED, held)
    await here.server.push("notifications/tools/list_changed")
    assert {(await stream.next())["method"] for stream in untold} == {"notifications/tools/list_changed"}


async def test_shutdown_sends_a_waiter_away_with_its_receipt(serve_with_approval):
    gateway = await serve_with_approval(approvals={"hold": "1h"})
    call = asyncio.ensure_future(gateway.wire("modern").call("up__echo", n=5))
    (held,) = await eventually(gateway.pending)
    await gateway.stop()
    assert receipt_of(await call) == held


async def test_the_command_line_shows_what_is_hidden_and_decides(serve_with_approval):
    gateway = await serve_with_approval()
    held = receipt_of(await gateway.wire("modern").call("up__echo", n=5, to="é\u202e\x1b[2J"))
    exact = (
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"up__echo","arguments":{"n":1e999}}}'
    )
    other = receipt_of((await (await gateway.wire("legacy").post(exact)).last())["result"])
    assert '"n": 1e999' in (await gateway.cli("approvals", "show", other, token=FAY)).out
    assert held in (await gateway.cli("approvals", "list", token=FAY)).out
    assert '"to": "é\\u202e\\u001b[2J"' in (await gateway.cli("approvals", "show", held, token=FAY)).out
    assert (
        await gateway.cli("approvals", "approve", held)
    ).err == "error: Deciding needs the approver role\n"
    assert (await gateway.cli("approvals", "deny", held, "-r", "No", "--json", token=FAY)).json[
        "note"
    ] == "No"
