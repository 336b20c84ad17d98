import asyncio
import json

import pytest

from gateway.base.in_flight import BytesInFlight
from gateway.cluster import relay as relay_module
from gateway.cluster.blobs import PIECE_BYTES
from gateway.cluster.relay import Interrupted, NotDelivered, Relay
from gateway.store.engines import open_store
from tests.support.waiting import eventually

pytestmark = pytest.mark.every_store


@pytest.fixture
async def nodes(store_url, clock, monkeypatch, logs):
    monkeypatch.setattr(relay_module, "BEAT_SECONDS", 0.03)
    stores = [await open_store(store_url, clock) for _ in range(2)]
    limits = [BytesInFlight(256 << 20, 16 << 20, 64 << 20, clock) for _ in stores]
    relays = [Relay(store, in_flight, clock) for store, in_flight in zip(stores, limits, strict=True)]
    for relay, store, in_flight in zip(relays, stores, limits, strict=True):
        relay.in_flight = in_flight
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


@pytest.mark.slow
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


async def test_small_messages_overtake_a_large_answer_and_no_message_is_large(nodes, monkeypatch):
    monkeypatch.setattr(relay_module, "SILENT_BEATS", 1000)
    here, there = nodes
    publish, sizes = there.store.publish, []
    monkeypatch.setattr(there.store, "publish", lambda to, data: sizes.append(len(data)) or publish(to, data))
    large = asyncio.create_task(here.request(there.node, "work", "x" * (20 << 20)))
    await eventually(lambda: max(sizes, default=0) > PIECE_BYTES)
    assert await here.request(there.node, "work", "small") == b'"small"' and not large.done()
    assert len(await large) == (20 << 20) + 2 and max(sizes) < 3 * PIECE_BYTES
    await eventually(lambda: here.in_flight.total == there.in_flight.total == 0)


async def test_a_lost_piece_is_asked_for_again(nodes, monkeypatch):
    monkeypatch.setattr("gateway.cluster.blobs.PIECE_SECONDS", 0.2)
    here, there = nodes
    losing(there.store, monkeypatch, b"Piece")
    assert json.loads(await here.request(there.node, "work", "x" * (1 << 20))) == "x" * (1 << 20)


async def test_large_items_keep_their_place_and_large_notes_arrive(nodes):
    async def stream(sizes, serving):
        for size in sizes:
            serving.emit("x" * size)

    here, there, items, notes = *nodes, [], []
    there.serve("stream", list[int], stream)
    there.on("note", str, notes.append)
    await here.request(there.node, "stream", sizes := [1, 1 << 20, 2, 1 << 19, 3], items.append)
    assert [len(json.loads(item)) for item in items] == sizes
    here.tell("note", "x" * (1 << 20), there.node)
    assert await eventually(lambda: notes) == ["x" * (1 << 20)]
    await eventually(lambda: here.in_flight.total == there.in_flight.total == 0)
