"""Each refusal that the specification's page "Authorization Security Considerations" names, by its heading.

A case does one thing wrong, and returns the refusal that it got.
"""

import re
from types import SimpleNamespace

import pytest

from gateway.auth.oauth_server.codes import CODE_SECONDS
from gateway.auth.oauth_server.tokens import GRACE_SECONDS
from gateway.settings.document import ConfigError
from tests.servers.client_site import ClientSite
from tests.support.harness import ALICE, FAY
from tests.support.oauth import CALLBACK, OAUTH, OAuthClient, answer_of, challenge_of, status_with

WEB = "https://chat.example.com/callback"
INVALID_TOKEN = (401, "invalid_token")


def refusal(answer):
    """A page keeps the person here, and a redirect tells the client."""
    if answer.json is not None:
        return answer.status, answer.json.get("error")
    if answer.status == 303:
        assert "code" not in answer.location.query and answer.location.query["iss"]
        return "redirect", answer.location.query["error"]
    return "page", re.search(r"<code>(\w+)</code>", answer.text)[1]


async def used_at(world, token, path="/mcp"):
    async with world.gateway.http.post(
        world.gateway.url + path, headers=token and {"Authorization": f"Bearer {token}"}
    ) as got:
        error = re.search(r'error="(\w+)"', got.headers.get("WWW-Authenticate", ""))
        return got.status, error and error[1]


def asking(registered=CALLBACK, **changes):
    async def case(world):
        return refusal(
            await (await OAuthClient(world.gateway, redirect_uri=registered).register()).ask(**changes)
        )

    return case


def registering(uri):
    async def case(world):
        return refusal(await world.client.try_to_register(redirect_uris=[uri]))

    return case


def redeeming(**changes):
    async def case(world):
        code = await world.client.code(world.alice)
        stated = {name: value and value.format(base=world.client.base) for name, value in changes.items()}
        refused = refusal(await world.client.redeem(code, **stated))
        assert (await world.client.redeem(code)).status == 200  # so that was the only fault
        return refused

    return case


def publishing(url="{url}", networks=("127.0.0.0/8",), fetched=1, **changes):
    async def case(world):
        await world.gateway.reconfigure(auth=OAUTH | {"oauth": {"enabled": True, "allow_networks": networks}})
        site = await ClientSite(world.aiohttp_server).start()
        client = OAuthClient(world.gateway, url.format(url=site.url, port=site.port))
        site.document |= {"client_id": client.id} | changes
        refused = refusal(await client.ask())
        assert site.hits == fetched
        return refused

    return case


def bound_token_at(path):
    async def case(world):
        await world.client.sign_in(world.alice, resource=f"{world.client.base}/mcp/up")
        assert await world.gateway.wire("modern", world.client.token, "/mcp/up").tool_names() == ["echo"]
        return await used_at(world, world.client.token, path)

    return case


async def refresh_for_a_wider_resource(world):
    await world.client.sign_in(world.alice, resource=f"{world.client.base}/mcp/up")
    return refusal(await world.client.try_to_refresh(resource=f"{world.client.base}/mcp"))


async def token_for_another_audience(world):
    await world.gateway.reconfigure(auth=OAUTH | {"jwt": [world.provider.settings()]})
    assert await status_with(world.gateway, world.provider.jwt()) == 200
    return await used_at(world, world.provider.jwt(aud="https://other.example.com/mcp"))


async def expired_token(world):
    await world.client.sign_in(world.alice)
    world.clock.advance(3601)
    return await used_at(world, world.client.token)


async def token_in_the_query(world):
    return await used_at(world, None, f"/mcp?access_token={(await world.client.sign_in(world.alice)).token}")


async def refresh_token_as_a_bearer(world):
    return await used_at(world, (await world.client.sign_in(world.alice)).refresh_token)


async def access_token_as_a_refresh_token(world):
    return refusal(await world.client.try_to_refresh((await world.client.sign_in(world.alice)).token))


def reusing(refreshes, wait):
    async def case(world):
        first = (await world.client.sign_in(world.alice)).refresh_token
        for _ in range(refreshes):
            await world.client.refresh()
        world.clock.advance(wait)
        refused = refusal(await world.client.try_to_refresh(first))
        assert await used_at(world, world.client.token) == INVALID_TOKEN
        assert refusal(await world.client.try_to_refresh()) == refused
        return refused

    return case


async def made_up_refresh_token(world):
    """A grant's id is no secret, so knowing it must not be enough to end the grant."""
    token = (await world.client.sign_in(world.alice)).refresh_token
    refused = refusal(await world.client.try_to_refresh(token[:23].ljust(len(token), "0")))
    await world.client.refresh()
    return refused


async def refresh_by_another_client(world):
    other = await OAuthClient(world.gateway).register()
    refused = refusal(await other.try_to_refresh((await world.client.sign_in(world.alice)).refresh_token))
    await world.client.refresh()
    return refused


async def code_used_twice(world):
    code = await world.client.code(world.alice)
    world.client.keep(await world.client.redeem(code))
    refused = refusal(await world.client.redeem(code))
    assert await used_at(world, world.client.token) == INVALID_TOKEN
    return refused


async def expired_code(world):
    code = await world.client.code(world.alice)
    world.clock.advance(CODE_SECONDS + 1)
    return refusal(await world.client.redeem(code))


async def code_of_another_client(world):
    other = await OAuthClient(world.gateway).register()
    return refusal(
        await other.redeem(await world.client.code(world.alice), code_verifier=world.client.verifier)
    )


async def challenge_as_the_verifier(world):
    code = await world.client.code(world.alice)
    return refusal(await world.client.redeem(code, code_verifier=challenge_of(world.client.verifier)))


async def plain_http(world):
    with pytest.raises(ConfigError, match=r"auth\.oauth\.enabled: needs .* https://"):
        await world.serve(auth=OAUTH, server={"public_url": "http://mcp.example.com"})
    return "no start"


async def error_for_an_address_that_anyone_registered(world):
    answer = await (await OAuthClient(world.gateway, redirect_uri=WEB).register()).ask(code_challenge=None)
    assert "Go back to chat.example.com" in answer.text and "iss=" in answer.text
    return refusal(answer)


def consenting(token=None, headers=None):
    async def case(world):
        page = await answer_of(world.alice.http.get(world.client.url()))
        source = page if token is None else await (await world.visit(world.gateway, token)).get()
        form = {"token": re.search(r'name="token" value="(\w+)"', source.text)[1], "do": "allow"}
        sent = world.alice.http.post(page.url, data=form, headers=headers, allow_redirects=False)
        return (await answer_of(sent)).status

    return case


async def second_client_of_a_signed_in_person(world):
    await world.client.sign_in(world.alice)
    page = await answer_of(
        world.alice.http.get((await OAuthClient(world.gateway).register()).url(prompt="none"))
    )
    assert "127.0.0.1:4000" in page.text and "Any program on this computer" in page.text
    assert page.headers["X-Frame-Options"] == "DENY"
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    return page.url.path


async def token_towards_an_upstream(world):
    token = (await world.client.sign_in(world.alice)).token
    await world.gateway.wire("modern", token).call("up__echo")
    return [token in f"{turn.headers}{turn.body}" for turn in world.up.seen("tools/call")]


BAD_REDIRECT, NOT_SENT = (400, "invalid_redirect_uri"), ("page", "invalid_request")
BAD_GRANT, BAD_CLIENT = (400, "invalid_grant"), ("page", "invalid_client")
CASES = {
    "audience binding": {
        "a token for one upstream, at the main endpoint": (bound_token_at("/mcp"), INVALID_TOKEN),
        "a token for one upstream, at another": (bound_token_at("/mcp/other"), INVALID_TOKEN),
        "a token for one upstream, at the API": (bound_token_at("/v1/handlers"), INVALID_TOKEN),
        "a foreign resource": (
            asking(resource="https://other.example.com/mcp"),
            ("redirect", "invalid_target"),
        ),
        "a resource that is no URL": (asking(resource="http://[/"), ("redirect", "invalid_target")),
        "another resource for the token": (redeeming(resource="{base}/mcp/up"), (400, "invalid_target")),
        "an endpoint that does not exist": (redeeming(resource="{base}/mcp/none"), (400, "invalid_target")),
        "a resource with a fragment": (redeeming(resource="{base}/mcp#a"), (400, "invalid_target")),
        "a wider resource at a refresh": (refresh_for_a_wider_resource, (400, "invalid_target")),
    },
    "token theft": {
        "an expired token": (expired_token, INVALID_TOKEN),
        "a token in the query": (token_in_the_query, (401, None)),
        "a refresh token as a bearer": (refresh_token_as_a_bearer, INVALID_TOKEN),
        "an access token as a refresh token": (access_token_as_a_refresh_token, BAD_GRANT),
        "a refresh token reused after the grace": (reusing(1, GRACE_SECONDS + 1), BAD_GRANT),
        "an older refresh token within the grace": (reusing(2, 0), BAD_GRANT),
        "a made-up refresh token": (made_up_refresh_token, BAD_GRANT),
        "another client's refresh token": (refresh_by_another_client, BAD_GRANT),
    },
    "communication security": {
        "endpoints on plain HTTP": (plain_http, "no start"),
        "a redirect URI on plain HTTP": (registering("http://chat.example.com/cb"), BAD_REDIRECT),
        "a host that only starts like loopback": (registering("http://localhost.example.com/"), BAD_REDIRECT),
        "a script as the redirect URI": (registering("JavaScript:alert(1)"), BAD_REDIRECT),
    },
    "authorization code protection": {
        "no PKCE": (asking(code_challenge=None, code_challenge_method=None), ("redirect", "invalid_request")),
        "plain PKCE": (asking(code_challenge_method="plain"), ("redirect", "invalid_request")),
        "plain PKCE by default": (asking(code_challenge_method=None), ("redirect", "invalid_request")),
        "the implicit flow": (asking(response_type="token"), ("redirect", "unsupported_response_type")),
        "no verifier": (redeeming(code_verifier=None), (400, "invalid_request")),
        "a wrong verifier": (redeeming(code_verifier="x" * 50), BAD_GRANT),
        "the challenge as the verifier": (challenge_as_the_verifier, BAD_GRANT),
        "another redirect URI for the token": (redeeming(redirect_uri=CALLBACK + "2"), BAD_GRANT),
        "a code used twice": (code_used_twice, BAD_GRANT),
        "an expired code": (expired_code, BAD_GRANT),
        "another client's code": (code_of_another_client, BAD_GRANT),
    },
    # Against mix-up, `refusal` requires `iss` of every redirect.
    "open redirection": {
        "an unknown client": (asking(client_id="client_0"), BAD_CLIENT),
        "another host": (asking(WEB, redirect_uri="https://other.example.com/callback"), NOT_SENT),
        "another port, off loopback": (asking(WEB, redirect_uri=WEB.replace(".com", ".com:8443")), NOT_SENT),
        "a longer path": (asking(WEB, redirect_uri=WEB + "/more"), NOT_SENT),
        "an added query": (asking(WEB, redirect_uri=WEB + "?next=a"), NOT_SENT),
        "another path on loopback": (asking(redirect_uri="http://127.0.0.1:4000/other"), NOT_SENT),
        "loopback as a user name": (
            asking(redirect_uri="http://127.0.0.1:4000@a.example/callback"),
            NOT_SENT,
        ),
        "a backslash": (registering("https://a.example\\@chat.example.com/"), BAD_REDIRECT),
        "a fragment": (registering(WEB + "#a"), BAD_REDIRECT),
        "a dot segment": (registering(WEB + "/%2E%2e/other"), BAD_REDIRECT),
        "an error for an untrusted address": (error_for_an_address_that_anyone_registered, NOT_SENT),
    },
    "client id metadata documents": {
        "on a private address": (publishing("https://127.0.0.1:{port}/a.json", (), 0), BAD_CLIENT),
        "on a name for a private address": (publishing("https://localhost:{port}/a.json", (), 0), BAD_CLIENT),
        "on plain HTTP": (publishing(networks=(), fetched=0), BAD_CLIENT),
        "outside the allowed networks": (publishing(networks=("10.0.0.0/8",), fetched=0), BAD_CLIENT),
        "with no path": (publishing("http://127.0.0.1:{port}", fetched=0), BAD_CLIENT),
        "with a user name": (publishing("http://a:b@127.0.0.1:{port}/a.json", fetched=0), BAD_CLIENT),
        "with another's id": (publishing(client_id="https://chat.example.com/client.json"), BAD_CLIENT),
        "with no name": (publishing(client_name=None), BAD_CLIENT),
        "with a shared secret": (publishing(token_endpoint_auth_method="client_secret_basic"), BAD_CLIENT),
        "too large": (publishing(padding="x" * 20_000), BAD_CLIENT),
        "without redirect URIs": (publishing(redirect_uris=None), ("page", "invalid_client_metadata")),
        "without this redirect URI": (publishing(redirect_uris=[WEB]), NOT_SENT),
    },
    "confused deputy": {
        "consent is asked again, and cannot be framed": (
            second_client_of_a_signed_in_person,
            "/console/authorize",
        ),
        "consent from another site": (consenting(headers={"Sec-Fetch-Site": "same-site"}), 403),
        "consent with another person's form": (consenting(FAY), 403),
    },
    "privilege restriction": {
        "a provider's token for another audience": (token_for_another_audience, INVALID_TOKEN),
        "a token passed on to an upstream": (token_towards_an_upstream, [False]),
    },
}


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param(*row, id=f"{heading}: {name}")
        for heading, rows in CASES.items()
        for name, row in rows.items()
    ],
)
async def test_it_is_refused(serve, puppet, visit, provider, clock, aiohttp_server, case, expected):
    up = await puppet("modern")
    gateway = await serve({"up": up, "other": up}, auth=OAUTH)
    client, alice = await OAuthClient(gateway).register(), await visit(gateway, ALICE)
    parts = {"serve": serve, "visit": visit, "provider": provider, "aiohttp_server": aiohttp_server}
    world = SimpleNamespace(gateway=gateway, client=client, alice=alice, up=up, clock=clock, **parts)
    assert await case(world) == expected
