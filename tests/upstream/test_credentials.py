"""What the gateway shows its upstreams."""

import ssl

import jwt
import pytest
import trustme
from aiohttp import web

from tests.servers.identity_provider import CLIENT
from tests.servers.puppet import text, tool
from tests.support.harness import ALICE, BOB
from tests.support.waiting import eventually
from tests.support.wire import ERAS, outcome_of, text_of


def with_oauth(upstream, provider, **more):
    oauth = {"token_url": f"{provider.url}/token", "scopes": ["a", "b"], **CLIENT, **more}
    return {"up": {"url": upstream.url, "oauth": oauth}}


@pytest.mark.parametrize(
    ("era", "method"), [("modern", "client_secret_basic"), ("legacy", "client_secret_post")]
)
async def test_an_access_token_is_fetched_once_and_renewed_in_time(
    serve, puppet, provider, clock, era, method
):
    upstream = await puppet(era)
    upstream.on["tools/call"] = lambda turn: text(turn.headers["Authorization"].removeprefix("Bearer "))
    client = await (await serve(with_oauth(upstream, provider, auth_method=method))).connect("modern")
    used = {text_of(await client.call("up__echo")) for _ in range(3)}
    (first,) = provider.issued
    assert used == {first.token} and (first.asked["scope"], first.asked["resource"]) == ("a b", upstream.url)
    assert all("Authorization" in turn.headers for turn in upstream.turns)
    clock.advance(601)
    assert text_of(await client.call("up__echo")) == provider.issued[1].token


async def test_a_token_that_the_server_refuses_is_replaced_and_the_call_sent_again(serve, puppet, provider):
    upstream = await puppet("modern")
    upstream.on["tools/call"] = lambda turn: (
        web.Response(status=401) if provider.issued[0].token in turn.headers["Authorization"] else text("ran")
    )
    client = await (await serve(with_oauth(upstream, provider))).connect("modern")
    assert text_of(await client.call("up__echo")) == "ran" and len(provider.issued) == 2
    upstream.on["tools/call"] = lambda turn: web.Response(status=401)
    assert {outcome_of(await client.call("up__echo")) for _ in range(10)} == {"upstream_unavailable"}
    assert len(provider.issued) < 8


async def test_a_wrong_client_secret_is_reported_and_nothing_is_sent(serve, puppet, provider):
    upstream = await puppet("modern")
    gateway = await serve(with_oauth(upstream, provider, client_secret="not the right secret"))
    assert "invalid_client" in (await gateway.upstream("up"))["last_error"] and not upstream.turns


@pytest.mark.parametrize("era", ERAS)
async def test_a_forwarded_identity_verifies_and_lists_are_personal(serve, puppet, era):
    upstream = await puppet(era)
    settings = {"up": {"url": upstream.url, "forward_identity": True}}

    def who(turn):
        return jwt.decode(turn.headers["X-Gateway-Identity"], options={"verify_signature": False})["sub"]

    upstream.on["tools/list"] = lambda turn: {"tools": [tool("echo"), tool(f"of_{who(turn)[:5]}")]}
    upstream.on["tools/call"] = lambda turn: text(turn.headers["X-Gateway-Identity"])
    gateway, replica = [await serve(settings, server={"public_url": "https://gw.example"}) for _ in range(2)]
    (key,) = jwt.PyJWKSet.from_dict(await replica.get("/.well-known/jwks.json", None)).keys
    for token, name, owner in ((ALICE, "alice", None), (BOB, "bob", "alice")):
        client = await gateway.connect("modern", token)
        listed = await client.result("tools/list")
        assert (listed["tools"][1]["name"], listed["cacheScope"]) == (f"up__of_{name}", "private")
        answer = await client.send("tools/call", {"name": "up__echo"}, {"X-Gateway-Identity": "forged"})
        signed = text_of((await answer.last())["result"])
        claims = jwt.decode(signed, key, ["ES256"], audience=upstream.url, issuer="https://gw.example")
        assert (claims["sub"], claims["owner"], claims["exp"] - claims["iat"]) == (name, owner, 120)
    assert {who(turn) for turn in upstream.turns} == {"alice", "bob", "https://gw.example"}


async def test_a_private_authority_and_a_client_certificate(serve, puppet, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("gateway.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    upstream = await puppet("modern")
    await upstream.stop()
    await upstream.start(ssl_context=tls)
    url = upstream.url.replace("http:", "https:")
    choices = {
        "both": {"ca": "ca.pem", "cert": "own.pem"},
        "no-cert": {"ca": "ca.pem"},
        "no-ca": {"cert": "own.pem"},
    }
    gateway = await serve({name: {"url": url, "tls": choice} for name, choice in choices.items()})
    client = await gateway.connect("modern")
    assert await eventually(client.tool_names) == ["both__echo"]
    assert text_of(await client.call("both__echo", a=1)) == '{"a": 1}'
    assert "not trusted" in (await gateway.upstream("no-ca"))["last_error"]
