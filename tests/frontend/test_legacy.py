import asyncio

import pytest

from gateway.frontend.legacy import sessions
from tests.servers.puppet import text
from tests.support.harness import ALICE, BOB
from tests.support.records import records_in
from tests.support.waiting import eventually
from tests.support.wire import text_of

pytestmark = pytest.mark.every_store

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}


async def status_of_ping(client):
    return (await client.send("ping")).status


@pytest.mark.parametrize(
    "asked", ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05", "2024-10-07", "2026-07-28", "1.0"]
)
async def test_initialize_agrees_on_a_version(serve, asked):
    answer = (
        await (await serve())
        .wire("legacy")
        .send("initialize", HELLO | {"protocolVersion": asked}, {"MCP-Protocol-Version": None})
    )
    result = (await answer.last())["result"]
    assert result["protocolVersion"] == ("2025-11-25" if asked in ("2026-07-28", "1.0") else asked)
    assert result["serverInfo"]["name"] == "mcp-gateway" and answer.headers["Mcp-Session-Id"]


@pytest.mark.parametrize("key", HELLO)
async def test_initialize_needs_all_three_parameters(serve, key):
    answer = (
        await (await serve()).wire("legacy").send("initialize", {k: v for k, v in HELLO.items() if k != key})
    )
    error = (await answer.last())["error"]
    assert error["code"] == -32602 and key in error["message"] and "Mcp-Session-Id" not in answer.headers


@pytest.mark.parametrize(
    ("accept", "streamed"),
    [("application/json, text/event-stream", True), ("application/json", False), ("*/*", False)],
)
async def test_the_answer_is_a_stream_if_the_client_names_one(serve, accept, streamed):
    answer = await (await (await serve()).connect("legacy")).send("ping", {}, {"Accept": accept})
    assert (answer.is_stream, await answer.rest()) == (
        streamed,
        [{"jsonrpc": "2.0", "id": answer.id, "result": {}}],
    )


async def test_an_unknown_method_is_no_404_which_would_mean_a_lost_session(serve):
    assert await (await (await (await serve()).connect("legacy")).send("x/y")).error() == (200, -32601)


@pytest.mark.parametrize(("require", "status"), [(False, 200), (True, 400)])
async def test_a_request_without_a_session(serve, require, status):
    assert await status_of_ping((await serve(sessions={"require": require})).wire("legacy")) == status


@pytest.mark.parametrize("adopt", [False, True])
async def test_a_session_is_its_principals_whichever_credential_they_use(serve, adopt):
    gateway = await serve(sessions={"adopt_client_ids": adopt})
    alice, thief = await gateway.connect("legacy"), gateway.wire("legacy", BOB)
    thief.session = alice.session
    assert [
        await status_of_ping(thief),
        *[(await thief.http_request(m)).status for m in ("GET", "DELETE")],
    ] == [404] * 3
    alice.token = (await gateway.mint(principal="alice"))["key"]
    assert await status_of_ping(alice) == 200
    alice.token = None
    assert await status_of_ping(alice) == 401


@pytest.mark.parametrize(("adopt", "status"), [(False, 404), (True, 200)])
async def test_an_unknown_id_is_adopted_only_if_configured(serve, adopt, status):
    gateway = await serve(sessions={"adopt_client_ids": adopt})
    alice, bob = gateway.wire("legacy"), gateway.wire("legacy", BOB)
    alice.session = bob.session = "my-own-id"
    assert await asyncio.gather(*(status_of_ping(alice) for _ in range(3))) == [status] * 3
    assert await status_of_ping(bob) == 404


async def test_delete_ends_the_session_its_stream_and_its_upstream_session(serve, puppet):
    up = await puppet("legacy")
    client = await (await serve({"up": up})).connect("legacy")
    await client.call("up__echo")
    stream = await client.listen()
    assert (await client.http_request("DELETE")).status == 200
    assert (await stream.rest(), await status_of_ping(client)) == ([], 404)
    await eventually(lambda: up.seen("tools/call")[0].session not in up.sessions)


async def test_a_session_lasts_while_it_is_used_or_streaming_and_then_expires(
    serve, puppet, clock, store_url
):
    async def is_renewed():
        assert await status_of_ping(busy) == 200
        return (await records_in("sessions", store_url, clock))[busy.session].expires > clock.now() + 70

    up = await puppet("legacy")
    gateway = await serve({"up": up}, sessions={"timeout": "100s"})
    idle, busy, streaming = [await gateway.connect("legacy") for _ in range(3)]
    await idle.call("up__echo")
    stream = await streaming.listen()
    for _ in range(3):
        clock.advance(60)
        await eventually(is_renewed)
    await eventually(lambda: up.seen("tools/call")[0].session not in up.sessions)
    assert [await status_of_ping(client) for client in (idle, busy, streaming)] == [404, 200, 200]
    stream.close()


async def test_a_session_survives_a_restart(serve):
    first = await serve()
    client = await first.connect("legacy")
    await first.stop()
    client.url = (await serve()).url + "/mcp"
    assert await status_of_ping(client) == 200


async def test_a_principals_oldest_session_gives_way(serve, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_PER_PRINCIPAL", 2)
    gateway = await serve()
    clients = [await gateway.connect("legacy", BOB)] + [await gateway.connect("legacy") for _ in range(3)]
    assert [await status_of_ping(client) for client in clients] == [200, 404, 200, 200]


async def test_no_session_gives_way_to_an_id_that_is_taken(serve, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_PER_PRINCIPAL", 1)
    first, second = [await serve(sessions={"adopt_client_ids": True}) for _ in range(2)]
    sessions_of = {token: (await first.connect("legacy", token)).session for token in (ALICE, BOB)}
    for token, other in [(ALICE, BOB), (BOB, ALICE)]:
        client = second.wire("legacy", token)
        client.session = sessions_of[other]
        assert await status_of_ping(client) == 404  # had it ended, its id would be adopted


async def test_a_dropped_post_does_not_cancel_its_call(serve, puppet):
    release = asyncio.Event()

    async def slow(turn):
        await turn.send(method="notifications/message", params={"level": "info", "data": "started"})
        await release.wait()
        return text("done")

    (up := await puppet("legacy")).on["tools/call"] = slow
    gateway = await serve({"up": up})
    client = await gateway.connect("legacy")
    (await client.send("tools/call", {"name": "up__echo"})).close()
    await client.result("ping")
    release.set()
    assert await eventually(gateway.outcomes) == ["ok"]


@pytest.mark.parametrize("accept", ["application/json", "text/event-stream"])
async def test_a_batch_answers_each_member_and_records_each_call(serve, puppet, accept):
    gateway = await serve({"up": await puppet("modern")})
    client = gateway.wire("legacy")
    calls = [client.message("tools/call", {"name": "up__echo", "arguments": {"n": n}}) for n in (1, 2)]
    batch = [
        *calls,
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        5,
        client.message("initialize", HELLO),
    ]
    answer = await client.post(batch, {"MCP-Protocol-Version": None, "Accept": accept})
    replies = await answer.rest() if answer.is_stream else await answer.next()
    assert [(reply["id"], text_of(reply["result"])) for reply in replies[:2]] == [
        (calls[0]["id"], '{"n": 1}'),
        (calls[1]["id"], '{"n": 2}'),
    ]
    assert [reply["error"]["code"] for reply in replies[2:]] == [-32600, -32600]
    assert await gateway.outcomes() == ["ok", "ok"]


@pytest.mark.parametrize(
    ("version", "size", "status"), [("2025-03-26", 3, 200), ("2025-03-26", 4, 400), ("2025-06-18", 1, 400)]
)
async def test_batches_are_limited_in_size_and_by_revision(serve, version, size, status):
    client = await (await serve(limits={"batch": 3})).connect("legacy", version=version)
    answer = await client.post([client.message("ping") for _ in range(size)], {"MCP-Protocol-Version": None})
    assert answer.status == status


async def test_a_get_without_a_session_starts_the_http_sse_flow(serve, puppet):
    gateway = await serve({"up": await puppet("modern")})
    stream = await gateway.wire("legacy", version="2024-11-05").http_request("GET")
    assert await stream.line() == b"event: endpoint\n"
    path = (await stream.line()).decode().removeprefix("data: ").strip()
    client = gateway.wire("legacy", path=path, version="2024-11-05")
    assert (await client.send("initialize", HELLO | {"protocolVersion": "2024-11-05"})).status == 202
    assert (await stream.next())["result"]["protocolVersion"] == "2024-11-05"
    assert (await client.send("tools/call", {"name": "up__echo", "arguments": {}})).status == 202
    assert text_of((await stream.next())["result"]) == "{}"
    assert await status_of_ping(gateway.wire("legacy", BOB, path=path)) == 404
    stream.close()

    async def ended():
        return await status_of_ping(client) == 404

    await eventually(ended)


async def sse_session(gateway):
    stream = await gateway.wire("legacy").http_request("GET")
    await stream.line()
    return stream, gateway.wire("legacy", path=(await stream.line()).decode().removeprefix("data: ").strip())


async def test_large_answers_share_an_http_sse_stream(serve, puppet):
    (up := await puppet("modern")).on["tools/call"] = lambda turn: text("x" * (5 << 20))
    stream, client = await sse_session(await serve({"up": up}))
    await asyncio.gather(*(client.send("tools/call", {"name": "up__echo"}) for _ in range(3)))
    assert [len(text_of((await stream.next())["result"])) for _ in range(3)] == [5 << 20] * 3


async def test_calls_that_outlive_their_post_count_as_open(serve, puppet):
    (up := await puppet("modern")).on["tools/call"] = lambda turn: asyncio.Future()
    stream, client = await sse_session(await serve({"up": up}, limits={"open_requests": 3}))
    assert [(await client.send("tools/call", {"name": "up__echo"})).status for _ in range(3)] == [
        202,
        202,
        429,
    ]
    stream.close()
