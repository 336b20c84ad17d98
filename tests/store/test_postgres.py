"""What is particular to PostgreSQL: its locks, its users, its settings and what stands in front of it."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack

import asyncpg
import pytest
import trustme

from gateway.store.contract import ABSENT, Append, Conflict, Put, StoreError
from gateway.store.engines import open_store
from gateway.store.postgres.commits import APPLY, Commit
from gateway.store.postgres.pool import MAX_CONNECTIONS
from tests.support.ports import free_port
from tests.support.postgres import PASSWORD, PostgresServer, pgbouncer
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("store_url", ["postgresql"], indirect=True)


@pytest.fixture
async def connect(store_url, clock):
    async with AsyncExitStack() as stack:

        async def opened(url=store_url):
            stack.push_async_callback((store := await open_store(url, clock)).close)
            return store

        yield opened


@pytest.fixture
async def session(store_url):
    """Another gateway's connection, which a test can stop in the middle of a commit."""
    connection = await asyncpg.connect(store_url, server_settings={"search_path": "mcp_gateway"})
    yield connection
    await connection.close()


@pytest.fixture
def alter_database(shared_postgres):
    yield lambda setting: shared_postgres.sql(f"ALTER DATABASE gateway SET {setting}", database="postgres")
    shared_postgres.sql("ALTER DATABASE gateway RESET ALL", database="postgres")


async def until_waiting(session, count):
    async def are_waiting():
        return await session.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted") >= count

    await eventually(are_waiting)


async def test_a_read_waits_for_an_earlier_append_that_commits_late(connect, session):
    store = await connect()
    async with session.transaction():
        await session.fetch(APPLY, *Commit([Append("log", 1, b"late")], ("slow", 0)).arguments(0))
        await store.commit([Append("log", 2, b"prompt")])
        assert await store.read("another", limit=5) == []
        reading = asyncio.create_task(store.read("log", limit=5))
        await until_waiting(session, 1)
    assert [entry.value for entry in await reading] == [b"late", b"prompt"]


async def test_writers_that_wait_for_a_lock_leave_room_for_all_else(connect, session):
    store = await connect()
    async with session.transaction():
        await session.fetch(APPLY, *Commit([Put("t", "k", b"")]).arguments(0))
        writers = asyncio.gather(*(store.commit([Put("t", f"{n}", b"")]) for n in range(50)))
        await until_waiting(session, 2)
        assert (await store.get("t", "k"), await store.publish("ch", b"")) == (None, False)
        await store.commit([Put("another", "k", b""), Append("log", 1, b"")])
        assert await store.increment("c") == 1
    await writers
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'mcp-gateway'"
    assert await session.fetchval(query) <= MAX_CONNECTIONS


async def test_a_commit_that_gives_up_on_a_lock_is_not_applied_later(connect, session, monkeypatch):
    monkeypatch.setattr("gateway.store.postgres.connecting.LOCK_SECONDS", 0.1)
    store, sessions = (
        await connect(),
        "SELECT pid FROM pg_stat_activity WHERE application_name = 'mcp-gateway'",
    )
    before = {*await session.fetch(sessions)}
    async with session.transaction():
        await session.fetch(APPLY, *Commit([Put("t", "k", b"")]).arguments(0))
        with pytest.raises(StoreError, match="lock timeout"):
            await store.commit([Put("t", "mine", b"")])
    assert await store.get("t", "mine") is None
    assert {*await session.fetch(sessions)} <= before


async def test_writes_that_are_refused_for_overload_have_not_been_sent(connect, session, monkeypatch):
    store = await connect()
    async with session.transaction():
        await session.fetch(APPLY, *Commit([Put("t", "k", b"")]).arguments(0))
        admitted = asyncio.gather(
            *(store.commit([Put("t", f"{n}", b"", indexes={"i": ""})]) for n in range(2))
        )
        await until_waiting(session, 2)
        with monkeypatch.context() as hurried, pytest.raises(StoreError, match="no answer in time"):
            hurried.setattr("gateway.store.postgres.pool.WAIT_SECONDS", 0.1)
            await store.commit([Put("t", "late", b"", indexes={"i": ""})])
    await admitted
    assert await store.count("t", "i") == 2


async def test_a_backup_may_come_back_to_a_run_that_it_has_recorded(connect, session):
    await (await connect()).close()
    for _ in range(2):
        await session.execute("UPDATE state SET started = '2026-01-01'")
        await (await connect()).ping()


async def test_a_trim_that_is_held_up_holds_up_nothing(connect, session):
    store = await connect()
    await store.commit([Append("log", n, b"old") for n in range(1200)])
    async with session.transaction():
        await session.execute("SELECT FROM entries WHERE time = 700 FOR UPDATE")
        trimming = asyncio.create_task(store.trim("log", before=5000))
        await until_waiting(session, 1)
        await store.commit([Append("log", 6000, b"new")])
        assert (await store.read("log", limit=1))[0].time == 500  # the first slice has gone
    await trimming
    assert [entry.value for entry in await store.read("log", limit=9)] == [b"new"]


async def test_a_sweep_frees_what_has_expired(connect, session, clock):
    store = await connect()
    ends = clock.now() + 60
    await store.commit([Put("t", f"{n}", b"", expires=ends, indexes={f"i{n % 3}": ""}) for n in range(1100)])
    await store.increment("c", expires=ends)
    await store.commit([Append("log", 1, b"", ("tag",))])
    clock.advance(61)
    await store.sweep()
    await store.trim("log", before=2)
    for table in ("records", "ranks", "sizes", "counters", "entries", "tags"):
        assert await session.fetchval(f"SELECT count(*) FROM {table}") == 0, table


async def test_a_caller_that_is_cancelled_costs_no_connection(connect, session):
    store = await connect()
    async with session.transaction():
        await session.fetch(APPLY, *Commit([Put("t", "k", b"")]).arguments(0))
        writer = asyncio.create_task(store.commit([Put("t", "mine", b"")]))
        await until_waiting(session, 1)
        writer.cancel()
    await eventually(lambda: store.get("t", "mine"))


async def test_gateways_that_start_together_set_it_up_once(connect):
    stores = await asyncio.gather(*(connect() for _ in range(8)))
    attempts = [store.commit([Put("t", "k", b"", ABSENT)]) for store in stores]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sorted(type(each) is Conflict for each in outcomes) == [False] + [True] * 7


async def test_the_databases_own_defaults_do_not_weaken_a_commit(connect, alter_database):
    for setting in ("default_transaction_isolation = 'repeatable read'", "synchronous_commit = off"):
        alter_database(setting)
    stores = [await connect(), await connect()]
    attempts = [store.commit([Put("t", "k", b"", ABSENT)]) for store in stores * 10]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sorted(type(each) is Conflict for each in outcomes) == [False] + [True] * 19
    assert await stores[0]._pool.read("SHOW synchronous_commit") == [("on",)]


async def test_a_read_only_database_is_not_ready(connect, alter_database, shared_postgres):
    await (store := await connect()).commit([Put("t", "k", b"")])
    await store.close()
    alter_database("default_transaction_read_only = on")
    store = await connect()
    assert await store.get("t", "k")
    with pytest.raises(StoreError, match="read-only"):
        await store.ping()
    shared_postgres.sql("ALTER DATABASE gateway RESET ALL", database="postgres")
    await store.ping()


async def test_a_store_that_is_emptied_under_a_gateway_has_a_new_epoch(connect, session):
    store = await connect()
    await store.commit([Put("t", "k", b"")])
    await session.execute("TRUNCATE records; UPDATE slots SET revision = 0")
    assert (first := await store.epoch()) and await store.epoch() == first
    await session.execute("DROP SCHEMA mcp_gateway CASCADE")
    with pytest.raises(StoreError):
        await store.epoch()
    assert await store.epoch() not in ("", first)


async def test_a_user_needs_only_a_schema_of_its_own(connect, shared_postgres, store_url):
    shared_postgres.sql("DROP ROLE IF EXISTS guest", "CREATE ROLE guest LOGIN")
    url = store_url.replace(f"gateway:{PASSWORD}", "guest")
    with pytest.raises(StoreError, match="may not create the schema mcp_gateway"):
        await connect(url)
    shared_postgres.sql("CREATE SCHEMA mcp_gateway")
    with pytest.raises(StoreError, match="make it that schema's owner"):
        await connect(url)
    shared_postgres.sql("ALTER SCHEMA mcp_gateway OWNER TO guest")
    await (await connect(url)).commit([Put("t", "k", b"")])


async def test_another_user_of_the_database_cannot_learn_a_channels_name(connect, shared_postgres, store_url):
    names = []
    for _ in range(2):
        shared_postgres.empty()
        await (await connect()).close()
        names.append(shared_postgres.sql("SELECT mcp_gateway.channel_name('ch')"))
    assert names[0] != names[1]
    shared_postgres.sql("DROP ROLE IF EXISTS stranger", "CREATE ROLE stranger")
    with pytest.raises(AssertionError, match="permission denied"):
        shared_postgres.sql("SET ROLE stranger", "SELECT mcp_gateway.channel_name('ch')")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (PASSWORD, "wrong-pass-1", "password authentication failed"),
        ("/gateway?", "/absent?", 'database "absent" does not exist'),
        ("?", "?sslmode=nonsense", "an option with a wrong value"),
        ("?", "?sslmode=require", "rejected SSL"),
        ("?", "?sslmode=verify-full&sslrootcert=absent.pem", "such as sslrootcert"),
        ("?", "?colour=blue", 'unrecognized configuration parameter "colour"'),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(connect, store_url, old, new, reason):
    with pytest.raises(StoreError, match=reason) as error:
        await connect(f"{store_url}?".replace(old, new))
    assert "-pass-" not in str(error.value)


async def test_hosts_that_refuse_or_never_answer_are_passed_over(connect, store_url, monkeypatch):
    monkeypatch.setattr("gateway.store.postgres.connecting.CONNECT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        before = f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{free_port()},"
        store = await connect(store_url.replace("@", f"@{before}"))
    await store.commit([Put("t", "k", b"")])
    assert ["failover" in risk for risk in await store.risks()] == [True]
    with pytest.raises(StoreError, match=r"password authentication failed.*; at 127.0.0.1"):
        await connect(
            store_url.replace(PASSWORD, "wrong").removesuffix("/gateway")
            + f",127.0.0.1:{free_port()}/gateway"
        )


async def test_it_works_behind_a_pooler_of_sessions(connect, shared_postgres):
    with pgbouncer(shared_postgres, "session") as url:
        store, other = await connect(url), await connect(url)
        await other.subscribe("ch", (heard := []).append)
        await store.commit([Append("log", 1, b"entry")])
        assert await store.publish("ch", b"message") and await other.read("log", limit=1)
        await eventually(lambda: heard)
        await other.close()

        async def deserted():
            return not await store.publish("ch", b"")

        await eventually(deserted)


async def test_a_pooler_of_transactions_is_refused(connect, shared_postgres):
    with (
        pgbouncer(shared_postgres, "transaction") as url,
        pytest.raises(StoreError, match="pool_mode = session"),
    ):
        await connect(url)


@pytest.mark.slow
async def test_tls_is_verified_and_a_server_that_does_not_sync_is_a_risk(connect, postgres_folder):
    folder, authority = postgres_folder(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key := folder / "tls.pem")
    key.chmod(0o600)
    os.chown(key, folder.stat().st_uid, -1)
    with PostgresServer(
        folder, ssl="on", ssl_cert_file=key, ssl_key_file=key, fsync="off"
    ).running() as server:
        with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
            await connect(f"{server.url}?sslmode=verify-full&sslrootcert={folder}/other.pem")
        store = await connect(f"{server.url}?sslmode=verify-full&sslrootcert={folder}/ca.pem")
        assert ["fsync" in risk for risk in await store.risks()] == [True]
