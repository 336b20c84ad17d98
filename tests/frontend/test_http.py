"""What both eras have in common: content negotiation, origins, and the limits."""

import asyncio
import io
import json
import ssl
from email.utils import parsedate
from http.client import parse_headers

import pytest
import trustme

from gateway.settings.document import ConfigError
from tests.support.harness import ALICE, BOB
from tests.support.wire import ERAS

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


async def test_probes_need_no_credential_and_take_any_host(serve, http):
    gateway = await serve()
    for method, path in (("GET", "/health"), ("POST", "/health"), ("GET", "/ready")):
        async with http.request(method, gateway.url + path, headers={"Host": "pod.test"}) as response:
            assert response.status == 200


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/nowhere", 404, "not_found"),
        ("POST", "/mcp/nowhere", 404, "unknown_upstream"),
        ("PUT", "/mcp", 405, "method_not_allowed"),
    ],
)
async def test_errors_outside_json_rpc_have_one_shape(serve, method, path, status, code):
    answered, body = await (await serve()).rest(method, path)
    assert (answered, body["error"]["code"]) == (status, code) and body["error"]["message"]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "Application/JSON; charset=utf-8"}, 200),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": None}, 415),
        ({"Accept": None}, 200),
        ({"Accept": "text/event-stream"}, 200),
        ({"Accept": "text/html"}, 406),
        ({"MCP-Protocol-Version": "1999-01-01"}, 400),
        ({"Origin": "http://localhost:5173"}, 200),
        ({"Origin": "http://[::1]:5173"}, 200),
        ({"Origin": "https://mcp.example.com"}, 200),
        ({"Origin": "https://app.example.com"}, 200),
        ({"Origin": "http://app.example.com"}, 403),
        ({"Origin": "http://localhost.evil.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "mcp.example.com"}, 200),
        ({"Host": "evil.test"}, 403),
        ({"Host": "localhost@evil.test"}, 403),
    ],
)
async def test_headers_decide_admission(serve, era, headers, status):
    server = {
        "public_url": "https://mcp.example.com",
        "cors": {"allow_origins": ["https://App.example.com/"]},
    }
    assert (await (await serve(server=server)).wire(era).send("tools/list", {}, headers)).status == status


@pytest.mark.parametrize("era", ERAS)
async def test_a_notification_gets_an_empty_202(serve, era):
    answer = await (await (await serve()).connect(era)).notify("notifications/initialized")
    assert (answer.status, await answer.response.read()) == (202, b"")


async def test_cors_covers_preflights_errors_and_streams(serve):
    gateway = await serve(server={"cors": {"allow_origins": ["*"]}})
    origin, client = {"Origin": "https://any.test"}, await gateway.connect("legacy")
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "mcp-param-region, x-other",
    }
    preflight = await gateway.wire("modern", None).http_request("OPTIONS", headers=origin | asked)
    allowed = preflight.headers["Access-Control-Allow-Headers"].lower().split(", ")
    assert {"authorization", "x-api-key", "mcp-name", "mcp-param-region"} <= set(
        allowed
    ) and "x-other" not in allowed
    for answer in (
        preflight,
        await gateway.wire("legacy", None).post(PING, origin),
        await client.http_request("GET", headers=origin),
    ):
        assert answer.headers["Access-Control-Allow-Origin"] == "*"
        assert "WWW-Authenticate" in answer.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"", -32700, "not valid JSON"),
        (b'{"jsonrpc": "2.0", ', -32700, "not valid JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":"\xff"}}', -32700, "UTF-8"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":NaN}}', -32700, "not valid JSON"),
        (b"7", -32600, "object"),
        (b"[]", -32600, "batch"),
        ({"id": 1, "method": "ping"}, -32600, "jsonrpc"),
        (PING | {"jsonrpc": "1.0"}, -32600, "jsonrpc"),
        (PING | {"id": None}, -32600, "null"),
        (PING | {"id": True}, -32600, "$.id"),
        (PING | {"method": 5}, -32600, "$.method"),
        (PING | {"params": [1]}, -32600, "$.params"),
        ({"jsonrpc": "2.0", "id": 1}, -32600, "method"),
        pytest.param(b"[" * 100_000, -32600, "nested", id="abyss"),
    ],
)
async def test_a_malformed_body_gets_400_and_its_cause(serve, era, body, code, cause):
    answer = await (await serve()).wire(era).post(body)
    error = (await answer.last())["error"]
    assert (answer.status, error["code"]) == (400, code) and cause in error["message"]


async def test_a_byte_order_mark_is_no_fault(serve):
    assert (await (await serve()).wire("legacy").post(json.dumps(PING).encode("utf-8-sig"))).status == 200


@pytest.mark.parametrize("padding", [0, 300_000])
async def test_the_depth_limit_is_exact(serve, padding):
    client = (await serve(limits={"json_depth": 10})).wire("legacy")
    for depth, status in ((8, 200), (9, 400)):  # inside the message and its params
        answer = await client.send("ping", {"a": json.loads("[" * depth + "]" * depth), "b": "[" * padding})
        assert answer.status == status
    assert "limits.json_depth" in (await answer.last())["error"]["message"]


async def test_the_size_limit_is_exact_and_covers_bodies_of_unstated_length(serve, http):
    client = (await serve(limits={"request_bytes": 1000})).wire("legacy")
    body = json.dumps(PING).encode().ljust(1000)
    assert (await client.post(body)).status == 200
    assert await (await client.post(body + b" ")).error() == (413, "request_too_large")

    async def chunks():
        yield body
        yield b" "

    async with http.post(client.url, data=chunks(), headers=client.headers()) as response:
        assert response.status == 413


async def test_too_many_requests_get_429_for_that_principal_only(serve, clock, monkeypatch):
    gateway = await serve(limits={"requests_per_second": 3})
    frozen = clock.now()
    monkeypatch.setattr(clock, "now", lambda: frozen)
    answers = [await gateway.wire("modern").send("tools/call", {"name": "x"}) for _ in range(4)]
    assert [answer.status for answer in answers] == [200, 200, 200, 429]
    assert answers[-1].headers["Retry-After"] == "1"
    assert (await gateway.outcomes())[-1] == "rate_limited"
    assert (await gateway.wire("modern", BOB).send("tools/list")).status == 200
    frozen += 1
    assert (await gateway.wire("modern").send("tools/list")).status == 200


async def test_open_streams_count_against_a_limit(serve):
    client = (await serve(limits={"open_requests": 2})).wire("modern")
    streams = [await client.listen() for _ in range(2)]
    assert await (await client.send("tools/list")).error() == (429, "rate_limited")
    assert all(stream.status == 200 for stream in streams)


async def test_tls(serve, http, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    gateway = await serve(server={"tls": {"cert": "cert.pem", "key": "key.pem"}})
    authority.configure_trust(context := ssl.create_default_context())
    async with http.get(f"https://127.0.0.1:{gateway.port}/health", ssl=context) as response:
        assert response.status == 200
    with pytest.raises(ConfigError, match="not a matching PEM pair"):
        await serve(server={"tls": {"cert": "key.pem", "key": "key.pem"}})


async def test_a_port_in_use_is_a_clear_error(serve):
    with pytest.raises(ConfigError, match="already in use"):
        await serve(server={"port": (await serve()).port})


async def test_a_reply_is_framed_alike_on_a_kept_a_closing_and_an_http_1_0_connection(serve):
    gateway = await serve()
    body = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
    fixed = f"Host: localhost\r\nAuthorization: Bearer {ALICE}\r\nContent-Type: application/json\r\n"
    for last in ("HTTP/1.1\r\nConnection: close", "HTTP/1.0"):
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        for version in ("HTTP/1.1", "HTTP/1.1", last):
            writer.write(f"POST /mcp {version}\r\n{fixed}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        for _ in range(3):
            assert b" 200 OK" in await reader.readline()
            headers = parse_headers(io.BytesIO(await reader.readuntil(b"\r\n\r\n")))
            assert headers["Content-Type"] == "application/json" and parsedate(headers["Date"])
            assert json.loads(await reader.readexactly(int(headers["Content-Length"])))["result"] == {}
        assert await reader.read() == b""
        writer.close()
