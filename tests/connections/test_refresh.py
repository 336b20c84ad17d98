"""A token's life: refreshed by one process at a time, and ended by a refusal, a person or an admin."""

import asyncio

import pytest
from aiohttp import web

from gateway.connections.refresh import LEASE_SECONDS, RETRY_SECONDS
from gateway.store.contract import StoreError
from tests.servers.hosted import answering
from tests.servers.identity_provider import CLIENT
from tests.support.connections import by_oauth, sign_in_there, status_of, whoami
from tests.support.harness import ADMIN, ALICE, BOB
from tests.support.oauth import OAUTH, audit
from tests.support.waiting import eventually
from tests.support.wire import ERAS, text_of

LIFE = 600


def held_back(authorizer):
    """Its token endpoint waits for the second event, after setting the first."""
    arrived, released = asyncio.Event(), asyncio.Event()

    async def wait(_request):
        arrived.set()
        await released.wait()

    authorizer.instead["token"] = wait
    return arrived, released


@pytest.mark.every_store
@pytest.mark.parametrize("upstream_era", ERAS)
async def test_two_processes_refresh_once_between_them(
    serve_connected, serve, authorizer, clock, upstream_era, logs
):
    first = await serve_connected(upstream_era)
    second = await serve({"up": by_oauth(first.server)}, auth=OAUTH)
    clients = [await gateway.connect("modern") for gateway in (first, second)]
    assert [await whoami(client) for client in clients] == ["ada"] * 2
    for number in (1, 2, 3):
        clock.advance(LIFE)
        assert await asyncio.gather(*(whoami(client) for client in clients * 10)) == ["ada"] * 20
        assert authorizer.refreshes == number
    assert authorizer.issued[-1].asked["resource"] == first.server.url
    assert not [
        secret
        for secret in authorizer.secrets
        if secret in f"{logs} {await first.events()} {await audit(first)}"
    ]


async def test_nobody_waits_for_a_refresh_while_the_token_lasts(serve_connected, authorizer, clock):
    client = await (await serve_connected()).connect("modern")
    arrived, released = held_back(authorizer)
    clock.advance(0.8 * LIFE)
    assert await whoami(client) == "ada"
    await arrived.wait()
    released.set()
    await eventually(lambda: authorizer.refreshes == 1)


@pytest.mark.parametrize("upstream_era", ERAS)
async def test_a_401_leads_to_one_refresh_and_the_call_runs_once(serve_connected, authorizer, upstream_era):
    gateway = await serve_connected(upstream_era)
    client = await gateway.connect("modern")
    assert await whoami(client) == "ada"
    for number in (1, 2):
        authorizer.tokens.clear()
        assert (await whoami(client), authorizer.refreshes) == ("ada", number)
    assert len(gateway.server.seen("tools/call")) == 3
    gateway.server.account_of = lambda request: None
    assert [await whoami(client) for _ in range(3)] == [
        "connection_required"
    ] * 3 and authorizer.refreshes == 3


@pytest.mark.parametrize(
    "fault",
    [
        answering(503),
        answering(429, error="slow_down"),
        answering(400, error="temporarily_unavailable"),
        answering(403),
        None,
    ],
)
@pytest.mark.parametrize("ends_by", ["expiry", "401"])
async def test_an_outage_of_the_provider_asks_nobody_to_connect_again(
    serve_connected, authorizer, clock, fault, ends_by
):
    gateway = await serve_connected()
    client = await gateway.connect("modern")
    assert await whoami(client) == "ada"
    authorizer.instead["token"] = fault
    await (asyncio.sleep(0) if fault else authorizer.stop())
    clock.advance(LIFE) if ends_by == "expiry" else authorizer.tokens.clear()
    assert set(await asyncio.gather(*(whoami(client) for _ in range(5)))) == {"upstream_unavailable"}
    assert await status_of(gateway) == "connected" and "up__whoami" in await client.tool_names()
    authorizer.instead.clear()
    await (asyncio.sleep(0) if fault else authorizer.start())
    clock.advance(2 * RETRY_SECONDS)
    assert await whoami(client) == "ada"


@pytest.mark.parametrize(
    "refusal",
    [
        answering(400, error="invalid_grant"),
        answering(200, error="bad_refresh_token"),
        answering(401, error="invalid_client"),
    ],
)
async def test_a_refused_refresh_asks_the_person_to_connect_again(
    serve_connected, authorizer, clock, refusal
):
    gateway = await serve_connected()
    stream = await (client := await gateway.connect("modern")).listen()
    assert await whoami(client) == "ada"
    authorizer.instead["token"] = refusal
    clock.advance(LIFE)
    assert await whoami(client) == "connection_required" and await client.tool_names() == ["up__connect"]
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert (await status_of(gateway), (await gateway.upstream("up"))["health"]) == ("expired", "healthy")
    assert (await audit(gateway))[-1]["action"] == "connection.expired"
    authorizer.instead.clear()
    await sign_in_there(gateway.alice, authorizer, "ada")
    assert await whoami(client) == "ada"


async def test_a_wrong_client_secret_is_the_operators_to_mend_and_costs_no_connection(
    serve_connected, authorizer, clock
):
    gateway = await serve_connected(oauth=CLIENT)
    authorizer.clients["gateway"].client_secret, client = "a rotated secret", await gateway.connect("modern")
    clock.advance(LIFE)
    assert "operator has put this right" in text_of(await client.call("up__whoami"))
    await gateway.reconfigure(
        upstreams={"up": by_oauth(gateway.server, **CLIENT | {"client_secret": "a rotated secret"})}
    )
    clock.advance(2 * RETRY_SECONDS)
    assert await whoami(client) == "ada"


async def test_without_a_refresh_token_it_ends_with_its_access_token(serve_connected, authorizer, clock):
    authorizer.gives_refresh_tokens = False
    client = await (gateway := await serve_connected()).connect("modern")
    clock.advance(0.9 * LIFE)
    assert await whoami(client) == "ada"
    clock.advance(0.1 * LIFE)
    assert (await status_of(gateway), await whoami(client)) == ("expired", "connection_required")


@pytest.mark.every_store
async def test_a_rotated_token_outlasts_its_caller_and_an_outage_of_the_store(
    serve_connected, authorizer, clock, store_class, monkeypatch
):
    gateway = await serve_connected()
    client = await gateway.connect("modern")
    assert await whoami(client) == "ada"
    (arrived, released), failures, commit = held_back(authorizer), [], store_class.commit
    clock.advance(LIFE)
    calling = asyncio.ensure_future(whoami(client))
    await arrived.wait()
    calling.cancel()

    async def fail_twice(self, writes, **options):
        if len(failures) < 2 and any(getattr(write, "table", "") == "connections" for write in writes):
            failures.append(writes)
            raise StoreError("it is away")
        await commit(self, writes, **options)

    monkeypatch.setattr(store_class, "commit", fail_twice)
    released.set()
    assert await whoami(client) == "ada" and len(failures) == 2
    clock.advance(LIFE + LEASE_SECONDS)
    assert (await whoami(client), authorizer.refreshes) == ("ada", 2)


@pytest.mark.every_store
async def test_disconnecting_revokes_at_the_provider_and_works_without_it(serve_connected, authorizer):
    gateway = await serve_connected()
    assert (
        "its tokens are revoked" in (await gateway.alice.post("/connections", do="disconnect", id="up")).text
    )
    assert authorizer.revoked == authorizer.secrets[::-1]
    await sign_in_there(gateway.alice, authorizer, "ada")
    await authorizer.stop()
    assert "did not revoke" in (await gateway.alice.post("/connections", do="disconnect", id="up")).text
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 404
    assert await whoami(await gateway.connect("modern")) == "connection_required"


async def test_a_refresh_that_ends_after_a_disconnect_brings_nothing_back(serve_connected, authorizer, clock):
    gateway = await serve_connected()
    client = await gateway.connect("modern")
    assert await whoami(client) == "ada"
    (arrived, released), kept = held_back(authorizer), dict(authorizer.refresh_tokens)
    clock.advance(LIFE)
    calling = asyncio.ensure_future(whoami(client))
    await arrived.wait()
    await gateway.rest("DELETE", "/v1/connections/up", ALICE)
    authorizer.refresh_tokens |= kept  # as if it had answered already
    released.set()
    assert await calling == "connection_required" and await status_of(gateway) == "not_connected"
    assert authorizer.refreshes == 1 and not authorizer.refresh_tokens


@pytest.mark.every_store
@pytest.mark.parametrize("is_running", [True, False])
async def test_disabling_a_person_deletes_and_revokes_theirs(
    serve_connected, serve, authorizer, visit, is_running
):
    gateway = await serve_connected()
    await sign_in_there(await visit(gateway, ADMIN), authorizer, "bot", principal="bob")
    if is_running:
        assert await whoami(await gateway.connect("modern")) == "ada"
    else:
        await gateway.stop()
    for verb in ("disable", "enable"):
        assert (
            await gateway.cli("people", verb, "alice", *["-c", gateway.file] * (not is_running))
        ).status == 0
    gateway = gateway if is_running else await serve({"up": by_oauth(gateway.server)})
    assert await whoami(await gateway.connect("modern")) == "connection_required"
    await eventually(lambda: sorted(authorizer.revoked) == sorted(authorizer.secrets[:2]))
    (deleted,) = await audit(gateway, action="connection.deleted")
    assert deleted["details"] == {"principal": "alice", "reason": "its person was disabled"}
    assert await whoami(await gateway.connect("modern", BOB)) == "bot"


async def test_stopping_begins_no_refresh_and_finishes_one_that_has_begun(
    serve_connected, serve, authorizer, clock
):
    gateway = await serve_connected("legacy")
    upstreams = {"up": by_oauth(gateway.server)}
    assert await whoami(await gateway.connect("modern")) == "ada"
    await eventually(lambda: len(gateway.server.sessions) == 1)
    clock.advance(0.8 * LIFE)
    await gateway.stop()
    assert not gateway.server.sessions and authorizer.hits["token"] == 1

    gateway, (arrived, released) = await serve(upstreams), held_back(authorizer)
    assert await whoami(await gateway.connect("modern")) == "ada"
    await arrived.wait()
    stopping = asyncio.ensure_future(gateway.stop())
    assert not (await asyncio.wait([stopping], timeout=0.5))[0]
    released.set()
    await stopping
    clock.advance(LIFE)
    assert await whoami(await (await serve(upstreams)).connect("modern")) == "ada"


async def test_a_401_to_every_get_is_no_reason_to_refresh(serve_connected, authorizer):
    gateway = await serve_connected("legacy")
    gateway.server.on["GET"] = lambda turn: web.Response(status=401)
    gateway.server.turns.clear()
    assert await whoami(await gateway.connect("legacy")) == "ada"
    await eventually(lambda: len(gateway.server.seen("GET")) > 1)
    assert (authorizer.refreshes, await status_of(gateway)) == (0, "connected")


@pytest.mark.every_store
@pytest.mark.parametrize("holder_returns", [True, False])
async def test_a_lease_that_has_run_out_is_taken_unless_its_holder_is_back(
    serve_connected, serve, authorizer, clock, store_class, monkeypatch, holder_returns
):
    first = await serve_connected()
    second = await serve({"up": by_oauth(first.server)}, auth=OAUTH)
    clients = [await gateway.connect("modern") for gateway in (first, second)]
    assert [await whoami(client) for client in clients] == ["ada"] * 2
    (arrived, released), failed, commit = held_back(authorizer), asyncio.Event(), store_class.commit
    clock.advance(LIFE)
    calling = asyncio.ensure_future(whoami(clients[0]))
    await arrived.wait()

    async def fail(self, writes, **options):
        if any(getattr(write, "table", "") == "connections" for write in writes):
            failed.set()
            raise StoreError("it is away")
        await commit(self, writes, **options)

    authorizer.instead.clear()
    with monkeypatch.context() as outage:
        if holder_returns:
            outage.setattr(store_class, "commit", fail)
            released.set()
            await failed.wait()
            failed.clear()
        clock.advance(LEASE_SECONDS)
        await (failed.wait() if holder_returns else asyncio.sleep(0))
    assert (await whoami(clients[1]), authorizer.refreshes) == ("ada", 1)
    released.set()  # a refusal of the old token now changes nothing
    assert (await calling, await status_of(first)) == ("ada", "connected")
