import asyncio

import pytest

from gateway.base.background import Background
from gateway.store.contract import Put
from gateway.store.engines import open_store
from gateway.store.grouped import GroupedChanges


@pytest.mark.every_store
async def test_each_change_of_two_writers_is_made_once_even_if_nobody_waits_for_it(store_url, clock):
    def add_one(values):
        values["a"] = values["b"] = (values["a"] or 0) + 1
        return values["a"]

    store, background = await open_store(store_url, clock), Background()
    writers = [
        GroupedChanges(store, "t", int, lambda key, n, version: Put("t", key, b"%d" % n, version), background)
        for _ in range(2)
    ]
    waited = [writer.apply(["a", "b"], add_one) for _ in range(300) for writer in writers]
    writers[0].apply(["a", "b"], add_one).cancel()
    assert len(set(await asyncio.gather(*waited))) == 600
    await background.finish()
    assert [record.value for record in await store.get_many("t", ["a", "b"])] == [b"601"] * 2
    await store.close()


async def test_a_change_that_writes_nothing_has_seen_what_another_process_wrote(store_url, clock):
    store = await open_store(store_url, clock)
    writer = GroupedChanges(store, "t", int, lambda key, n, old: Put("t", key, b"%d" % n, old), Background())
    await writer.apply(["a"], lambda values: values.update(a=1))
    await store.commit([Put("t", "a", b"7")])
    assert await writer.apply(["a"], lambda values: values["a"]) == 7
    await store.close()
