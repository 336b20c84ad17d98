"""A gateway on a PostgreSQL that crashes, freezes or fails over."""

import asyncio
import itertools
import os
import signal
from contextlib import ExitStack, suppress

import pytest

from gateway.store.contract import Put, StoreError
from gateway.store.engines import open_store
from gateway.store.postgres.pool import MAX_WRITERS
from tests.support.postgres import PostgresServer
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, receipt_of, text_of

# Each test brings its own servers.
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)]

RULES = [{"tools": ["up__echo"], "when": "has(args.held)", "effect": "approve"}]
LOST_WRITES = "THE STORE HAS LOST WRITES: it came back older than it was"


@pytest.fixture
def running(postgres_folder):
    with ExitStack() as stack:
        yield lambda server: asyncio.to_thread(stack.enter_context, server.running())


@pytest.fixture
def start(running, postgres_folder):
    async def started(**options):
        return await running(await asyncio.to_thread(PostgresServer, postgres_folder(), **options))

    return started


@pytest.fixture
def serve_on(running, serve, puppet):
    """It asks for `running` first, so that a gateway stops before its store does."""

    async def started(*servers):
        up, hosts = await puppet("modern"), ",".join(f"127.0.0.1:{server.port}" for server in servers)
        url = servers[0].url.replace(f"127.0.0.1:{servers[0].port}", hosts)
        gateway = await serve({"up": up}, RULES, store=url, approvals={"hold": "1ms"})
        gateway.runs = lambda: [turn.params["arguments"] for turn in up.seen("tools/call")]
        return gateway

    return started


async def until_status(gateway, status):
    async def has_it():
        return (await gateway.rest("GET", "/ready"))[0] == status

    await eventually(has_it)


async def cut_off(standby, primary):
    """It has everything until now, and gets nothing more."""
    written = primary.sql("SELECT pg_current_wal_lsn()")
    await eventually(lambda: standby.sql(f"SELECT pg_last_wal_replay_lsn() >= '{written}'") == "t")
    standby.sql("ALTER SYSTEM SET primary_conninfo = ''", "SELECT pg_reload_conf()")
    await eventually(lambda: primary.sql("SELECT count(*) FROM pg_stat_replication") == "0")


def warnings_in(logs):
    return [line["event"] for line in logs if line["event"] in (LOST_WRITES, "the store may lose data")]


async def test_a_crash_loses_nothing_and_voids_nothing(start, running, serve_on, logs):
    gateway = await serve_on(server := await start())
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", held=1)))
    await client.call("up__echo", n="before")
    server.kill()
    await until_status(gateway, 503)
    await client.call("up__echo", n="during")
    await running(server)
    await until_status(gateway, 200)
    assert text_of(await client.collect(held)) == '{"held": 1}'
    recorded = [event["arguments"].get("n") for event in await gateway.events()]
    assert ([n for n in recorded if n], warnings_in(logs)) == (["before", "during"], [])


async def test_a_failover_to_a_synchronous_standby_loses_nothing(start, serve_on, logs):
    old = await start()
    new = await start(standby_of=old)
    old.sql("ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
    await eventually(lambda: old.sql("SELECT sync_state FROM pg_stat_replication") == "sync")
    gateway = await serve_on(new, old)
    client = gateway.wire("modern")
    ran, waits = [receipt_of(await client.call("up__echo", held=n)) for n in range(2)]
    for decision in (ran, waits):
        await gateway.decide(decision)
    await client.collect(ran)
    old.kill()
    await until_status(gateway, 503)
    await asyncio.to_thread(new.promote)
    await until_status(gateway, 200)
    assert [text_of(await client.collect(each)) for each in (ran, waits)] == ['{"held": 0}', '{"held": 1}']
    assert (gateway.runs(), warnings_in(logs)) == ([{"held": 0}, {"held": 1}], [])


async def test_after_a_failover_that_loses_writes_nothing_runs_twice(start, serve_on, logs):
    old = await start()
    new = await start(standby_of=old)
    gateway = await serve_on(old, new)
    client, key = gateway.wire("modern"), await gateway.mint(principal="carol")
    await gateway.decide(held := receipt_of(await client.call("up__echo", held=1)))
    await cut_off(new, old)
    await client.collect(held)
    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    old.kill()
    await asyncio.to_thread(new.promote)
    await until_status(gateway, 200)

    assert outcome_of(await client.collect(held)) == "outcome_unknown"
    assert (await gateway.rest("GET", "/v1/whoami", key["key"]))[0] == 401
    assert gateway.runs() == [{"held": 1}]
    await eventually(lambda: warnings_in(logs) == ["the store may lose data", LOST_WRITES])


@pytest.mark.usefixtures("store_url")
async def test_a_witness_notices_a_loss_that_later_writes_have_made_up_for(start, clock):
    old = await start()
    new = await start(standby_of=old)
    url = old.url.replace(f":{old.port}/", f":{old.port},127.0.0.1:{new.port}/")
    writer, witness = [await open_store(url, clock) for _ in range(2)]
    await cut_off(new, old)
    await writer.commit([Put("t", "k", b"lost")])
    await writer.close()
    assert await witness.epoch() == ""
    old.kill()
    await asyncio.to_thread(new.promote)
    newcomer = await open_store(url, clock)
    for _ in range(5):
        await newcomer.commit([Put("t", "k", b"later")])
    assert await newcomer.epoch() == ""
    assert "" != await witness.epoch() == await newcomer.epoch()
    for store in (witness, newcomer):
        await store.close()


@pytest.mark.usefixtures("store_url")
async def test_a_primary_that_stops_answering_is_left_for_its_successor(start, clock, monkeypatch):
    for name in ("pool.WAIT", "bus.WAIT"):
        monkeypatch.setattr(f"gateway.store.postgres.{name}_SECONDS", 4)
    monkeypatch.setattr("gateway.store.postgres.connecting.CONNECT_SECONDS", 2)
    old = await start()
    new = await start(standby_of=old)
    store = await open_store(old.url.replace(f":{old.port}/", f":{old.port},127.0.0.1:{new.port}/"), clock)
    await store.subscribe("ch", (heard := []).append)
    await asyncio.gather(*(store.get("t", "k") for _ in range(20)))
    await cut_off(new, old)
    for pid in (old.process.pid, *old.children()):
        os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.to_thread(new.promote)

        async def is_heard():
            with suppress(StoreError):
                return await store.publish("ch", b"again")

        await eventually(is_heard)
        await eventually(lambda: heard)
        await asyncio.gather(*(store.get("t", "k") for _ in range(20)))
        assert await store.epoch() == ""
    finally:
        old.kill()
        await store.close()


@pytest.mark.usefixtures("store_url")
async def test_writes_that_wait_for_a_missing_standby_take_no_more_connections(start, clock, monkeypatch):
    def configure(setting):
        server.sql(f"ALTER SYSTEM SET {setting}", "SELECT pg_reload_conf()")

    async def is_ready():
        with suppress(StoreError):
            return await store.ping() is None

    async def is_held_up():
        await asyncio.gather(
            *(store.increment(f"c{next(numbers)}") for _ in range(5)), return_exceptions=True
        )
        return not await is_ready()

    server, numbers = await start(), itertools.count()
    store = await open_store(server.url, clock)
    await asyncio.gather(*(store.get("t", "k") for _ in range(50)))
    monkeypatch.setattr("gateway.store.postgres.pool.WAIT_SECONDS", 1.5)
    configure("synchronous_commit = off")  # which must not reach the connections that are open
    configure("synchronous_standby_names = 'absent'")
    await eventually(is_held_up)
    assert [await is_held_up() for _ in range(2)] == [True, True]
    assert (
        int(server.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")) == MAX_WRITERS
    )
    configure("synchronous_standby_names = ''")
    await eventually(is_ready)
    await store.close()
