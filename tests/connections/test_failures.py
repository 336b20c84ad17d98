"""Whose failure it is: one account's, the upstream's or the store's."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from gateway.store.contract import StoreError
from gateway.upstream.health import CHECK_SECONDS
from tests.support.connections import (
    TOKEN_OF,
    by_token,
    child,
    paste,
    status_of,
    whoami,
)
from tests.support.harness import ALICE, FAY, GUS
from tests.support.waiting import eventually
from tests.support.wire import ERAS


async def as_checks_go_by(clock, waiting):
    waiting = asyncio.ensure_future(waiting)
    while not (await asyncio.wait([waiting], timeout=0.1))[0]:
        clock.advance(CHECK_SECONDS)
    return waiting.result()


@pytest.mark.parametrize("upstream_era", ERAS)
async def test_one_persons_401_is_theirs_alone_and_passes_with_the_servers_fault(pasting, upstream_era):
    gateway, server = await pasting(upstream_era)
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    await paste(gateway, FAY, TOKEN_OF["fern"])
    await paste(gateway, GUS, "never-was-a-token")
    alice, fay, gus = [await gateway.connect("modern", token) for token in (ALICE, FAY, GUS)]
    assert await whoami(alice) == "ada" and await gus.tool_names() == ["up__connect"]
    del server.pasted[f"Bearer {TOKEN_OF['ada']}"]
    assert [await whoami(each) for each in (alice, gus, fay)] == ["connection_required"] * 2 + ["fern"]
    assert [await status_of(gateway, token) for token in (ALICE, GUS, FAY)] == [
        "rejected",
        "rejected",
        "connected",
    ]
    status = await gateway.upstream("up")
    assert (status["health"], status["last_error"]) == ("healthy", None)
    assert await whoami(alice, "up__connect") == "connection_required"
    server.pasted[f"Bearer {TOKEN_OF['ada']}"] = "ada"
    assert await whoami(alice) == "ada"

    async def is_connected():
        return await status_of(gateway) == "connected"

    await eventually(is_connected)


async def test_an_outage_is_the_upstreams_and_its_end_is_announced(pasting, clock):
    gateway, server = await pasting()
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    await server.stop()
    stream = await (client := await gateway.connect("modern")).listen()
    assert await whoami(client) == "upstream_unavailable" and await client.tool_names() == []
    await as_checks_go_by(clock, gateway.until_health("up", "down"))
    await server.start()
    assert (await as_checks_go_by(clock, stream.next()))["method"] == "notifications/tools/list_changed"
    assert await whoami(client) == "ada" and await status_of(gateway) == "connected"


async def test_an_unused_account_sends_nothing_and_keeps_no_session(pasting, clock):
    gateway, server = await pasting("legacy")
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    client = await gateway.connect("modern")
    assert await whoami(client) == "ada"
    await eventually(lambda: len(server.sessions) == 1)
    sent, probes = len(server.turns), server.turned_away
    await as_checks_go_by(clock, eventually(lambda: server.turned_away > probes + 1))
    assert len(server.turns) == sent
    clock.advance(3600)
    await eventually(lambda: not server.sessions)
    assert await whoami(client) == "ada"


async def test_a_missing_command_or_a_wrong_path_is_down_before_anyone_connects(serve, authorizer):
    lost = {"url": f"http://127.0.0.1:{authorizer.port}/typo", "connect": {"token": {}}}
    gateway = await serve({"up": child() | {"command": "no-such-program"}, "lost": lost})
    assert "is `url` its MCP endpoint" in (await gateway.until_health("lost", "down"))["last_error"]
    assert "`command` was not found" in (await gateway.until_health("up", "down"))["last_error"]


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_connections_that_cannot_be_read_hide_no_other_upstream(
    serve, hosted, puppet, store_class, monkeypatch, era
):
    gateway, get = (
        await serve({"plain": await puppet("modern"), "up": by_token(await hosted())}),
        store_class.get,
    )

    async def fail(self, table, key):
        if table == "connections":
            raise StoreError("it is away")
        return await get(self, table, key)

    monkeypatch.setattr(store_class, "get", fail)
    client = await gateway.connect(era)
    assert (await client.describe())["capabilities"]["resources"]["subscribe"]
    assert await client.tool_names() == ["plain__echo"]
    assert "store is unavailable" in (await client.error("tools/call", name="up__whoami"))["message"]


async def test_a_401_is_not_taken_for_a_wrong_url_while_looking_for_sse(serve, hosted):
    server = await hosted("legacy")
    server.account_of = lambda request: (
        SimpleNamespace(name="", scopes=["read"]) if request.method == "POST" else None
    )
    server.on |= dict.fromkeys(("server/discover", "initialize"), lambda turn: web.Response(status=405))
    await paste(gateway := await serve({"up": by_token(server)}), ALICE, "revoked")
    assert await whoami(await gateway.connect("modern")) == "connection_required"
