import asyncio
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from gateway.cluster.upgrade import upgrade_store
from gateway.store.contract import Append, StoreError
from gateway.store.sqlite.store import SqliteStore
from tests.store.test_released_formats import RELEASED


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


async def test_a_new_file_is_private(tmp_path, clock):
    await (await SqliteStore.open(tmp_path / "new" / "g.db", clock)).close()
    assert (tmp_path / "new" / "g.db").stat().st_mode & 0o077 == 0


async def test_a_newer_format_is_refused(tmp_path, clock):
    await (await SqliteStore.open(tmp_path / "g.db", clock)).close()
    execute(tmp_path / "g.db", "PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="format 99"):
        await SqliteStore.open(tmp_path / "g.db", clock)


async def test_another_programs_file_is_left_alone(tmp_path, clock):
    execute(tmp_path / "theirs.db", "CREATE TABLE things (a)")
    (tmp_path / "notes.txt").write_text("not a database, though long enough to be taken for one")
    for name, reason in (("theirs.db", "another program"), ("notes.txt", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=reason):
            await SqliteStore.open(tmp_path / name, clock)
        assert (tmp_path / name).read_bytes() == before


async def test_publishers_do_not_take_one_another_for_a_subscriber(tmp_path, clock):
    async with AsyncExitStack() as stack:
        stores = [await SqliteStore.open(tmp_path / "g.db", clock) for _ in range(4)]
        for store in stores:
            stack.push_async_callback(store.close)
        (await stores[0].subscribe("left", print))()
        heard = await asyncio.gather(*(store.publish("left", b"") for _ in range(300) for store in stores))
    assert not any(heard)


async def test_a_library_that_is_too_old_is_refused_at_the_start(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StoreError, match=r"needs 3\.24 or later"):
        await SqliteStore.open(tmp_path / "g.db", clock)


@pytest.mark.parametrize("made_by", ["this release", "the first"])
async def test_the_file_shrinks_when_entries_are_trimmed(tmp_path, clock, made_by):
    path = tmp_path / "g.db"
    if made_by == "the first":
        with closing(sqlite3.connect(path)) as db:
            db.executescript((RELEASED / "store.sql").read_text())
    store = await SqliteStore.open(path, clock)
    await upgrade_store(store)
    await store.commit([Append("log", n, b"x" * 1000) for n in range(10_000)])
    execute(path, "PRAGMA wal_checkpoint")
    assert path.stat().st_size > 10_000_000
    await store.trim("log", before=9_900)
    await store.sweep()
    assert path.stat().st_size < 1_000_000 and len(await store.read("log", limit=200)) == 100
    await store.close()
