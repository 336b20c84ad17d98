import asyncio
import json

import pytest

from gateway.base.in_flight import BytesInFlight
from gateway.cluster import relay as relay_module
from gateway.cluster.relay import Interrupted, NotDelivered, Relay
from gateway.store.engines import open_store
from tests.support.waiting import eventually

pytestmark = pytest.mark.every_store


@pytest.fixture
async def nodes(store_url, clock, monkeypatch, logs):
    monkeypatch.setattr(relay_module, "BEAT_SECONDS", 0.03)
    stores = [await open_store(store_url, clock) for _ in range(2)]
    relays = [Relay(store, BytesInFlight(256 << 20, 16 << 20, 64 << 20, clock), clock) for store in stores]
    for relay, store in zip(relays, stores, strict=True):
        relay.store, relay.started, relay.cancelled = store, [], []

        async def work(value, serving, relay=relay):
            relay.started.append(value)
            serving.emit("started")
            try:
                return await asyncio.Future() if value == "hang" else value
            except asyncio.CancelledError:
                relay.cancelled.append(value)
                raise

        relay.serve("work", str, work)
        await relay.join()
    await eventually(lambda: all(relay.peers for relay in relays))
    yield relays
    for relay in relays:
        await relay.close()
        await relay.store.close()


def losing(store, monkeypatch, word):
    """Make the store lose, without saying so, what it is asked to publish if that holds `word`."""
    publish, lost = store.publish, []

    async def lossy(channel, message):
        if word in message and not lost:
            lost.append(message)
            return True
        return await publish(channel, message)

    monkeypatch.setattr(store, "publish", lossy)


@pytest.mark.parametrize("size", [10, 40 << 20])
async def test_a_request_of_any_size_streams_and_answers(nodes, monkeypatch, size):
    monkeypatch.setattr(relay_module, "SILENT_BEATS", 1000)
    here, there, items = *nodes, []
    assert json.loads(await here.request(there.node, "work", "x" * size, items.append)) == "x" * size
    assert items == [b'"started"']


async def test_cancelling_reaches_the_other_node(nodes):
    here, there = nodes
    request = asyncio.create_task(here.request(there.node, "work", "hang"))
    await eventually(lambda: there.started)
    request.cancel()
    await eventually(lambda: there.cancelled)


async def test_a_lost_request_is_known_not_to_have_run(nodes, monkeypatch):
    here, there = nodes
    losing(here.store, monkeypatch, b"Begin")
    with pytest.raises(NotDelivered):
        await here.request(there.node, "work", "a")
    assert there.started == []


async def test_a_lost_answer_is_known_to_have_run_perhaps(nodes, monkeypatch):
    here, there = nodes
    losing(there.store, monkeypatch, b"End")
    with pytest.raises(Interrupted):
        await here.request(there.node, "work", "a")


async def test_a_lost_cancellation_is_made_up_for(nodes, monkeypatch):
    here, there = nodes
    request = asyncio.create_task(here.request(there.node, "work", "hang"))
    await eventually(lambda: there.started)
    losing(here.store, monkeypatch, b"Cancel")
    request.cancel()
    await eventually(lambda: there.cancelled)


async def test_a_request_that_was_given_up_on_does_not_run_when_it_arrives_after_all(nodes, monkeypatch):
    here, there = nodes
    publish, delayed = here.store.publish, []

    async def delaying(channel, message):
        return (
            delayed.append((channel, message)) or True
            if b"Begin" in message
            else await publish(channel, message)
        )

    monkeypatch.setattr(here.store, "publish", delaying)
    with pytest.raises(NotDelivered):
        await here.request(there.node, "work", "late")
    monkeypatch.setattr(here.store, "publish", publish)
    await publish(*delayed[0])
    await here.request(there.node, "work", "next")
    assert there.started == ["next"]


async def test_a_node_that_falls_silent_is_given_up_on_and_taken_back(nodes, monkeypatch):
    here, there = nodes
    request = asyncio.create_task(here.request(there.node, "work", "hang"))
    await eventually(lambda: there.started)
    publish = there.store.publish
    monkeypatch.setattr(there.store, "publish", lambda channel, message: asyncio.sleep(0, True))
    with pytest.raises(Interrupted):
        await request
    assert not await here.is_alive(there.node)
    monkeypatch.setattr(there.store, "publish", publish)
    await eventually(lambda: here.is_alive(there.node))


async def test_a_node_that_leaves_finishes_what_it_has_and_takes_no_more(nodes):
    here, there = nodes
    request = asyncio.create_task(here.request(there.node, "work", "hang"))
    await eventually(lambda: there.started)
    there.leave()
    with pytest.raises(NotDelivered):
        await here.request(there.node, "work", "a")
    assert not request.done() and not here.peers
    request.cancel()
