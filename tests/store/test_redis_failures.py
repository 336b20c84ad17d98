"""A gateway on a Redis that loses writes, fails over, fills up or refuses a size."""

import asyncio
from contextlib import ExitStack

import pytest
import redis

from gateway.audit.log import AuditLog
from gateway.auth.access import BadCredential
from gateway.auth.directory import Directory
from gateway.auth.keys import digest
from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.store.contract import Append, StoreError
from gateway.store.engines import open_store
from tests.servers.puppet import text
from tests.support.connections import by_token, paste, status_of
from tests.support.forwarding import forwarding
from tests.support.harness import ALICE, FAY
from tests.support.oauth import OAUTH, signed_in_client, status_with
from tests.support.ports import free_port
from tests.support.processes import RedisServer, sentinel
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, receipt_of, text_of

pytestmark = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)  # each test brings its own Redis

RULES = [{"tools": ["up__echo"], "when": "has(args.held)", "effect": "approve", "earn_trust": {"after": 2}}]
LOST_WRITES = "THE STORE HAS LOST WRITES: it came back older than it was"


@pytest.fixture
def running():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def start_redis(tmp_path_factory, running):
    def start(*options):
        return running(
            RedisServer(tmp_path_factory.mktemp("redis"), "--repl-diskless-sync-delay", 0, *options).running()
        )

    return start


@pytest.fixture
def serve_on(running, serve, puppet):
    """It asks for `running` first, so that a gateway stops before its Redis does."""

    async def start(url, **config):
        up = await puppet("modern")
        gateway = await serve({"up": up}, RULES, store=url, **{"approvals": {"hold": "1ms"}} | config)
        gateway.up, gateway.runs = up, lambda: [turn.params["arguments"] for turn in up.seen("tools/call")]
        return gateway

    return start


async def replica_of(primary, start_redis):
    replica = start_redis("--replicaof", "127.0.0.1", primary.port)
    await eventually(lambda: replica.command("INFO")["master_link_status"] == "up")
    return replica


async def until_ready(gateway):
    async def is_ready():
        return (await gateway.rest("GET", "/ready"))[0] == 200

    await eventually(is_ready)


async def test_after_a_restart_from_a_snapshot_nothing_runs_twice_and_a_revoked_key_stays_so(
    start_redis, running, serve_on, logs
):
    server = start_redis()
    gateway = await serve_on(server.url)
    client, key = gateway.wire("modern"), await gateway.mint(principal="carol")
    collected, trusted, denied = [receipt_of(await client.call("up__echo", held=n)) for n in range(3)]
    for decision in (collected, trusted):
        await gateway.decide(decision)
    server.command("SAVE")
    await client.collect(collected)
    await gateway.decide(denied, "deny")
    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    server.process.kill()
    server.process.wait()
    running(server.running())  # with the event loop held, so the next requests are the first to find out

    assert outcome_of(await client.collect(collected)) == "outcome_unknown"
    assert (await gateway.rest("GET", "/v1/whoami", key["key"]))[0] == 401
    assert await gateway.decide(denied) == 409
    await gateway.until_listed_as("outcome_unknown", collected, trusted, denied)
    executions = [event["decision_id"] for event in await gateway.events() if event["type"] == "execution"]
    assert sorted(executions) == sorted([collected, trusted, denied])
    await eventually(lambda: not server.command("EXISTS", f"mcp-gateway:record\0keys\0{key['id']}"))
    assert [line["log_level"] for line in logs if line["event"] == LOST_WRITES] == ["error"]

    await gateway.decide(afresh := receipt_of(await client.call("up__echo", held=9)))  # trust is gone too
    await client.collect(afresh)
    assert gateway.runs() == [{"held": 0}, {"held": 9}]


async def test_after_a_restart_from_a_snapshot_a_person_stays_disabled_and_a_grant_revoked(
    start_redis, running, serve_on, visit
):
    server = start_redis()
    gateway = await serve_on(server.url, auth=OAUTH)
    client = await signed_in_client(gateway, await visit(gateway, FAY))
    server.command("SAVE")
    await client.post("revoke", token=client.token)
    await gateway.rest("POST", "/v1/people/alice/disable")
    server.process.kill()
    server.process.wait()
    await asyncio.to_thread(running, server.running())

    async def are_restored():
        status, body = await gateway.rest("GET", "/v1/audit?actor=gateway")
        return status == 200 and {"person.disabled", "grant.revoked"} <= {
            each["action"] for each in body["items"]
        }

    await eventually(are_restored)
    fresh = await serve_on(server.url, auth=OAUTH)
    assert [await status_with(fresh, token) for token in (ALICE, client.token, FAY)] == [401, 401, 200]


async def test_after_a_restart_from_a_snapshot_a_connection_stays_removed(
    start_redis, running, serve, puppet
):
    server, upstreams = start_redis(), {"up": by_token(await puppet("modern"))}
    gateway = await serve(upstreams, store=server.url)
    await paste(gateway, ALICE, "abc")
    server.command("SAVE")
    await gateway.rest("DELETE", "/v1/connections/up", ALICE)
    server.process.kill()
    server.process.wait()
    await asyncio.to_thread(running, server.running())

    async def is_removed_again():
        status, body = await gateway.rest("GET", "/v1/audit?actor=gateway&action=connection.deleted")
        return status == 200 and body["items"]

    await eventually(is_removed_again)
    assert await status_of(await serve(upstreams, store=server.url)) == "not_connected"


async def test_a_restart_that_loses_nothing_voids_nothing(start_redis, running, serve_on, logs):
    server = start_redis("--appendonly", "yes", "--appendfsync", "always")
    gateway = await serve_on(server.url)
    await gateway.decide(held := receipt_of(await gateway.wire("modern").call("up__echo", held=1)))
    server.process.kill()
    server.process.wait()
    running(server.running())
    await until_ready(gateway)
    assert text_of(await gateway.wire("modern").collect(held)) == '{"held": 1}'
    assert not [line for line in logs if line["event"] in (LOST_WRITES, "the store may lose data")]


async def test_a_failover_behind_one_address_to_a_replica_that_lags(start_redis, serve_on, clock):
    old = start_redis()
    new = await replica_of(old, start_redis)
    async with forwarding(old.port) as address:
        gateway = await serve_on(f"redis://127.0.0.1:{address.port}")
        client = gateway.wire("modern")
        await gateway.decide(held := receipt_of(await client.call("up__echo", held=1)))
        await eventually(
            lambda: new.command("GET", "mcp-gateway:revision") == old.command("GET", "mcp-gateway:revision")
        )
        new.command("REPLICAOF", "NO", "ONE")
        await client.collect(held)
        address.target = new.port
        old.command("REPLICAOF", "127.0.0.1", free_port())  # demoted, with its connections still open
        await until_ready(gateway)

        assert outcome_of(await client.collect(held)) == "outcome_unknown"
        assert gateway.runs() == [{"held": 1}]
        await eventually(lambda: len(new.command("PUBSUB CHANNELS")) >= 3)
        await gateway.stop()


async def test_sentinels_lead_to_the_primary_and_to_its_successor(
    start_redis, running, serve_on, tmp_path, clock, logs
):
    old = start_redis()
    new = await replica_of(old, start_redis)
    port = running(sentinel(tmp_path, old, "requirepass for-the-sentinels"))
    place = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}"
    for wrong in ("main", "other?sentinel_password=for-the-sentinels"):
        with pytest.raises(StoreError, match="no Sentinel knows") as error:
            await open_store(f"{place}/{wrong}", clock)
        assert "for-the-sentinels" not in str(error.value)
    gateway = await serve_on(f"{place}/main/3?sentinel_password=for-the-sentinels")
    assert any("failover" in line.get("reason", "") for line in logs)
    await gateway.wire("modern").call("up__echo", n=1)
    await eventually(lambda: "db3" in new.command("INFO"))

    def fail_over():
        with redis.Redis(port=port, password="for-the-sentinels") as client:
            try:
                return client.execute_command("SENTINEL", "FAILOVER", "main")
            except redis.ResponseError:  # it has not met the replica yet
                return False

    await eventually(fail_over)
    await eventually(lambda: any(line["event"] == "Redis has a new primary" for line in logs))
    old.process.kill()
    await gateway.wire("modern").call("up__echo", n=2)
    assert [event["arguments"]["n"] for event in await gateway.events()] == [1, 2]


async def test_a_gateway_starts_on_a_full_redis_and_makes_room(start_redis, serve_on, clock, provider):
    server = start_redis()
    first = await serve_on(server.url)
    key = await first.mint(principal="carol")
    await first.wire("modern").call("up__echo", text="x" * 1000)
    await first.stop()
    store = await open_store(server.url, clock)
    (event,) = await store.read("activity", limit=1)
    await store.commit([Append("activity", event.time, event.value)] * 5000)
    await store.close()
    server.command("CONFIG", "SET", "maxmemory", server.command("INFO")["used_memory"] - 4_000_000)

    full = await serve_on(server.url, auth=OAUTH | {"jwt": [provider.settings()]})
    assert await status_with(full, provider.jwt()) == 200
    assert (await full.rest("GET", "/ready"))[0] == 503
    assert (await full.rest("DELETE", f"/v1/keys/{key['id']}"))[0] == 204
    assert (await full.rest("POST", "/v1/people/carol/disable"))[0] == 200
    assert len(await full.events(limit=3)) == 3
    await full.stop()
    clock.advance(7200)
    await until_ready(await serve_on(server.url, activity={"retention": "1h"}))


async def test_what_redis_refuses_for_its_size_blocks_nothing(start_redis, serve_on, monkeypatch):
    monkeypatch.setattr("gateway.approvals.runner.STORE_RETRY_SECONDS", 0.01)
    server = start_redis("--proto-max-bulk-len", "1mb")
    gateway = await serve_on(server.url, activity={"arguments": "full"})
    client = gateway.wire("modern", ALICE)
    await asyncio.gather(*(client.call("up__echo", text="x" * size) for size in (2_000_000, 1, 700_000)))
    kept = sorted(str(event["arguments"])[:16] for event in await gateway.events())
    assert kept == ["[2000012 bytes]", "{'text': 'x'}", "{'text': 'xxxxxx"]

    gateway.up.on["tools/call"] = lambda turn: text("x" * 2_000_000)
    await gateway.decide(held := receipt_of(await client.call("up__echo", held=1)))
    assert len(text_of(await client.collect(held))) == 2_000_000
    await gateway.until_listed_as("completed", held)
    assert [event["outcome"] for event in await gateway.events() if event["type"] == "execution"] == ["ok"]


@pytest.mark.usefixtures("store_url")
@pytest.mark.parametrize("change", ["revoked", "expired"])
async def test_a_keys_end_is_restored_even_if_the_older_store_is_read_first(
    start_redis, running, clock, monkeypatch, change
):
    monkeypatch.setattr("gateway.auth.changes.MAX_RECENT_ENDS", 2)

    def directory_on(store):
        return Directory(AuditLog(60, store, clock), store, clock, Background())

    server = start_redis()
    stores = [await open_store(server.url, clock) for _ in range(2)]
    actor, witness = (directory_on(store) for store in stores)
    for _ in range(3):
        key = await actor.keys.mint(Principal("carol"), by="root")
        await actor.keys.expire(key.id, 86400, by="root")
    server.command("SAVE")
    await (
        actor.keys.revoke(key.id, by="root")
        if change == "revoked"
        else actor.keys.expire(key.id, 0, by="root")
    )
    await witness.poll()
    await stores[1].epoch()
    server.process.kill()
    server.process.wait()
    await asyncio.to_thread(running, server.running())  # meanwhile the pools see their connections close
    await witness.poll()
    assert await stores[1].epoch()
    await witness.restore()
    with pytest.raises(BadCredential):
        await directory_on(stores[1]).keys.use(digest(key.key))
    for store in stores:
        await store.close()


async def test_after_a_loss_search_follows_the_store_and_a_running_call_has_one_event(
    start_redis, running, serve_on, logs
):
    async def found():
        hits = (await client.call("memory__search", query="tea"))["structuredContent"]["items"]
        return [hit["memory"] for hit in hits]

    async def answer_later(turn):
        await release.wait()
        return text("done")

    server, release = start_redis(), asyncio.Event()
    gateway = await serve_on(server.url, memory={})
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__echo", held=1)))
    server.command("SAVE")
    gateway.up.on["tools/call"] = answer_later
    call = asyncio.create_task(client.collect(held))
    await eventually(gateway.runs)
    await client.call("memory__remember", memory="Green tea.")
    assert await found() == ["Green tea."]
    server.process.kill()
    server.process.wait()
    running(server.running())
    await eventually(lambda: any(line["event"] == LOST_WRITES for line in logs))
    await client.call("memory__remember", memory="Black tea.")
    assert await found() == ["Black tea."]
    release.set()
    assert text_of(await call) == "done"
    assert [event["type"] for event in await gateway.events()].count("execution") == 1
