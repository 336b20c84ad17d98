import asyncio
import base64
import json
import ssl

import pytest
import trustme
from aiohttp import web

from tests.servers.puppet import Failure, Puppet, text
from tests.support.harness import ALICE, BOB
from tests.support.waiting import eventually
from tests.support.wire import ERAS, META, outcome_of, text_of

MIB = 1 << 20


@pytest.mark.parametrize("era", ERAS)
async def test_each_caller_has_its_own_upstream_session(serve, sdk_server, era):
    gateway = await serve({"up": sdk_server("legacy")})
    a, b = await gateway.connect(era), await gateway.connect(era, BOB)
    assert [text_of(await client.call("up__count")) for client in (a, a, b)] == ["1", "2", "1"]
    # A legacy session has its own; modern requests share one per principal and capability set.
    assert text_of(await (await gateway.connect(era)).call("up__count")) == ("1" if era == "legacy" else "3")
    assert text_of(await (await gateway.connect(era, capabilities={"sampling": {}})).call("up__count")) == "1"


async def test_concurrent_first_calls_open_one_session(serve, puppet):
    client = (await serve({"up": (up := await puppet("legacy"))})).wire("modern")
    await asyncio.gather(*(client.call("up__echo") for _ in range(20)))
    assert len({turn.session for turn in up.seen("tools/call")}) == 1


async def test_the_pool_is_bounded_at_the_cost_of_whoever_fills_it(serve, puppet):
    up = await puppet("legacy")
    gateway = await serve({"up": {"url": up.url, "max_sessions": 4}})
    await gateway.wire("modern", BOB).call("up__echo")
    for _ in range(6):
        await (await gateway.connect("legacy")).call("up__echo")
    await eventually(lambda: len(up.sessions) == 4)
    assert up.seen("tools/call")[0].session in up.sessions


async def test_unused_sessions_end_and_all_do_at_shutdown(serve, puppet, clock):
    up = await puppet("legacy")
    gateway = await serve({"up": {"url": up.url, "idle_timeout": "10m"}})
    await gateway.wire("modern").call("up__echo")
    await eventually(lambda: clock.advance(100) or up.seen("tools/call")[0].session not in up.sessions)
    await gateway.wire("modern").call("up__echo")
    await gateway.stop()
    assert not up.sessions


async def test_each_hop_carries_its_own_version(serve, puppet):
    up = await puppet("legacy", version="2025-06-18")
    initialize = up.on["initialize"]

    def strict(turn):
        if turn.params["protocolVersion"] != "2025-06-18":
            raise Failure(-32602, "Unsupported protocol version", supported=["2025-06-18"])
        return initialize(turn)

    up.on["initialize"] = strict
    await (await serve({"up": up})).wire("modern").call("up__echo")
    (call,) = up.seen("tools/call")
    assert call.headers["MCP-Protocol-Version"] == "2025-06-18"
    assert META not in call.body.decode() and "Mcp-Method" not in call.headers


@pytest.mark.parametrize("upstream_era", ERAS)
async def test_no_credential_goes_up_and_no_cookie_comes_down(serve, puppet, upstream_era):
    def sets_cookie(turn):
        reply = {"jsonrpc": "2.0", "id": turn.message["id"], "result": text("ok")}
        return web.json_response(reply, headers={"Set-Cookie": "who=alice"})

    (up := await puppet(upstream_era)).on["tools/call"] = sets_cookie
    gateway = await serve(
        {"up": {"url": up.url.replace("127.0.0.1", "localhost"), "headers": {"Authorization": "Bearer own"}}}
    )
    for token in (ALICE, BOB):
        answer = await gateway.wire("modern", token).send(
            "tools/call", {"name": "up__echo"}, {"x-api-key": token, "Cookie": "a=b"}
        )
        assert text_of((await answer.last())["result"]) == "ok" and "Set-Cookie" not in answer.headers
    for turn in up.turns:
        assert turn.headers["Authorization"] == "Bearer own" and not {"cookie", "x-api-key"} & {
            h.lower() for h in turn.headers
        }


async def test_a_user_in_the_url_becomes_basic_authentication(serve, puppet):
    up = await puppet("modern")
    await (
        (await serve({"up": {"url": up.url.replace("//", "//me:p%40ss@") + "?team=a"}}))
        .wire("modern")
        .call("up__echo")
    )
    (call,) = up.seen("tools/call")
    assert (call.headers["Authorization"], call.request.query["team"]) == (
        f"Basic {base64.b64encode(b'me:p@ss').decode()}",
        "a",
    )


async def test_redirects_are_followed_only_within_the_origin(serve, puppet):
    near, far, elsewhere = [await puppet("modern") for _ in range(3)]
    discover = near.on["server/discover"]
    near.on["server/discover"] = lambda t: (
        discover(t) if t.request.path == "/mcp/" else web.Response(status=307, headers={"Location": "/mcp/"})
    )
    far.on["server/discover"] = lambda turn: web.Response(status=307, headers={"Location": elsewhere.url})
    gateway = await serve({"near": near, "far": far})
    assert await gateway.wire("modern").tool_names() == ["near__echo"]
    assert "another origin" in (await gateway.upstream("far"))["last_error"] and not elsewhere.turns


async def test_an_untrusted_certificate_is_refused(serve, aiohttp_server):
    trustme.CA().issue_cert("127.0.0.1").configure_cert(
        context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    )
    up = await Puppet(aiohttp_server, "modern").start(ssl_context=context)
    gateway = await serve({"up": {"url": up.url.replace("http", "https")}})
    assert "certificate is not trusted" in (await gateway.upstream("up"))["last_error"] and not up.turns


@pytest.mark.parametrize("forgotten", [404, 400])
async def test_a_lost_session_is_opened_again_and_the_call_sent_once_more(serve, puppet, forgotten):
    up = await puppet("legacy")
    client = await (await serve({"up": up})).connect("legacy")
    await client.call("up__echo")
    old, ran = up.seen("tools/call")[0].session, []

    def call(turn):
        if turn.session == old:
            raise Failure(-32000, "No valid session ID provided", forgotten)
        ran.extend([turn] * (turn.method == "tools/call"))
        return text("ran")

    up.on |= {"tools/call": call, "ping": call}
    assert (text_of(await client.call("up__echo")), len(ran)) == ("ran", 1)


async def test_a_server_that_always_forgets_is_not_retried_for_ever(serve, puppet):
    (up := await puppet("legacy")).on["tools/call"] = lambda turn: web.Response(status=404)
    assert (
        outcome_of(await (await serve({"up": up})).wire("modern").call("up__echo")) == "upstream_unavailable"
    )
    assert len(up.seen("tools/call")) == 2


async def hangs(turn):
    await asyncio.Future()


def hangs_up(turn):
    turn.request.transport.close()
    return web.Response()


async def stops_midway(turn):
    await turn.write(b'data: {"jsonrpc":"2.0","id":')
    return turn.stream


async def streams_garbage(turn):
    await turn.write(b"data: {oops\n\n")
    await asyncio.Future()


@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize(
    "fault",
    [
        hangs,
        hangs_up,
        stops_midway,
        streams_garbage,
        lambda turn: web.Response(status=500),
        lambda turn: web.Response(status=502),
        lambda turn: web.Response(status=202),
        lambda turn: web.Response(text="<html>"),
        lambda turn: web.json_response({"jsonrpc": "2.0", "id": "other", "result": {}}),
        lambda turn: web.json_response({"jsonrpc": "2.0", "id": turn.message["id"], "result": 5}),
        lambda turn: web.Response(body=b"[" * 100_000),
    ],
)
async def test_a_call_that_may_have_run_is_never_sent_again_and_harms_no_other(
    serve, puppet, upstream_era, fault
):
    up = await puppet(upstream_era)
    echo, up.on["tools/call"] = up.on["tools/call"], fault
    gateway = await serve({"up": {"url": up.url, "timeout": "1s" if fault is hangs else "1m"}})
    client = gateway.wire("modern")
    assert outcome_of(await client.call("up__echo")) == "outcome_unknown"
    assert len(up.seen("tools/call")) == 1
    up.on["tools/call"] = echo
    assert text_of(await client.call("up__echo")) == "{}"
    assert await gateway.outcomes() == ["upstream_error", "ok"]


async def test_an_upstream_that_has_gone_keeps_its_tools_and_refuses_readably(serve, puppet):
    gateway = await serve({"up": (up := await puppet("modern"))})
    client = gateway.wire("modern")
    await client.call("up__echo")
    await up.stop()
    await eventually(lambda: gateway.get("/v1/whoami"))
    result = await client.call("up__echo")
    assert outcome_of(result) == "upstream_unavailable" and "did not run" in text_of(result)
    assert str(up.port) not in text_of(result) and await client.tool_names() == ["up__echo"]
    await up.start()
    assert text_of(await client.call("up__echo")) == "{}"


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_large_result_is_delivered_and_one_past_the_limit_fails_alone(serve, puppet, era, streamed):
    async def big(turn):
        if streamed:
            await turn.write(b": begin\n\n")
        return text("x" * turn.params["arguments"]["size"])

    (up := await puppet("legacy")).on["tools/call"] = big
    client = await (await serve({"up": up}, limits={"response_bytes": 6 * MIB})).connect(era)
    fits, too_large = await asyncio.gather(
        client.call("up__echo", size=5 * MIB), client.call("up__echo", size=7 * MIB)
    )
    assert len(text_of(fits)) == 5 * MIB
    assert outcome_of(too_large) == "outcome_unknown" and "response_bytes" in text_of(too_large)


async def test_a_broken_legacy_stream_is_resumed_not_repeated(serve, puppet):
    up = await puppet("legacy")
    listen = up.on["GET"]

    async def breaks(turn):
        await turn.write(b"id: e1\nretry: 10\ndata:\n\n")
        return turn.stream

    async def resumes(turn):
        if turn.headers.get("Last-Event-ID") != "e1":
            return await listen(turn)
        reply = {"jsonrpc": "2.0", "id": up.seen("tools/call")[0].message["id"], "result": text("resumed")}
        await turn.write(f"id: e2\ndata: {json.dumps(reply)}\n\n".encode())
        return turn.stream

    up.on |= {"tools/call": breaks, "GET": resumes}
    assert text_of(await (await serve({"up": up})).wire("modern").call("up__echo")) == "resumed"
    assert len(up.seen("tools/call")) == 1


async def test_connections_are_used_again(serve, puppet):
    peers = set()
    (up := await puppet("modern")).on["tools/call"] = lambda turn: (
        peers.add(turn.request.transport) or text("ok")
    )
    client = (await serve({"up": up})).wire("modern")
    for _ in range(20):
        await client.call("up__echo")
    assert len(peers) <= 3


@pytest.mark.parametrize("unasked", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"])
@pytest.mark.parametrize("kept_at_hand", [0, 60])
async def test_a_connection_is_not_used_again_once_it_has_closed_or_spoken_unasked(
    serve, puppet, monkeypatch, unasked, kept_at_hand
):
    monkeypatch.setattr("gateway.upstream.transports.http_pool.RETURN_SECONDS", kept_at_hand)
    peers = []
    (up := await puppet("modern")).on["tools/call"] = lambda turn: (
        peers.append(turn.request.transport) or text("ok")
    )
    client = (gateway := await serve({"up": up})).wire("modern")
    await client.call("up__echo")
    await gateway.events()
    peers[0].write(unasked) if unasked else peers[0].close()
    await gateway.events()  # meanwhile the gateway sees that
    for _ in range(3):  # the pool may have others
        assert text_of(await client.call("up__echo")) == "ok" and peers[-1] is not peers[0]


@pytest.mark.parametrize(
    ("status", "message"), [(400, "Charged, but the checkout session is closed"), (404, "No such order")]
)
async def test_a_tools_own_error_is_not_taken_for_a_lost_session(serve, puppet, status, message):
    def fails(turn):
        raise Failure(-32000, message, status)

    (up := await puppet("legacy")).on["tools/call"] = fails
    error = await (await serve({"up": up})).wire("modern").error("tools/call", name="up__echo")
    assert (error["message"], len(up.seen("tools/call")), up.seen("DELETE")) == (message, 1, [])


async def test_a_temporary_redirect_is_not_remembered(serve, puppet):
    up = await puppet("modern")
    client = (await serve({"up": up})).wire("modern")
    up.on["tools/call"] = lambda turn: web.Response(status=307, headers={"Location": "/maintenance"})
    assert outcome_of(await client.call("up__echo")) == "upstream_unavailable"
    up.on["tools/call"] = lambda turn: text(turn.request.path)
    assert text_of(await client.call("up__echo")) == "/mcp"


async def test_half_an_emoji_costs_one_character(serve, puppet):
    up = await puppet(
        "legacy", [{"name": "echo", "description": "\ud83d", "inputSchema": {"type": "object"}}]
    )
    up.on["tools/call"] = lambda turn: text("\N{GRINNING FACE} \ud83d \ude00 \\ud83d")
    result = await (await serve({"up": up})).wire("modern").call("up__echo")
    assert text_of(result) == "\N{GRINNING FACE} \ufffd \ufffd \\ud83d"


async def test_a_call_still_running_at_the_end_of_the_drain_is_told_so(serve, puppet):
    (up := await puppet("modern")).on["tools/call"] = hangs
    gateway = await serve({"up": up})
    call = asyncio.create_task(gateway.wire("modern").call("up__echo"))
    await eventually(lambda: up.seen("tools/call"))
    await gateway.stop()
    assert outcome_of(await call) == "outcome_unknown" and "shut down" in text_of(await call)
