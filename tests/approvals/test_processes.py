"""Approvals across real processes, and their deaths."""

import asyncio

import pytest

from tests.servers.puppet import text
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, outcome_of, receipt_of, text_of

RULES = [{"tools": ["up__*"], "effect": "approve"}]


@pytest.mark.every_store
async def test_fifty_waits_and_retries_on_two_replicas_run_the_call_once(replicas, puppet):
    upstream = await puppet("modern")
    cluster = await replicas({"up": {"url": upstream.url}}, rules=RULES, approvals={"hold": "1h"})
    client = cluster.wire("modern")
    calls = [asyncio.ensure_future(client.call("up__echo", n=1)) for _ in range(25)]
    (held,) = await eventually(cluster.pending)
    calls += [asyncio.ensure_future(client.collect(held)) for _ in range(25)]
    assert await cluster.decide(held) == 200
    assert {text_of(result) for result in await asyncio.gather(*calls)} == {'{"n": 1}'}
    assert len(upstream.seen("tools/call")) == len((await cluster.get("/v1/decisions"))["items"]) == 1


@pytest.mark.slow
async def test_kill_9_in_each_state_loses_no_decision_and_reruns_nothing(replicas, puppet):
    upstream = await puppet("modern")

    def behave(turn):
        state = turn.params["arguments"]["state"]
        if state == "awaiting_input" and "requestState" not in turn.params:
            return {
                "resultType": "input_required",
                "inputRequests": {"q": {"method": "roots/list"}},
                "requestState": "s",
            }
        return asyncio.Future() if state == "running" else text(state)

    def runs():
        return [
            turn.params["arguments"]["state"]
            for turn in upstream.seen("tools/call")
            if "requestState" not in turn.params
        ]

    upstream.on["tools/call"] = behave
    gateway = await replicas({"up": {"url": upstream.url}}, 1, RULES, approvals={"hold": "1ms"})
    client = gateway.wire("modern", capabilities=ASKABLE)
    states = ["pending_approval", "approved", "running", "awaiting_input", "completed", "denied"]
    held = {state: receipt_of(await client.call("up__echo", state=state)) for state in states}
    for state in states[1:]:
        await gateway.decide(held[state], "deny" if state == "denied" else "approve")
    await client.collect(held["completed"]), await client.collect(held["awaiting_input"])
    stuck = asyncio.ensure_future(client.collect(held["running"]))
    await eventually(lambda: "running" in runs())
    assert [await gateway.status(held[state]) for state in states] == states

    gateway.processes[0].process.kill()
    await asyncio.gather(stuck, asyncio.to_thread(gateway.processes[0].process.wait), return_exceptions=True)
    await gateway.restart(gateway.processes[0])

    async def is_lost():
        return await gateway.status(held["running"]) == "outcome_unknown"

    await eventually(is_lost)
    assert outcome_of(await client.call("up__echo", state="running")) == "outcome_unknown"
    assert outcome_of(await client.collect(held["denied"])) == "denied"
    await gateway.decide(held["pending_approval"])
    for state in ("pending_approval", "approved", "awaiting_input", "completed"):
        wait = {"name": "action__wait", "arguments": {"decision_id": held[state]}}
        assert (
            text_of((await client.converse("tools/call", wait, lambda _: {"roots": []}))["result"]) == state
        )
    assert sorted(runs()) == sorted(states[:-1])
    assert sum(event["type"] == "execution" for event in await gateway.events()) == 5
