"""The gateway as an OAuth protected resource."""

import asyncio
import re

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.servers.identity_provider import AUDIENCE
from tests.support.harness import TOKENS
from tests.support.ports import free_port

WELL_KNOWN = "/.well-known/oauth-protected-resource"


def challenge(response):
    return dict(re.findall(r'(\w+)="([^"]*)"', response.headers["WWW-Authenticate"]))


@pytest.mark.parametrize(
    ("mode", "path", "tool"),
    [("auto", "/mcp", "up__echo"), ("legacy", "/mcp", "up__echo"), ("auto", "/mcp/up", "echo")],
)
async def test_the_official_client_signs_in_from_a_bare_401(serve, provider, puppet, http, mode, path, tool):
    port = free_port()
    base = f"http://127.0.0.1:{port}"
    issuer = provider.settings(audience=f"{base}/mcp", required_scopes=["mcp:tools"])
    gateway = await serve(
        {"up": await puppet("modern")},
        server={"port": port, "public_url": base},
        auth={"jwt": [issuer], "tokens": TOKENS},
    )
    visits = []

    async def browse(url):
        visits.append(asyncio.ensure_future(http.get(url)))

    async with (
        httpx2.AsyncClient(auth=BrowserAuth("test", open_url=browse), trust_env=False) as signing_in,
        Client(streamable_http_client(base + path, http_client=signing_in), mode=mode) as client,
    ):
        assert (await client.call_tool(tool, {"a": 1})).content[0].text == '{"a": 1}'
    (await visits[0]).release()
    (issued,) = provider.issued
    assert issued.asked["resource"] == base + path and "code_verifier" in issued.asked
    assert [event["principal"] for event in await gateway.events()] == ["sso:ada"]


@pytest.mark.parametrize(
    "public_url", ["https://mcp.example.com", "https://mcp.example.com/", "https://example.com/ai/"]
)
async def test_challenge_and_metadata_use_the_public_url_exactly(serve, provider, puppet, http, public_url):
    gateway = await serve(
        {"up": await puppet("modern")}, server={"public_url": public_url}, auth={"jwt": [provider.settings()]}
    )
    base, spoofed = public_url.rstrip("/"), {"X-Forwarded-Host": "evil.example", "X-Forwarded-Proto": "http"}
    for path in ("/mcp", "/mcp/", "/mcp/up", "/mcp/up/"):
        async with http.post(gateway.url + path, headers=spoofed) as response:
            assert (response.status, challenge(response)) == (
                401,
                {"resource_metadata": base + WELL_KNOWN + path},
            )
        metadata = await gateway.get(WELL_KNOWN + path, None)
        assert (metadata["resource"], metadata["authorization_servers"]) == (base + path, [provider.url])
    assert (await gateway.get(WELL_KNOWN, None))["resource"] == f"{base}/mcp"
    assert (await gateway.rest("GET", f"{WELL_KNOWN}/mcp/nowhere", None))[0] == 404
    async with http.post(f"{gateway.url}/mcp/%22%0d%0a") as response:
        assert challenge(response) == {"resource_metadata": f"{base}{WELL_KNOWN}/mcp"}


async def test_without_an_issuer_nothing_points_to_oauth(serve, http):
    gateway = await serve()
    async with http.post(f"{gateway.url}/mcp") as response:
        assert response.headers["WWW-Authenticate"] == "Bearer"
    assert (await gateway.rest("GET", f"{WELL_KNOWN}/mcp", None))[0] == 404


async def test_a_missing_scope_is_403_and_names_all_that_are_needed(serve, provider):
    gateway = await serve(auth={"jwt": [provider.settings(required_scopes=["read", "write"])]})
    answer = await gateway.wire("modern", provider.jwt(scope="read")).send("tools/list")
    assert answer.status == 403
    assert challenge(answer).items() >= {"error": "insufficient_scope", "scope": "read write"}.items()
    assert (await gateway.wire("modern", provider.jwt(scope="write read")).send("tools/list")).status == 200


async def test_a_token_for_one_upstreams_endpoint_opens_no_other(serve, provider, puppet):
    upstream = await puppet("modern")
    gateway = await serve({"a": upstream, "b": upstream}, auth={"jwt": [provider.settings()]})
    token = provider.jwt(aud=f"{AUDIENCE}/a")
    answers = [
        await gateway.wire("modern", token, path).send("tools/list") for path in ("/mcp/a", "/mcp/b", "/mcp")
    ]
    assert [answer.status for answer in answers] == [200, 401, 401]
    assert (await gateway.rest("GET", "/v1/whoami", token))[0] == 401
