"""Progress, logging, cancellation, list changes and resource subscriptions."""

import asyncio
import secrets

import pytest
from aiohttp import web

from gateway.http import reply
from gateway.store.contract import StoreError
from tests.servers.puppet import SUBSCRIPTION, Failure, text, tool
from tests.support.harness import BOB
from tests.support.processes import unruly
from tests.support.waiting import eventually
from tests.support.wire import ERAS, META, text_of

pairs = pytest.mark.parametrize(("era", "upstream_era"), [(a, b) for a in ERAS for b in ERAS])
transports = pytest.mark.parametrize("transport", ["http", pytest.param("stdio", marks=pytest.mark.slow)])
CHANGED = "notifications/tools/list_changed"
UPDATED = "notifications/resources/updated"


@pairs
@transports
async def test_cancelling_stops_the_upstream_and_only_that_call(
    serve, sdk_server, era, upstream_era, transport
):
    gateway = await serve({"up": sdk_server(upstream_era, transport)})
    client, labels = await gateway.connect(era), [secrets.token_hex(4) for _ in range(2)]
    calls = [
        await client.send(
            "tools/call", {"name": "up__hang", "arguments": {"label": label}, "_meta": {"progressToken": 1}}
        )
        for label in labels
    ]

    async def states():
        return [text_of(await client.call("up__state_of", label=label)) for label in labels]

    async def first_is_cancelled():
        return await states() == ["cancelled", "running"]

    if era == "modern":
        calls[0].close()
    else:
        await client.notify("notifications/cancelled", requestId=calls[0].id)
        assert [message.get("method") for message in await calls[0].rest()] == ["notifications/progress"]
    await eventually(first_is_cancelled)
    assert len(await gateway.events(outcome="cancelled")) == 1


async def test_callers_with_the_same_progress_token_on_one_process_get_their_own(serve, sdk_server):
    gateway = await serve({"up": sdk_server("legacy", "stdio") | {"isolation": "shared"}})
    params = {"name": "up__test_tool_with_progress", "_meta": {"progressToken": 7}}
    for stream in await asyncio.gather(
        gateway.wire("modern").send("tools/call", params),
        gateway.wire("legacy", BOB).send("tools/call", params),
    ):
        assert [
            (m["params"]["progressToken"], m["params"]["progress"]) for m in (await stream.rest())[:-1]
        ] == [(7, 0), (7, 50), (7, 100)]


@pairs
async def test_log_messages_follow_the_callers_level(serve, puppet, era, upstream_era):
    async def chatty(turn):
        for level in ("debug", "warning", "error"):
            await turn.send(method="notifications/message", params={"level": level, "data": level})
        return text("done")

    (up := await puppet(upstream_era, logging={})).on["tools/call"] = chatty
    client = await (await serve({"up": up})).connect(era)

    async def heard(**meta):
        return [
            m["params"]["data"]
            for m in (await (await client.send("tools/call", {"name": "up__echo", "_meta": meta})).rest())[
                :-1
            ]
        ]

    assert await heard() == ([] if era == "modern" else ["debug", "warning", "error"])
    if era == "legacy":
        await client.result("logging/setLevel", level="warning")
    assert await heard(**{f"{META}logLevel": "warning"} if era == "modern" else {}) == ["warning", "error"]
    told = (
        up.seen("logging/setLevel")[0].params["level"]
        if upstream_era == "legacy"
        else up.seen("tools/call")[-1].params["_meta"][f"{META}logLevel"]
    )
    assert told == "warning"


async def test_a_shared_processs_log_line_of_unclear_origin_reaches_nobody(serve):
    gateway = await serve({"up": unruly(isolation="shared")})
    alice, bob = await gateway.connect("legacy"), await gateway.connect("legacy", BOB)
    assert len(await (await alice.send("tools/call", {"name": "up__log"})).rest()) == 2
    sleeping = await bob.send("tools/call", {"name": "up__sleep", "_meta": {"progressToken": 1}})
    assert len(await (await alice.send("tools/call", {"name": "up__log"})).rest()) == 1
    await bob.notify("notifications/cancelled", requestId=sleeping.id)
    assert [message["method"] for message in await sleeping.rest()] == ["notifications/progress"]


@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize("server", [("http", {}), ("stdio", {"isolation": "shared"})], ids=["http", "stdio"])
async def test_a_new_tool_is_announced_to_both_eras_and_can_be_called(
    serve, sdk_server, upstream_era, server
):
    gateway = await serve({"up": sdk_server(upstream_era, server[0]) | server[1]})
    clients = [await gateway.connect(era) for era in ERAS]
    await clients[0].tool_names()
    streams, name = [await client.listen() for client in clients], f"new_{secrets.token_hex(4)}"
    await gateway.wire("modern", BOB).call("up__add_tool", name=name)
    for client, stream in zip(clients, streams, strict=True):
        assert (await stream.next())["method"] == CHANGED
        assert f"up__{name}" in await client.tool_names()
        assert text_of(await client.call(f"up__{name}")) == "Plain words."


@pairs
@transports
async def test_a_resource_update_reaches_its_subscriber(serve, sdk_server, era, upstream_era, transport):
    client = await (await serve({"up": sdk_server(upstream_era, transport)})).connect(era)
    stream = await client.listen("test://watched-resource")
    for uri in ("test://static-text", "test://watched-resource"):
        await client.call("up__touch", uri=uri)
    tag = {"_meta": {SUBSCRIPTION: stream.id}} if era == "modern" else {}
    assert await stream.next() == {
        "jsonrpc": "2.0",
        "method": UPDATED,
        "params": {"uri": "test://watched-resource", **tag},
    }


def subscribed(up):
    if up.era == "legacy":
        return len(up.seen("resources/subscribe")) > len(up.seen("resources/unsubscribe"))
    return any("resourceSubscriptions" in turn.params["notifications"] for turn in up.listeners)


@pairs
async def test_a_subscription_is_made_upstream_first_and_undone_after(serve, puppet, era, upstream_era):
    up = await puppet(upstream_era, resources={"subscribe": True})
    client = await (await serve({"up": up})).connect(era)
    stream = await client.listen("a://b")
    assert subscribed(up)
    if era == "modern":
        stream.close()
    else:
        await client.result("resources/unsubscribe", uri="a://b")
    await eventually(lambda: not subscribed(up))


async def test_a_subscription_that_cannot_be_stored_is_undone(serve, puppet, store_class, monkeypatch):
    async def fail(*_, **__):
        raise StoreError("down")

    up = await puppet("modern", resources={"subscribe": True})
    client = await (await serve({"up": up})).connect("legacy")
    with monkeypatch.context() as patch:
        patch.setattr(store_class, "commit", fail)
        assert (await client.send("resources/subscribe", {"uri": "a://b"})).status == 503
    assert any(
        "resourceSubscriptions" in turn.params["notifications"] for turn in up.seen("subscriptions/listen")
    )
    await eventually(lambda: not subscribed(up))


async def test_the_acknowledgement_leaves_out_what_cannot_be_had(serve, puppet):
    def picky(turn):
        if turn.params["uri"] != "a://yes":
            raise Failure(-32002)
        return {}

    (up := await puppet("legacy", resources={"subscribe": True})).on["resources/subscribe"] = picky
    wanted = {
        "promptsListChanged": True,
        "resourcesListChanged": True,
        "resourceSubscriptions": ["a://no", "a://yes"],
    }
    stream = (
        await (await serve({"up": up})).wire("modern").send("subscriptions/listen", {"notifications": wanted})
    )
    assert (await stream.next())["params"]["notifications"] == {
        "resourcesListChanged": True,
        "resourceSubscriptions": ["a://yes"],
    }
    await up.push(CHANGED)
    await up.push("notifications/resources/list_changed")
    assert (await stream.next())["method"] == "notifications/resources/list_changed"


@pairs
async def test_streams_carry_on_after_the_upstream_restarts(serve, puppet, clock, era, upstream_era):
    up = await puppet(upstream_era, resources={"subscribe": True})
    client = await (await serve({"up": up})).connect(era)
    await client.tool_names()
    stream = await client.listen("a://b")
    await up.stop()
    up.turns.clear()
    up.tools = [tool("newer")]
    await up.start()
    await eventually(lambda: clock.advance(0.2) or subscribed(up))
    await up.push(UPDATED, uri="a://b", mark=1)
    heard = []
    while CHANGED not in [m["method"] for m in heard] or not any(
        "mark" in m.get("params", {}) for m in heard
    ):
        heard.append(await stream.next())
    assert await client.tool_names() == ["up__newer"]


async def test_a_legacy_sessions_subscriptions_outlive_the_gateway(serve, puppet):
    up = await puppet("modern", resources={"subscribe": True})
    first = await serve({"up": up})
    client = await first.connect("legacy")
    await client.result("resources/subscribe", uri="a://b")
    await first.stop()
    client.url = (await serve({"up": up})).url + "/mcp"
    stream = await client.listen()
    await up.push(UPDATED, uri="a://b")
    assert (await stream.next())["params"] == {"uri": "a://b"}


async def test_a_legacy_session_gets_each_message_once_and_what_it_missed(serve, puppet):
    gateway = await serve({"up": (up := await puppet("modern", prompts={"listChanged": True}))})
    client, witness = await gateway.connect("legacy"), await gateway.wire("modern").listen()
    await up.push(CHANGED)
    await witness.next()
    older = await client.listen()
    assert (await older.next())["method"] == CHANGED
    newer = await client.listen()
    await up.push("notifications/prompts/list_changed")
    assert (await newer.next())["method"] == "notifications/prompts/list_changed"
    await client.http_request("DELETE")
    assert await older.rest() == []


async def test_shutdown_ends_a_listen_with_a_result(serve):
    stream = await (gateway := await serve()).wire("modern").listen()
    await gateway.stop()
    (final,) = await stream.rest()
    assert (final["id"], final["result"]["_meta"][SUBSCRIPTION]) == (stream.id, stream.id)


async def test_a_reader_that_stops_is_dropped_and_holds_nobody_up(serve, puppet, logs, monkeypatch):
    monkeypatch.setattr(reply, "MAX_UNSENT_NOTIFICATION_BYTES", 1 << 20)
    gateway = await serve({"up": (up := await puppet("modern", resources={"subscribe": True}))})
    stalled, keeping_up = [await gateway.wire("modern").listen("a://b") for _ in range(2)]
    stalled.response.connection.transport.pause_reading()
    for _ in range(1000):
        await up.push(UPDATED, uri="a://b", filler="x" * 100_000)
        assert (await keeping_up.next())["method"] == UPDATED
        if any("does not keep up" in line["event"] for line in logs):
            break
    else:
        pytest.fail("100 MB were buffered for a client that reads nothing")


async def test_a_shared_processs_log_line_may_be_about_the_call_before(serve, clock):
    gateway = await serve({"up": unruly(isolation="shared")})
    await gateway.wire("modern", BOB).call("up__pid")
    alice = await gateway.connect("legacy")
    assert len(await (await alice.send("tools/call", {"name": "up__log"})).rest()) == 1
    clock.advance(11)
    assert len(await (await alice.send("tools/call", {"name": "up__log"})).rest()) == 2


async def test_a_subscription_that_a_restarted_server_refuses_is_not_tried_for_ever(serve, puppet, clock):
    up = await puppet("legacy", resources={"subscribe": True})
    client = await (await serve({"up": up})).connect("legacy")
    await client.result("resources/subscribe", uri="a://b")
    up.on["resources/subscribe"] = lambda turn: web.Response(status=404)
    up.sessions.clear()
    for _ in range(20):
        await client.call("up__echo")
    assert len(up.seen("initialize")) < 10
