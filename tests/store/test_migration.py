"""Two sample migrations, neither of which gives the right result if it is applied twice or out of turn."""

import asyncio
import io
import itertools
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest
from msgspec.structs import replace

from gateway.cluster.relay import Relay
from gateway.cluster.upgrade import upgrade_store
from gateway.settings.document import ConfigError
from gateway.store import formats, migration
from gateway.store.backup import export_store, import_store
from gateway.store.contract import ABSENT, Put, Schedule, StoreError
from gateway.store.engines import open_store
from gateway.store.sqlite import schema as sqlite_schema

pytestmark = pytest.mark.every_store

COUNT = 23


def doubled(record):
    if record.key == "obsolete":
        return []
    return [replace(record, value=record.value * 2), Schedule("follow-ups", record.key, 1.0)]


def moved(record):
    return [replace(record, table="later", value=record.value + b"!")]


@pytest.fixture
async def connect(store_url, clock):
    async with AsyncExitStack() as stack:

        async def connect(url=store_url):
            store = await open_store(url, clock)
            stack.push_async_callback(store.close)
            return store

        yield connect


@pytest.fixture
async def old(connect, clock):
    store, expires = await connect(), clock.now() + 1000
    records = [Put("things", f"k{n}", b"%d" % n, None, expires, {"all": f"{n:02}"}) for n in range(COUNT)]
    await store.commit([*records, Put("things", "obsolete", b""), Put("others", "k0", b"as it was")])
    return store


@pytest.fixture
def release(monkeypatch):
    """Call it to become the release that has both migrations. It returns that release's format."""

    def release():
        first = formats.latest_format() + 1
        monkeypatch.setattr(migration, "GROUP_RECORDS", 5)
        monkeypatch.setitem(formats.MIGRATIONS, first, {"things": doubled})
        monkeypatch.setitem(formats.MIGRATIONS, first + 1, {"things": moved})
        monkeypatch.setitem(sqlite_schema.LAYOUT_CHANGES, first, ("CREATE TABLE added (a)",))
        return first + 1

    return release


async def assert_migrated(store):
    found = (await store.scan("later", "all", limit=100)).records
    assert [(each.key, each.value) for each in found] == [(f"k{n}", b"%d%d!" % (n, n)) for n in range(COUNT)]
    assert all(each.expires for each in found) and (await store.get("others", "k0")).value == b"as it was"
    assert not [record async for record in store.records("things")]
    assert len(await store.claim("follow-ups", lease=0, limit=100)) == COUNT
    assert await store.format() == formats.latest_format()


def cut_short(store, monkeypatch, after):
    """As if its process died, just after that many commits."""
    commit, commits = store.commit, itertools.count(1)

    async def dying(writes):
        await commit(writes)
        if next(commits) == after:
            raise StoreError("cut short")

    monkeypatch.setattr(store, "commit", dying)


def test_migrations_are_numbered_without_a_gap():
    assert list(formats.MIGRATIONS) == list(range(2, formats.latest_format() + 1))


async def test_they_run_in_order_and_once(old, release):
    release()
    assert [await upgrade_store(old), await upgrade_store(old)] == [True, False]
    await assert_migrated(old)


async def test_a_new_store_needs_none(connect, release):
    number, store = release(), await connect()
    await store.commit([Put("things", "k", b"new")])
    assert (await upgrade_store(store), await store.format()) == (False, number)
    assert (await store.get("things", "k")).value == b"new"


async def test_one_that_dies_after_every_commit_gets_there_all_the_same(old, connect, release, monkeypatch):
    release()
    for deaths in range(100):
        cut_short(store := await connect(), monkeypatch, after=2 if deaths else 1)
        try:
            await upgrade_store(store)
            break
        except StoreError as error:
            assert str(error) == "cut short"
    assert 5 < deaths < 99
    await assert_migrated(old)


async def test_replicas_may_start_at_once(old, connect, release):
    release()
    await asyncio.gather(*map(upgrade_store, [await connect() for _ in range(5)]))
    await assert_migrated(old)


async def test_a_slow_replica_leaves_alone_what_a_finished_one_has_written(
    old, connect, release, monkeypatch
):
    release()
    slow = await connect()
    records = slow.records

    async def overtaken(table):
        await upgrade_store(old)
        await old.commit([Put("things", "fresh", b"new")])
        async for record in records(table):
            yield record

    monkeypatch.setattr(slow, "records", overtaken)
    await upgrade_store(slow)
    assert (await old.get("things", "fresh")).value == b"new"


async def test_the_earlier_release_is_kept_out_from_the_first_rewrite(old, connect, release, monkeypatch):
    number = release()
    cut_short(old, monkeypatch, after=2)
    with pytest.raises(StoreError, match="cut short"):
        await upgrade_store(old)
    monkeypatch.undo()
    with pytest.raises(StoreError, match=f"format {number - 1}.*upgrade the gateway"):
        await connect()


async def test_a_store_that_a_gateway_serves_from_is_not_migrated_under_it(old, serve, release):
    before, earlier = await old.format(), await serve()
    release()
    with pytest.raises(StoreError, match="stop the gateways of the earlier release"):
        await serve()
    assert (await old.format(), (await old.get("things", "k1")).value) == (before, b"1")
    await earlier.stop()
    await serve()
    await assert_migrated(old)


async def test_a_start_that_fails_on_a_policy_file_has_not_migrated(old, serve, release):
    before = await old.format()
    release()
    with pytest.raises(ConfigError, match="nonsense"):
        await serve({}, [{"tools": ["a"], "effect": "nonsense"}])
    assert await old.format() == before


async def test_an_export_is_migrated_after_its_import(old, connect, release, tmp_path):
    release()
    await export_store(old, file := io.BytesIO(), lambda _: None)
    new = await connect(f"sqlite:///{tmp_path}/new.db")
    await import_store(new, file, lambda _: None)
    assert await upgrade_store(new)
    await assert_migrated(new)


async def test_no_export_is_made_of_a_store_that_is_half_migrated(old, release, monkeypatch):
    release()
    cut_short(old, monkeypatch, after=3)
    with pytest.raises(StoreError, match="cut short"):
        await upgrade_store(old)
    with pytest.raises(StoreError, match="migration has not finished"):
        await export_store(old, io.BytesIO(), lambda _: None)


async def test_an_export_fails_if_a_migration_overtakes_it(old, connect, release, monkeypatch):
    release()
    dump, other = old.dump, await connect()

    async def overtaken():
        async for write in dump():
            yield write
            await upgrade_store(other)

    monkeypatch.setattr(old, "dump", overtaken)
    with pytest.raises(StoreError, match="migration began during the export"):
        await export_store(old, io.BytesIO(), lambda _: None)


async def test_an_import_raises_the_format_of_an_empty_store_from_an_earlier_release(
    connect, release, tmp_path
):
    empty, number = await connect(), release()
    await export_store(await connect(f"sqlite:///{tmp_path}/new.db"), file := io.BytesIO(), lambda _: None)
    await import_store(empty, file, lambda _: None)
    assert (await upgrade_store(empty), await empty.format()) == (False, number)


@pytest.mark.parametrize(
    ("change", "cause"), [({"key": "k1"}, "would overwrite"), ({"expect": ABSENT}, "might never finish")]
)
async def test_a_rewrite_that_is_not_safe_is_refused(old, release, change, cause):
    formats.MIGRATIONS[release() - 1]["things"] = lambda record: [replace(record, **change)]
    with pytest.raises(StoreError, match=cause):
        await upgrade_store(old)
    assert len([record async for record in old.records("things")]) == COUNT + 1


async def test_a_gateway_that_shows_itself_just_as_the_format_is_raised_stops_the_migration(old, release):
    before = await old.format()
    release()

    async def is_in_use():
        return await old.format() > before

    with pytest.raises(StoreError, match="stop the gateways"):
        await migration.migrate(old, is_in_use)
    assert (await old.get("things", "k1")).value == b"1"


async def test_a_gateway_that_had_not_shown_itself_by_then_does_not_start(old, serve, monkeypatch):
    join = Relay.join

    async def overtaken(relay):
        await old.raise_format(formats.latest_format() + 1)
        await join(relay)

    monkeypatch.setattr(Relay, "join", overtaken)
    with pytest.raises(StoreError, match="upgrade the gateway"):
        await serve()


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_sqlites_layout_is_the_same_whether_migrated_or_new(old, connect, release, tmp_path):
    def layout(name):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            return dict(db.execute("SELECT name, sql FROM sqlite_master"))

    release()
    await upgrade_store(old)
    await connect(f"sqlite:///{tmp_path}/new.db")
    assert layout("gateway.db") == layout("new.db") and "added" in layout("new.db")
