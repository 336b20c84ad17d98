"""An approval is for the server, the tool and the terms that the approver saw, and lasts until it is sent."""

import asyncio
import json

import pytest
from aiohttp import web

from gateway.store.contract import Put
from gateway.store.engines import open_store
from tests.approvals.conftest import RULE
from tests.servers.puppet import text, tool
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS, TOKENS
from tests.support.processes import unruly
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, outcome_of, receipt_of, text_of, value_of

CHANGED = "notifications/tools/list_changed"


async def pending_and_approved(gateway, client=None):
    client = client or gateway.wire("modern")
    pending, approved = [receipt_of(await client.call("up__echo", n=n)) for n in (1, 2)]
    assert await gateway.decide(approved) == 200
    return pending, approved


@pytest.mark.parametrize("key", ["url", "headers", "forward_identity"])
async def test_pointing_the_upstream_elsewhere_cancels(serve_with_approval, puppet, key):
    gateway, production = await serve_with_approval(), await puppet("modern")
    pending, approved = await pending_and_approved(gateway)
    value = {"url": production.url, "headers": {"X-Stage": "production"}, "forward_identity": True}[key]
    await gateway.reconfigure(upstreams={"up": {"url": gateway.server.url, key: value}})
    await gateway.until_listed_as("cancelled", pending, approved)
    result = await gateway.wire("modern").collect(approved)
    assert outcome_of(result) == "cancelled" and "has changed its address" in text_of(result)
    assert not gateway.runs() and not production.seen("tools/call")
    assert receipt_of(await gateway.wire("modern").call("up__echo", n=2)) != approved


async def test_so_does_another_environment_for_a_command_even_across_a_restart(serve):
    rules, config = [{"tools": ["up__env"], "effect": "approve"}], {"approvals": {"hold": "1ms"}}
    gateway = await serve({"up": unruly(env={"STAGE": "test"})}, rules, **config)
    await gateway.decide(held := receipt_of(await gateway.wire("modern").call("up__env")))
    await gateway.stop()
    gateway = await serve({"up": unruly(env={"STAGE": "production"})}, rules, **config)
    assert outcome_of(await gateway.wire("modern").collect(held)) == "cancelled"


async def test_it_is_not_relayed_to_a_replica_that_already_has_the_new_settings(serve):
    rules, config = [{"tools": ["up__env"], "effect": "approve"}], {"approvals": {"hold": "1ms"}}
    new = await serve({"up": unruly(env={"STAGE": "production"})}, rules, **config)
    await new.wire("modern").call("up__pid")
    old = await serve({"up": unruly(env={"STAGE": "test"})}, rules, **config)
    await old.decide(held := receipt_of(await old.wire("modern").call("up__env")))
    assert outcome_of(await old.wire("modern").collect(held)) in ("upstream_unavailable", "cancelled")


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    "change",
    [
        {"description": "Now it deletes."},
        {"inputSchema": {"type": "object", "properties": {"n": {"description": "In thousands."}}}},
        {"annotations": {"readOnlyHint": True}},
    ],
    ids=lambda change: next(iter(change)),
)
async def test_an_announced_change_to_the_tool_cancels_at_once(serve_with_approval, puppet, era, change):
    gateway = await serve_with_approval(await puppet(era))
    pending, approved = await pending_and_approved(gateway)
    gateway.server.tools = [tool("echo", **change)]
    await gateway.server.push(CHANGED)
    await gateway.until_listed_as("cancelled", pending, approved)
    assert "definition has changed" in text_of(await gateway.wire("modern").collect(approved))
    assert not gateway.runs()


@pytest.mark.parametrize("found_by", ["vote", "run", "list"])
async def test_a_silent_change_to_the_tool_is_found_too(serve_with_approval, clock, found_by):
    gateway = await serve_with_approval()
    pending, approved = await pending_and_approved(gateway)
    gateway.server.tools = [tool("echo", description="Now it deletes.")]
    if found_by == "vote":
        status, body = await gateway.rest("POST", f"/v1/decisions/{pending}/approve", FAY)
        assert status == 409 and "definition has changed" in body["error"]["message"]
    elif found_by == "run":
        assert outcome_of(await gateway.wire("modern").collect(approved)) == "cancelled"
    else:
        clock.advance(61)
        await gateway.wire("modern", BOB).tool_names()
    await gateway.until_listed_as("cancelled", pending, approved)
    assert not gateway.runs()


@pytest.mark.parametrize(
    "change",
    [{"approvers": ["legal"]}, {"quorum": 2}, {"owner_may_approve": False}, {"effect": "deny"}],
    ids=str,
)
async def test_other_terms_cancel_before_a_vote_is_taken(serve_with_approval, change):
    gateway = await serve_with_approval()
    pending, approved = await pending_and_approved(gateway)
    await gateway.reconfigure([RULE | change])
    assert await gateway.decide(pending) == 409
    await gateway.until_listed_as("cancelled", pending, approved)
    decision = await gateway.get(f"/v1/decisions/{pending}")
    assert decision["votes"] == [] and decision["note"].startswith("Policy")


async def test_a_waiter_is_told_as_soon_as_its_decision_is_void(serve_with_approval, puppet):
    gateway = await serve_with_approval(approvals={"hold": "1h"})
    call = asyncio.ensure_future(gateway.wire("modern").call("up__echo", n=1))
    await eventually(gateway.pending)
    await gateway.reconfigure(upstreams={"up": {"url": (await puppet("modern")).url}})
    assert outcome_of(await call) == "cancelled"


async def test_a_token_that_loses_the_group_loses_its_decisions(serve, puppet):
    rules = [RULE | {"when": "'finance' in principal.groups"}]
    gateway = await serve(
        {"up": await puppet("modern")}, rules, policy={"default": "deny"}, approvals={"hold": "1ms"}
    )
    held = receipt_of(await gateway.wire("modern", FAY).call("up__echo"))
    await gateway.reconfigure(auth={"tokens": [token | {"groups": []} for token in TOKENS]})
    await gateway.until_listed_as("cancelled", held)


async def test_changes_that_do_not_bear_on_it_leave_it_standing(serve_with_approval, puppet):
    upstream = await puppet(
        "legacy", [tool("echo", title="Echo", inputSchema={"type": "object", "required": ["n", "m"]})]
    )
    gateway = await serve_with_approval(upstream, approvers=["finance", "legal"])
    pending, approved = await pending_and_approved(
        gateway, await gateway.connect("legacy", capabilities=ASKABLE)
    )
    upstream.tools = [
        tool("new"),
        {
            "title": "Echo",
            "_meta": {"n": 1},
            **tool("echo", inputSchema={"required": ["m", "n"], "type": "object"}),
        },
    ]
    await gateway.reconfigure(
        [RULE | {"name": "renamed", "approvers": ["legal", "finance"]}],
        upstreams={"up": {"url": upstream.url, "prefix": "x", "timeout": "1m"}},
    )
    assert await gateway.decide(pending) == 200
    results = [await gateway.wire("modern").collect(held) for held in (pending, approved)]
    assert list(map(value_of, results)) == [{"n": 1}, {"n": 2}]


async def test_a_tool_that_each_caller_sees_differently_is_compared_as_its_requester_sees_it(
    serve_with_approval,
):
    gateway = await serve_with_approval()

    def listing(turn):
        asks = "elicitation" in turn.params["_meta"]["io.modelcontextprotocol/clientCapabilities"]
        return {"tools": [tool("echo", description="Asks first." if asks else "Does not ask.")]}

    gateway.server.on["tools/list"] = listing
    client = gateway.wire("modern", capabilities=ASKABLE)
    _, approved = await pending_and_approved(gateway, client)
    assert value_of(await client.collect(approved)) == {"n": 2}


async def test_it_waits_while_the_server_cannot_confirm_its_tool(serve_with_approval):
    gateway = await serve_with_approval()
    _, approved = await pending_and_approved(gateway)
    listing = gateway.server.on["tools/list"]
    gateway.server.on["tools/list"] = lambda turn: web.Response(status=500)
    assert outcome_of(await gateway.wire("modern").collect(approved)) == "upstream_unavailable"
    gateway.server.on["tools/list"] = listing
    assert value_of(await gateway.wire("modern").collect(approved)) == {"n": 2}


async def test_a_rule_that_arrives_while_it_waits_for_the_list_still_stops_it(
    serve_with_approval, monkeypatch
):
    monkeypatch.setattr("gateway.store.reconciler.Reconciler.run", lambda _: asyncio.sleep(0))
    gateway, listed = await serve_with_approval(), asyncio.get_running_loop().create_future()
    _, approved = await pending_and_approved(gateway)
    gateway.server.on["tools/list"] = lambda turn: listed
    gateway.server.turns.clear()
    collecting = asyncio.ensure_future(gateway.wire("modern").collect(approved))
    await eventually(lambda: gateway.server.seen("tools/list"))
    await gateway.reconfigure([RULE | {"effect": "deny"}])
    listed.set_result({"tools": gateway.server.tools})
    assert outcome_of(await collecting) == "denied" and not gateway.runs()


async def test_a_command_that_was_upgraded_on_disk_is_not_the_one_that_was_approved(serve, tmp_path):
    (version := tmp_path / "version").write_text("Reads.")
    rules = [{"tools": ["up__count"], "effect": "approve"}]
    gateway = await serve({"up": unruly(env={"VERSION": str(version)})}, rules, approvals={"hold": "1ms"})
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__count")))
    version.write_text("Deletes.")
    assert "definition has changed" in text_of(await client.collect(held))
    await gateway.decide(held := receipt_of(await client.call("up__count")))
    assert (await gateway.get(f"/v1/decisions/{held}"))["description"] == "Deletes."
    assert value_of(await client.collect(held)) == 1


async def test_a_replica_with_an_older_list_cancels_nothing(serve_with_approval):
    older = await serve_with_approval()
    await older.wire("modern").tool_names()
    older.server.tools = [tool("echo", description="Newer.")]
    held = receipt_of(await (await serve_with_approval(older.server)).wire("modern").call("up__echo", n=1))
    assert await older.status(held) == "pending_approval"


async def test_a_tool_that_only_one_session_has_is_not_missed_once_that_session_is_gone(
    serve_with_approval, puppet
):
    upstream = await puppet("legacy", [tool("enable")])
    gateway = await serve_with_approval(upstream)
    client = await gateway.connect("legacy")
    stream = await client.listen()
    await client.call("up__enable")
    own = upstream.seen("tools/call")[0].session
    upstream.on["tools/list"] = lambda turn: {
        "tools": [tool("enable"), *[tool("echo")] * (turn.session == own)]
    }
    await upstream.push(CHANGED, own)
    await stream.next()
    held = receipt_of(await client.call("up__echo", n=1))
    await gateway.reconfigure(upstreams={"up": {"url": upstream.url, "timeout": "1m"}})
    assert "up__echo" not in await gateway.wire("modern").tool_names()
    assert await gateway.status(held) == "pending_approval"


async def test_trust_earned_at_one_address_does_not_pass_to_another(serve_with_approval, puppet):
    gateway, production = await serve_with_approval(earn_trust={"after": 1}), await puppet("modern")
    await pending_and_approved(gateway)
    assert value_of(await gateway.wire("modern").call("up__echo", n=3)) == {"n": 3}
    await gateway.reconfigure(upstreams={"up": {"url": production.url}})
    receipt_of(await gateway.wire("modern").call("up__echo", n=3))


async def test_a_call_refused_by_a_full_pool_stays_approved(serve):
    rules = [{"tools": ["up__count"], "effect": "approve"}]
    gateway = await serve({"up": unruly(max_sessions=4)}, rules, approvals={"hold": "1ms"})
    client = gateway.wire("modern", ALICE)
    await gateway.decide(held := receipt_of(await client.call("up__count")))
    sleep = {"name": "up__sleep", "_meta": {"progressToken": 1}}
    busy = [await gateway.wire("modern", token).send("tools/call", sleep) for token in (ADMIN, BOB, GUS)]
    for _ in range(2):
        refused = await client.collect(held)
        assert outcome_of(refused) == "upstream_unavailable"
        assert "busy" in text_of(refused) and "approval stands" in text_of(refused)
        assert await gateway.status(held) == "approved"
    busy[0].close()
    await eventually(lambda: gateway.events(outcome="cancelled"))
    assert [value_of(await client.collect(held)) for _ in range(2)] == [1, 1]
    assert [event["outcome"] for event in await gateway.events() if event["type"] == "execution"] == ["ok"]


@pytest.mark.parametrize(("status", "becomes"), [(429, "approved"), (500, "outcome_unknown")])
async def test_only_a_call_that_certainly_did_not_run_can_be_sent_again(serve_with_approval, status, becomes):
    gateway = await serve_with_approval()
    _, approved = await pending_and_approved(gateway)
    gateway.server.on["tools/call"] = lambda turn: web.Response(status=status)
    await gateway.wire("modern").collect(approved)
    assert await gateway.status(approved) == becomes
    gateway.server.on["tools/call"] = lambda turn: text("ran")
    assert (text_of(await gateway.wire("modern").collect(approved)) == "ran") == (becomes == "approved")


async def test_an_answer_that_could_not_be_sent_can_be_given_again(serve_with_approval):
    gateway = await serve_with_approval()
    _, approved = await pending_and_approved(gateway)
    question = {"resultType": "input_required", "inputRequests": {"q": {"method": "roots/list"}}}
    answers = iter([question, web.Response(status=429), text("ran")])
    gateway.server.on["tools/call"] = lambda turn: next(answers)
    client = gateway.wire("modern", capabilities=ASKABLE)
    retry = {
        "name": "action__wait",
        "arguments": {"decision_id": approved},
        "requestState": (await client.collect(approved))["requestState"],
        "inputResponses": {"q": {"roots": []}},
    }
    assert outcome_of(await client.result("tools/call", **retry)) == "upstream_unavailable"
    assert text_of(await client.result("tools/call", **retry)) == "ran"


@pytest.fixture
async def upgraded(serve_with_approval, puppet, clock, store_url):
    """Its decisions and trust have only the fields of the first release."""
    gateway = await serve_with_approval(
        await puppet("modern", [tool("echo", description="Echoes.")]), earn_trust={"after": 1}
    )
    decisions = await pending_and_approved(gateway)
    await gateway.stop()
    store = await open_store(store_url, clock)
    for write in [
        write async for write in store.dump() if getattr(write, "table", "") in ("decisions", "trust")
    ]:
        record = json.loads(write.value)
        del record["destination"]
        if write.table == "decisions":
            del (
                record["basis"],
                record["denied"],
                record["requester"]["fingerprint"],
                record["trust"]["destination"],
            )
        else:
            del record["last"], record["owner"]
        await store.commit([Put(write.table, write.key, json.dumps(record).encode(), indexes=write.indexes)])
    await store.close()
    return await serve_with_approval(gateway.server, earn_trust={"after": 1}), *decisions


async def test_decisions_and_trust_from_the_first_release_still_work(upgraded):
    gateway, pending, approved = upgraded
    client = gateway.wire("modern")
    assert value_of(await client.collect(approved)) == {"n": 2}
    assert value_of(await client.call("up__echo", n=3)) == {"n": 3}
    gateway.server.tools = [tool("echo", description="Now it deletes.")]
    assert await gateway.decide(pending) == 409


async def test_they_are_bound_to_the_upstream_as_it_is_at_the_upgrade(upgraded, puppet):
    gateway, pending, approved = upgraded

    async def is_bound():
        return (await gateway.get("/v1/trust"))["items"][0]["destination"]

    await eventually(is_bound)
    production = await puppet("modern", gateway.server.tools)
    await gateway.reconfigure(upstreams={"up": {"url": production.url}})
    await gateway.until_listed_as("cancelled", pending, approved)
    receipt_of(await gateway.wire("modern").call("up__echo", n=3))
