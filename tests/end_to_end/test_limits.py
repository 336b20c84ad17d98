"""Each limit on size at its default, just under and well over, in a process whose memory is capped."""

import json
import resource
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from tests.servers.puppet import text
from tests.support.harness import ADMIN, TOKENS, Harness, policy_with
from tests.support.processes import GatewayProcess
from tests.support.wire import outcome_of, text_of

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
MIB = 1 << 20
CAP = 600 * MIB
RULES = [
    {"tools": ["up__echo"], "when": "has(args.held)", "effect": "approve"},
    {"tools": ["*"], "effect": "allow"},
]


@pytest.fixture
async def capped(tmp_path, puppet, http):
    async def answer(turn):
        size = turn.params["arguments"].get("size", 1)
        if size < 100 * MIB:
            return text("x" * size)
        stream = web.StreamResponse(headers={"Content-Type": turn.params["arguments"]["kind"]})
        await stream.prepare(turn.request)
        with suppress(ConnectionError):
            await stream.write(b"data: ")
            for _ in range(size // MIB):
                await stream.write(b"x" * MIB)
        return stream

    (up := await puppet("modern")).on["tools/call"] = answer
    config = {"auth": {"tokens": TOKENS}, "upstreams": {"up": {"url": up.url}}, "approvals": {"hold": "1ms"}}
    with GatewayProcess(tmp_path, config | {"policy": policy_with(tmp_path, RULES)}).running() as gateway:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (CAP, CAP))
        yield (harness := Harness(http, gateway.url))
        assert text_of(await harness.wire("modern").call("up__echo")) == "x"
    assert "MemoryError" not in gateway.log


async def test_requests(capped, http):
    client = capped.wire("legacy", version="2025-03-26")
    assert text_of(await client.call("up__echo", text="x" * (16 * MIB - 200))) == "x"

    async def gigabyte():
        for _ in range(1024):
            yield b" " * MIB

    with suppress(aiohttp.ClientConnectionError):  # it may hang up before we have read its answer
        async with http.post(client.url, data=gigabyte(), headers=client.headers()) as refused:
            assert refused.status == 413

    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"up__echo",%b}}'
    keys = b",".join(b'"%x":0' % n for n in range(1_400_000))
    for body in (
        call % b'"arguments":{"a":%b}' % (b"[" * 8_000_000 + b"]" * 8_000_000),
        call % b'"arguments":{"a":[%b0]}' % (b"[]," * 5_000_000),
        call % keys,
        b"[%b0]" % (b"0," * 8_000_000),
    ):
        assert (await client.post(body)).status == 413
    for body in (
        call % b'"arguments":{"a":%b}' % (b"[" * 900_000 + b"]" * 900_000),
        b"[%b0]" % (b"0," * 900_000),
    ):
        assert (await client.post(body)).status == 400
    numbers = call % b'"arguments":{"a":[%b0]}' % (b"0.1234567890123," * 900_000)
    assert text_of((await (await client.post(numbers)).last())["result"]) == "x"
    for count, status in ((100, 200), (101, 400)):
        assert (await client.post([client.message("ping") for _ in range(count)])).status == status


async def test_results(capped, http):
    client = capped.wire("modern")
    assert len(text_of(await client.call("up__echo", size=64 * MIB - 200))) == 64 * MIB - 200
    for kind in ("application/json", "text/event-stream"):
        assert outcome_of(await client.call("up__echo", size=1024 * MIB, kind=kind)) == "outcome_unknown"


async def test_what_is_stored(capped):
    client = capped.wire("modern")
    for size, code in ((MIB - 100, "pending_approval"), (15 * MIB, "denied")):
        assert outcome_of(await client.call("up__echo", held="x" * size)) == code
    for size, refused in ((32_000, None), (15 * MIB, True)):
        assert (await client.call("memory__remember", memory="x" * size)).get("isError") is refused
    body = json.dumps({"principal": "carol", "groups": ["g"] * 3_000_000}).encode()
    assert (await capped.rest("POST", "/v1/keys", ADMIN, data=body))[0] == 400
