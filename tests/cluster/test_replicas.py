"""Real gateway processes on one store, with each request going to the other one."""

import asyncio
import json
import os
import secrets
import signal
from collections import Counter
from contextlib import suppress

import aiohttp
import pytest

from tests.servers.puppet import text
from tests.support.harness import ALICE, BOB, Harness
from tests.support.processes import is_running, unruly
from tests.support.stores import durable_server
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, outcome_of, text_of, value_of

CHANGED = "notifications/tools/list_changed"
ANSWERS = {
    "elicitation/create": {"action": "accept", "content": {"name": "Ada", "color": "green"}},
    "sampling/createMessage": {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hi"}},
    "roots/list": {"roots": [{"uri": "file:///work"}]},
}


def answer(question):
    return ANSWERS[question["method"]]


def at(node, client):
    """The same client, with the same session, talking to one replica."""
    twin = node.wire(client.era, client.token, capabilities=client.capabilities)
    twin.session = client.session
    return twin


async def test_state_questions_and_the_record_hold_across_replicas(replicas, sdk_server):
    upstreams = {era: sdk_server(era) for era in ERAS} | {
        "child": unruly(),
        "one": unruly(isolation="shared"),
    }
    cluster = await replicas(upstreams)
    key = (await cluster.mint(principal="carol"))["key"]
    for era, token in zip(ERAS, (key, ALICE), strict=True):
        client, other = [await cluster.connect(era, each, capabilities=ASKABLE) for each in (token, BOB)]
        assert [text_of(await each.call("legacy__count")) for each in (client, client, client, other)] == [
            "1",
            "2",
            "3",
            "1",
        ]
        assert [value_of(await client.call("child__count")) for _ in range(3)] == [1, 2, 3]
        assert len({value_of(await each.call("one__pid")) for each in (client, client, other)}) == 1
        for upstream in ERAS:
            for name, words in (("ask_twice", "Ada likes green"), ("ask_three", "Hi Ada file:///work")):
                reply = await client.converse("tools/call", {"name": f"{upstream}__{name}"}, answer)
                assert text_of(reply["result"]) == words
        reply = await client.converse("tools/call", {"name": "child__ask"}, answer)
        assert value_of(reply["result"]) == ANSWERS["elicitation/create"]
    assert len(await cluster.events(outcome="ok")) == 2 * 15

    racer = await cluster.connect("legacy")
    counts = await asyncio.gather(*(racer.call("legacy__count") for _ in range(20)))
    assert sorted(int(text_of(result)) for result in counts) == list(range(1, 21))
    assert len(value_of(await at(cluster.nodes[0], racer).call("child__big", size=5 << 20))) == 5 << 20
    assert len(value_of(await at(cluster.nodes[1], racer).call("child__big", size=5 << 20))) == 5 << 20


@pytest.mark.slow
async def test_cancellation_finds_its_call(replicas, sdk_server):
    cluster = await replicas({era: sdk_server(era) for era in ERAS})
    for era, upstream in [(a, b) for a in ERAS for b in ERAS]:
        client, label = await cluster.connect(era), secrets.token_hex(4)
        first, second = (at(node, client) for node in cluster.nodes)
        await first.call(f"{upstream}__greet")
        call = await second.send(
            "tools/call",
            {"name": f"{upstream}__hang", "arguments": {"label": label}, "_meta": {"progressToken": "p"}},
        )
        assert (await call.next())["params"]["progressToken"] == "p"
        call.close() if era == "modern" else await first.notify("notifications/cancelled", requestId=call.id)

        async def cancelled(client=client, upstream=upstream, label=label):
            return text_of(await client.call(f"{upstream}__state_of", label=label)) == "cancelled"

        await eventually(cancelled)
    assert len(await cluster.events(outcome="cancelled")) == 4


@pytest.mark.parametrize(
    "server",
    [
        ("legacy", "http"),
        *(pytest.param(each, marks=pytest.mark.slow) for each in [("modern", "http"), ("legacy", "stdio")]),
    ],
    ids="-".join,
)
async def test_changes_reach_the_replica_that_has_the_stream(replicas, sdk_server, server):
    cluster = await replicas({"up": sdk_server(*server)})
    for era, token in zip(ERAS, (ALICE, BOB), strict=True):
        client, name, uri = (
            await cluster.connect(era, token),
            f"new_{secrets.token_hex(4)}",
            "test://watched-resource",
        )
        calling, listening = (at(node, client) for node in cluster.nodes)
        await calling.call("up__greet")
        await listening.tool_names()
        stream = await listening.listen(*[uri] * (era == "modern"))
        if era == "legacy":
            await calling.result("resources/subscribe", uri=uri)
        await calling.call("up__touch", uri=uri)
        assert (await stream.next())["params"]["uri"] == uri
        await calling.call("up__add_tool", name=name)
        assert (await stream.next())["method"] == CHANGED
        assert f"up__{name}" in await listening.tool_names()
        assert text_of(await listening.call(f"up__{name}")) == "Plain words."
        stream.close()


@pytest.mark.every_store
async def test_a_session_is_one_on_every_replica(replicas, puppet):
    async def logs(turn):
        await turn.send(method="notifications/message", params={"level": "info", "data": "chatter"})
        return text("done")

    (up := await puppet("legacy", logging={})).on["tools/call"] = logs
    cluster = await replicas({"up": {"url": up.url}})
    client = await cluster.connect("legacy")
    a, b = (at(node, client) for node in cluster.nodes)
    assert len(await (await b.send("tools/call", {"name": "up__echo"})).rest()) == 2
    await a.result("logging/setLevel", level="error")
    assert len(await (await b.send("tools/call", {"name": "up__echo"})).rest()) == 1

    older, newer, session = await a.listen(), await b.listen(), up.seen("tools/call")[0].session
    await up.push("notifications/custom", session, n=1)
    assert (await newer.next())["params"] == {"n": 1}
    newer.close()
    heard = asyncio.create_task(older.next())

    async def falls_back():
        await up.push("notifications/custom", session, n=2)
        return heard.done()

    await eventually(falls_back)
    assert (await heard)["params"] == {"n": 2}

    assert (await a.http_request("DELETE")).status == 200
    assert (await b.send("ping")).status == 404
    await eventually(lambda: session not in up.sessions)

    stream = await cluster.nodes[0].wire("legacy").http_request("GET")
    await stream.line()
    poster = cluster.nodes[1].wire(
        "legacy", path=(await stream.line()).decode().removeprefix("data: ").strip()
    )
    sent = await poster.send("ping")
    assert (sent.status, await stream.next()) == (202, {"jsonrpc": "2.0", "id": sent.id, "result": {}})


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
async def test_a_session_goes_on_after_the_end_of_the_replica_that_made_it(replicas, sdk_server, ending):
    cluster = await replicas({"up": sdk_server("legacy"), "child": unruly()})
    (doomed, survivor), uri = cluster.nodes, "test://watched-resource"
    client = await doomed.connect("legacy")
    assert [text_of(await client.call(name)) for name in ("up__count", "child__count")] == ["1", "1"]
    await client.result("resources/subscribe", uri=uri)
    child = value_of(await client.call("child__pid"))
    asked = await doomed.wire("modern", capabilities=ASKABLE).call("up__ask_name")
    moved = at(survivor, client)
    stream = await moved.listen()
    relayed = await moved.send("tools/call", {"name": "child__sleep", "_meta": {"progressToken": 1}})

    cluster.processes[0].process.send_signal(ending)

    assert outcome_of((await relayed.last())["result"]) == "outcome_unknown"
    assert [text_of(await moved.call(name)) for name in ("up__count", "child__count")] == ["2", "1"]
    await eventually(lambda: not is_running(child))
    assert (await stream.next())["params"] == {"uri": uri}  # since it may have changed meanwhile
    await moved.call("up__touch", uri=uri)
    assert (await stream.next())["params"] == {"uri": uri}
    retry = {
        "name": "up__ask_name",
        "arguments": {},
        "requestState": asked["requestState"],
        "inputResponses": {},
    }
    assert (
        outcome_of(await survivor.wire("modern", capabilities=ASKABLE).result("tools/call", **retry))
        == "outcome_unknown"
    )


@pytest.mark.slow
async def test_every_answered_call_is_recorded_and_run_once_though_a_replica_is_killed(replicas, puppet):
    up = await puppet("legacy")
    cluster = await replicas({"up": {"url": up.url}})
    await cluster.nodes[0].wire("modern").call("up__echo", n="first")
    answered = []

    async def work(worker):
        for n in range(25):
            with suppress(aiohttp.ClientError):
                await cluster.wire("modern").call("up__echo", n=f"{worker}.{n}")
                answered.append(f"{worker}.{n}")

    working = asyncio.gather(*map(work, range(8)))
    await eventually(lambda: len(answered) > 40)
    cluster.processes[0].process.kill()
    await working
    recorded = Counter(event["arguments"]["n"] for event in await cluster.nodes[1].events(limit=1000))
    assert len(answered) > 80 and all(recorded[n] == 1 for n in answered)
    assert set(Counter(turn.params["arguments"]["n"] for turn in up.seen("tools/call")).values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("store_url", ["its own"])
@pytest.mark.parametrize("engine", ["redis", "postgresql"])
async def test_without_the_store_nothing_passes_unchecked_and_then_all_recovers(
    postgres_folder, replicas, engine, store_url
):
    server = durable_server(engine, postgres_folder())
    with server.running():
        cluster = await replicas({"child": unruly()}, store=server.url)
        key = (await cluster.mint(principal="carol"))["key"]
        client = await cluster.connect("legacy", key)
        assert [value_of(await client.call("child__count")) for _ in range(2)] == [1, 2]

    async def statuses():
        answers = [await client.send("ping"), await cluster.wire("modern", key).send("tools/list")]
        answers.append(await cluster.wire("modern", BOB).send("tools/call", {"name": "child__count"}))
        return {answer.status for answer in answers} | {
            (await node.rest("GET", "/ready"))[0] for node in cluster.nodes
        }

    async def are(status):
        return await statuses() == {status}

    await eventually(lambda: are(503))
    assert (await cluster.rest("GET", "/health"))[0] == 200
    with server.running():
        await eventually(lambda: are(200))
        assert [value_of(await client.call("child__count")) for _ in range(2)] == [3, 4]
        assert len(await cluster.events(principal="carol")) == 4


@pytest.mark.slow
async def test_workers_share_a_port_and_a_dead_one_is_replaced(replicas, sdk_server):
    cluster = await replicas({"up": sdk_server("legacy")}, count=1, server={"workers": 2})
    (gateway,) = cluster.processes

    def workers(count):
        pids = [
            line["pid"] for line in map(json.loads, gateway.log.splitlines()) if line["event"] == "listening"
        ]
        return pids if len(pids) == count else None

    first, second = await eventually(lambda: workers(2))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as fresh:
        client = await Harness(fresh, gateway.url).connect("legacy")
        os.kill(second, signal.SIGSTOP)  # so that the first one takes this call
        assert text_of(await client.call("up__count")) == "1"
        os.kill(second, signal.SIGCONT)
        counts = await asyncio.gather(*(client.call("up__count") for _ in range(20)))
        assert sorted(int(text_of(result)) for result in counts) == list(range(2, 22))
        os.kill(first, signal.SIGKILL)
        everyone = await eventually(lambda: workers(3))
        assert text_of(await client.call("up__count")) == "22"
    gateway.process.terminate()
    assert await asyncio.to_thread(gateway.process.wait) == 0
    assert not any(map(is_running, everyone))


async def test_workers_do_not_outlive_their_supervisor(replicas):
    (gateway,) = (await replicas({}, count=1, server={"workers": 2})).processes
    await eventually(lambda: gateway.log.count('"listening"') == 2)
    pids = [line["pid"] for line in map(json.loads, gateway.log.splitlines()) if line["event"] == "listening"]
    gateway.process.kill()
    await eventually(lambda: not any(map(is_running, pids)))
