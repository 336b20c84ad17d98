import random

import pytest

from gateway.store import table
from gateway.store.contract import Put
from gateway.store.engines import open_store
from gateway.store.table import Table

pytestmark = pytest.mark.every_store


@pytest.mark.parametrize("limit", [1, 7, 500])
async def test_pages_over_several_indexes_are_full_and_have_each_record_once(
    store_url, clock, monkeypatch, limit
):
    monkeypatch.setattr(table, "SLICE", 3)
    chance, store = random.Random(1), await open_store(store_url, clock)
    member = {
        n: [name for name, share in (("a", 0.5), ("b", 0.2), ("c", 0.02)) if chance.random() < share]
        for n in range(200)
    }
    await store.commit(
        [Put("t", str(n), b"%d" % n, indexes=dict.fromkeys(names, f"{n:03}")) for n, names in member.items()]
    )
    pages, cursor = [], None
    while not pages or cursor:
        page, cursor = await Table(store, "t", int).newest(
            list("abcd"), limit, cursor, lambda n: not 20 < n < 180
        )
        pages.append(page)
    await store.close()
    assert [n for page in pages for n in page] == [
        n for n in range(199, -1, -1) if member[n] and not 20 < n < 180
    ]
    assert {len(page) for page in pages[:-1]} <= {limit}
