import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from gateway.base.background import Background
from gateway.store.engines import open_store
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.sessions.leases import SessionLeases

KEY = SessionKey("legacy", b"", "alice")


@pytest.fixture
async def store(store_url, clock):
    yield (store := await open_store(store_url, clock))
    await store.close()


def leases_of(node, store, clock):
    context = SimpleNamespace(
        topic="up",
        settings=SimpleNamespace(url=""),
        clock=clock,
        background=Background(),
        on_close=ExitStack(),
    )
    relay = SimpleNamespace(node=node, peers={"a", "b"}, on=lambda *_: tuple, tell=lambda *_: None)
    return SessionLeases(context, 60, store, relay, lambda *_: None, lambda _: None)


async def test_a_read_that_news_has_overtaken_is_not_remembered(store, clock):
    has_read, may_answer = asyncio.Event(), asyncio.Event()

    async def slow_get(table, key):
        found = await store.get(table, key)
        has_read.set()
        await may_answer.wait()
        return found

    looking = leases_of("a", SimpleNamespace(get=slow_get), clock)
    look_up = asyncio.create_task(looking.look_up(KEY))
    await has_read.wait()
    await leases_of("b", store, clock).holder(KEY)
    looking.forget(KEY)
    may_answer.set()
    assert (await look_up).node == looking.known(KEY).node == "b"
