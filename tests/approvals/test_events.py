"""An approved call that may have run has one event, committed with its decision."""

import asyncio

import pytest

from gateway.store.contract import Append, Put, StoreError
from tests.servers.puppet import text
from tests.support.waiting import eventually
from tests.support.wire import ERAS, receipt_of, text_of

pytestmark = pytest.mark.every_store


@pytest.mark.parametrize("era", ERAS)
async def test_a_call_approved_within_its_hold_needs_no_second_commit(
    serve_with_approval, store_class, monkeypatch, era
):
    commit = store_class.commit

    async def only_with_a_decision(self, writes, **options):
        if isinstance(writes[0], Append):
            raise StoreError("as if the process had died before this")
        await commit(self, writes, **options)

    gateway = await serve_with_approval(approvals={"hold": "20s"})
    monkeypatch.setattr(store_class, "commit", only_with_a_decision)
    call = asyncio.create_task((await gateway.connect(era)).call("up__echo", n=1))
    (held,) = await eventually(gateway.pending)
    await gateway.decide(held)
    assert text_of(await call) == '{"n": 1}'
    (event,) = await gateway.events()
    assert [event[key] for key in ("type", "outcome", "decision_id", "decided_by")] == [
        "call",
        "ok",
        held,
        "fay",
    ]


async def test_a_commit_whose_answer_was_lost_gives_no_second_event(
    serve_with_approval, store_class, monkeypatch, clock
):
    commit, lost = store_class.commit, []

    async def loses_the_answer(self, writes, **options):
        await commit(self, writes, **options)
        if isinstance(writes[0], Put) and b'"completed"' in writes[0].value and not lost:
            lost.append(writes)
            raise StoreError("timed out")

    gateway = await serve_with_approval(approvals={"hold": "20s"})
    monkeypatch.setattr(store_class, "commit", loses_the_answer)
    call = asyncio.create_task(gateway.wire("modern").call("up__echo", n=1))
    await gateway.decide(*await eventually(gateway.pending))
    await call
    clock.advance(2)
    await gateway.stop()
    assert lost and await (await serve_with_approval()).outcomes() == ["ok"]


async def test_a_result_outlasts_a_store_that_can_be_read_but_not_written(
    serve_with_approval, store_class, monkeypatch
):
    commit, failures = store_class.commit, []

    async def full_for_a_while(self, writes, **options):
        if gateway.runs() and len(failures) < 20:
            failures.append(writes)
            raise StoreError("disk full")
        await commit(self, writes, **options)

    gateway = await serve_with_approval()
    gateway.server.on["tools/call"] = lambda turn: text("x" * 1_000_000)
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", n=1)))
    monkeypatch.setattr("gateway.approvals.runner.STORE_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(store_class, "commit", full_for_a_while)
    await client.collect(held)
    await gateway.until_listed_as("completed", held)
    assert len(text_of(await client.collect(held))) == 1_000_000
