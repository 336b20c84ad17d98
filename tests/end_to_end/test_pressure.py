"""One caller's large messages, under a small `limits.bytes_in_flight`."""

import asyncio
import json

import aiohttp
import pytest

from gateway.base import in_flight
from gateway.http import reply
from tests.servers.puppet import text, tool
from tests.support.harness import ADMIN, ALICE, FAY
from tests.support.processes import unruly
from tests.support.waiting import eventually
from tests.support.wire import ERAS, TASKS, outcome_of, receipt_of, text_of

MIB = 1 << 20
LIMITS = {"bytes_in_flight": 4 * MIB}
LARGE = 6 * MIB  # more than the limit, and than a socket's buffers


@pytest.fixture
async def up(puppet):
    async def call(turn):
        arguments = turn.params["arguments"]
        if "wait" in arguments:
            await server.release.wait()
        if "stream" in arguments:
            await turn.write(b": open\n\n")
        return text("x" * arguments.get("size", 1))

    server = await puppet("modern", [tool("big")])
    server.on["tools/call"], server.release = call, asyncio.Event()
    return server


@pytest.fixture
async def stalled():
    """Makes a client that reads only the start of each answer."""
    async with aiohttp.ClientSession(read_bufsize=1024) as http:

        async def connect(gateway, era):
            client = await gateway.connect(era)
            client.http = http
            return client

        yield connect


async def held_bytes(gateway):
    async with gateway.http.get(f"{gateway.url}/metrics", headers={"X-API-Key": ADMIN}) as response:
        lines = (await response.text()).splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("mcp_gateway_bytes_in_flight"))


async def until_nothing_is_held(gateway):
    async def is_so():
        return await held_bytes(gateway) == 0

    await eventually(is_so)


def dropped(logs):
    return [line["principal"] for line in logs if line["event"] == "dropped a client that does not keep up"]


@pytest.mark.parametrize("era", ERAS)
async def test_a_request_beyond_its_share_waits_briefly_and_is_then_refused_unrun(
    serve, up, era, monkeypatch
):
    monkeypatch.setitem(in_flight.WAIT_SECONDS, "request", 0.1)
    gateway = await serve({"up": up}, limits=LIMITS)
    client = await gateway.connect(era)
    running = asyncio.gather(*(client.call("up__big", wait="x" * size) for size in (LARGE, MIB)))
    await eventually(lambda: up.seen("tools/call"))
    refused = await client.send("tools/call", {"name": "up__big", "arguments": {"text": "x" * LARGE}})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert "limits.bytes_in_flight" in (await refused.last())["error"]["message"]
    assert (await gateway.rest("POST", "/v1/keys", data=b" " * LARGE))[0] == 429
    assert text_of(await client.call("up__big")) == "x"
    assert text_of(await gateway.wire("modern", FAY).call("up__big", text="x" * MIB)) == "x"
    up.release.set()
    await running
    assert len(up.seen("tools/call")) == 4
    assert text_of(await client.call("up__big", text="x" * LARGE)) == "x"
    await until_nothing_is_held(gateway)


async def test_a_compressed_body_counts_by_what_it_holds(serve, up, http):
    gateway = await serve({"up": up}, limits=LIMITS)
    client = gateway.wire("legacy")
    message = client.message("tools/call", {"name": "up__big", "arguments": {"wait": "x" * LARGE}})
    call = asyncio.create_task(http.post(client.url, json=message, headers=client.headers(), compress="gzip"))
    await eventually(lambda: up.seen("tools/call"))
    assert await held_bytes(gateway) >= LARGE - in_flight.UNCOUNTED_BYTES
    call.cancel()  # which does not end a legacy call
    assert await held_bytes(gateway) >= LARGE - in_flight.UNCOUNTED_BYTES
    up.release.set()
    await until_nothing_is_held(gateway)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("way", ["json", "stream", "stdio"])
async def test_results_wait_at_their_server_and_a_stalled_reader_gives_way(
    serve, up, stalled, logs, clock, era, way
):
    gateway = await serve({"up": unruly() if way == "stdio" else up}, limits=LIMITS)
    arguments = {"size": LARGE, way: True}
    unread = await (await stalled(gateway, era)).send(
        "tools/call", {"name": "up__big", "arguments": arguments}
    )
    clock.advance(2 * reply.STALL_SECONDS)
    assert await held_bytes(gateway) >= LARGE - in_flight.UNCOUNTED_BYTES and not dropped(
        logs
    )  # nobody waits
    other = await gateway.connect(era, FAY)
    results = await asyncio.gather(*(other.call("up__big", **arguments) for _ in range(3)))
    assert all(len(text_of(result)) >= LARGE for result in results) and dropped(logs) == ["alice"]
    unread.close()
    await until_nothing_is_held(gateway)


@pytest.mark.parametrize("way", ["json", "stream", "stdio"])
async def test_a_result_that_finds_no_room_says_so_and_its_server_goes_on(
    serve, up, stalled, monkeypatch, way
):
    monkeypatch.setitem(in_flight.WAIT_SECONDS, "result", 0.1)
    gateway = await serve({"up": unruly() if way == "stdio" else up}, limits=LIMITS)
    call = {"name": "up__big", "arguments": {"size": LARGE, way: True}}
    unread = await (await stalled(gateway, "modern")).send("tools/call", call)
    lost = await gateway.wire("modern").result("tools/call", **call)
    assert outcome_of(lost) == "outcome_unknown" and "limits.bytes_in_flight" in text_of(lost)
    assert "x" in text_of(await gateway.wire("modern").call("up__big", size=1))
    unread.close()
    await until_nothing_is_held(gateway)


async def test_a_stored_result_is_not_loaded_until_there_is_room_for_it(serve, up, stalled, monkeypatch):
    monkeypatch.setitem(in_flight.WAIT_SECONDS, "result", 0.1)
    rules = [{"tools": ["*"], "effect": "approve"}]
    gateway = await serve({"up": up}, rules, limits=LIMITS, approvals={"hold": "1ms"})
    client = gateway.wire("modern")
    await gateway.decide(held := receipt_of(await client.call("up__big", size=LARGE)))
    assert len(text_of(await client.collect(held))) == LARGE
    wait = {"name": "action__wait", "arguments": {"decision_id": held}}
    unread = await (await stalled(gateway, "modern")).send("tools/call", wait)
    assert outcome_of(await client.collect(held)) == "rate_limited"
    unread.close()
    await until_nothing_is_held(gateway)
    assert len(text_of(await client.collect(held))) == LARGE and len(up.seen("tools/call")) == 1


async def test_an_unread_page_of_the_rest_api_counts_too(serve, up, logs):
    gateway = await serve({"up": up}, limits=LIMITS, activity={"arguments": "full"})
    await gateway.wire("modern").call("up__big", text="x" * LARGE)
    http = aiohttp.ClientSession(read_bufsize=1024, headers={"X-API-Key": ALICE})
    async with http, http.get(f"{gateway.url}/v1/activity"):
        assert await held_bytes(gateway) >= LARGE
        assert len(await gateway.events()) == 1 and dropped(logs) == ["alice"]


async def test_two_processes_that_relay_to_each_other_do_not_wait_for_each_other(serve):
    nodes = [await serve({"up": unruly()}, limits=LIMITS) for _ in range(2)]
    for node, token in zip(nodes, (ALICE, FAY), strict=True):
        await node.wire("modern", token).call("up__pid")
    crossed = [node.wire("modern", token) for node, token in zip(nodes, (FAY, ALICE), strict=True)]
    results = await asyncio.gather(*(client.call("up__big", size=LARGE) for client in crossed * 2))
    assert all(len(text_of(result)) > LARGE for result in results)
    for node in nodes:
        await until_nothing_is_held(node)


async def test_on_a_shared_child_a_caller_past_its_share_loses_its_result_and_holds_up_nobody(serve, stalled):
    gateway = await serve({"up": unruly(isolation="shared")}, limits={"bytes_in_flight": 20 * MIB})
    slow, call = await stalled(gateway, "modern"), {"name": "up__big", "arguments": {"size": LARGE}}
    unread = [await slow.send("tools/call", call) for _ in range(2)]
    assert outcome_of(await gateway.wire("modern").result("tools/call", **call)) == "outcome_unknown"
    assert len(text_of(await gateway.wire("modern", FAY).result("tools/call", **call))) > LARGE
    for answer in unread:
        answer.close()


async def test_answers_on_an_unread_http_sse_stream_wait_for_room_too(serve, puppet, stalled):
    gateway = await serve({"up": await puppet("modern", [tool("a", description="x" * MIB)])}, limits=LIMITS)
    slow = await stalled(gateway, "modern")
    stream = await slow.http.get(slow.url, headers={"X-API-Key": ALICE, "Accept": "text/event-stream"})
    path = (await stream.content.readuntil(b"\n\n")).split(b"data: ")[1].strip().decode()
    poster = gateway.wire("legacy", path=path, version="2024-11-05")
    for _ in range(20):
        assert (await poster.send("tools/list")).status == 202
    assert await gateway.wire("modern", FAY).tool_names() == ["up__a"]
    assert MIB < await held_bytes(gateway) < LIMITS["bytes_in_flight"] + 2 * MIB
    stream.close()
    await until_nothing_is_held(gateway)


async def test_polling_a_task_holds_only_its_last_answer(serve, puppet, monkeypatch):
    monkeypatch.setattr("gateway.upstream.adapters.polling.POLL_BOUNDS", (0, 0))
    up, task = await puppet("modern", extensions=TASKS["extensions"]), {"taskId": "t", "pollIntervalMs": 1}
    up.on["tools/call"] = lambda turn: task | {"resultType": "task", "status": "working"}
    working, done = (
        {"status": "working", "statusMessage": "x" * 200_000},
        {"status": "completed", "result": text("done")},
    )
    up.on["tasks/get"] = lambda turn: task | (working if len(up.seen("tasks/get")) < 40 else done)
    gateway = await serve({"up": up}, limits=LIMITS | {"response_bytes": MIB})
    assert text_of(await gateway.wire("modern").call("up__echo")) == "done"


async def test_a_stream_cannot_keep_the_place_beyond_the_limit(serve, up):
    client = (await serve({"up": up}, limits=LIMITS)).wire("modern")
    assert (
        await client.send("subscriptions/listen", {"notifications": {}, "pad": "x" * LARGE})
    ).status == 429


async def begin_request(gateway, token):
    client = gateway.wire("legacy", token)
    body = json.dumps(client.message("tools/call", {"name": "up__big", "arguments": {}})).encode()
    headers = client.headers({"Host": "127.0.0.1", "Content-Length": len(body)})
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + body[:10])
    return reader, writer, body[10:]


async def test_at_shutdown_a_body_that_is_arriving_may_finish_and_one_that_does_not_is_answered(
    serve, up, monkeypatch
):
    monkeypatch.setattr("gateway.server.serving.ARRIVAL_SECONDS", 0.5)
    gateway = await serve({"up": up}, server={"drain": "1h"})
    await gateway.wire("modern").call("up__big")
    prompt, late, stranger = [await begin_request(gateway, token) for token in (ALICE, ALICE, "wrong")]
    assert b" 401 " in await stranger[0].readline()
    stopping = asyncio.create_task(gateway.stop())
    await asyncio.sleep(0.05)
    prompt[1].write(prompt[2])
    async with asyncio.timeout(8):  # aiohttp would wait ten seconds for the stranger's body
        await stopping
    assert b" 200 " in await prompt[0].read()
    assert b" 503 " in (answer := await late[0].read()) and b"shutting_down" in answer
    for _, writer, _ in (prompt, late, stranger):
        writer.close()
