"""JWTs and opaque tokens."""

import asyncio
import ssl

import pytest
import trustme

from gateway.auth.access import BadCredential
from gateway.auth.claims import access_for
from gateway.settings.auth import Issuer, Roles
from tests.servers.identity_provider import AUDIENCE, CLIENT
from tests.support.wire import ERAS


async def status(gateway, token):
    return (await gateway.rest("GET", "/v1/whoami", token))[0]


@pytest.mark.parametrize(
    ("claims", "settings", "principal"),
    [
        (
            {"realm_access": {"roles": ["ops"]}, "scope": "openid mcp"},
            {"groups_claim": "realm_access.roles"},
            "u",
        ),
        (
            {
                "resource_access": {"mcp.gateway": {"roles": ["ops"]}},
                "aud": ["account", AUDIENCE],
                "scope": "mcp",
            },
            {"groups_claim": "resource_access.mcp.gateway.roles"},
            "u",
        ),
        (
            {"sub": "auth0|5f7c", "https://example.com/groups": ["ops"], "scope": "mcp"},
            {"groups_claim": "https://example.com/groups"},
            "auth0|5f7c",
        ),
        ({"uid": "00u1", "groups": "ops", "scp": ["openid", "mcp"]}, {"principal_claim": "uid"}, "00u1"),
        (
            {"oid": "7f3a", "roles": ["ops"], "scp": "User.Read mcp"},
            {"principal_claim": "oid", "groups_claim": "roles", "required_scopes": ("api://app/mcp",)},
            "7f3a",
        ),
        ({"sub": 42, "groups": ["ops", 7, None, "ops"], "scope": "mcp"}, {}, "42"),
    ],
    ids=["keycloak realm", "keycloak client", "auth0", "okta", "entra", "odd types"],
)
def test_claims_map_to_a_principal(claims, settings, principal):
    settings = {"required_scopes": ("mcp",), "roles": Roles(admin=("ops",), approver=("other",)), **settings}
    issuer = Issuer(issuer="https://id.example.com", audience=AUDIENCE, **settings)
    access = access_for({"sub": "u", "aud": AUDIENCE, **claims}, issuer, "jwt_1", 0)
    who = access.principal
    assert (who.id, who.groups, who.roles, access.missing_scopes) == (
        f"jwt:{principal}",
        ("ops",),
        ("admin",),
        (),
    )


@pytest.mark.parametrize(
    ("required", "claims", "enough"),
    [
        (f"{AUDIENCE}/access", {"scp": "User.Read access"}, True),
        (f"{AUDIENCE}/tools/call", {"scp": "tools/call"}, True),
        (f"{AUDIENCE}/access", {"scope": f"{AUDIENCE}/access"}, True),
        (f"{AUDIENCE}/access", {"scp": "cess other"}, False),
        (f"{AUDIENCE}/access", {"scope": "access"}, False),
        (f"{AUDIENCE}/access", {"scp": ["access"]}, False),
        ("files/access", {"scp": "access"}, False),
        ("https://access", {"scp": "access"}, False),
    ],
)
def test_only_entras_tokens_may_shorten_a_scope(required, claims, enough):
    issuer = Issuer(issuer="https://id.example.com", audience="7f3a", required_scopes=(required,))
    assert (
        not access_for({"sub": "u", "aud": "7f3a", **claims}, issuer, "jwt_1", 0).missing_scopes
    ) is enough


def test_an_unverified_email_address_names_nobody():
    issuer = Issuer(issuer="https://id.example.com", audience=AUDIENCE, principal_claim="email")
    with pytest.raises(BadCredential, match="not verified"):
        access_for({"aud": AUDIENCE, "email": "ceo@example.com", "email_verified": False}, issuer, "jwt_1", 0)


async def test_an_issuer_means_no_first_keys_and_its_roles_work(serve, provider):
    gateway = await serve(auth={"jwt": [provider.settings(roles={"admin": ["platform"]})]})
    assert gateway.first_keys is None
    assert (await gateway.rest("GET", "/v1/keys", provider.jwt()))[0] == 403
    admin = provider.jwt(groups=["platform"])
    assert (await gateway.rest("POST", "/v1/keys", admin, json={"principal": "sso:ada"}))[0] == 201
    as_agent = {"principal": "sso:ada", "kind": "agent"}
    assert (await gateway.rest("POST", "/v1/keys", admin, json=as_agent))[0] == 409


async def test_signing_keys_rotate_and_unknown_ones_cause_few_fetches(serve, provider, clock):
    gateway = await serve(auth={"jwt": [provider.settings()]})
    old = provider.jwt()
    assert await status(gateway, old) == 200
    provider.key_names = ["second"]
    assert await status(gateway, provider.jwt("second")) == 200
    fetches = provider.hits["keys"]
    clock.advance(61)
    flood = [provider.jwt(kid=f"kid-{number}") for number in range(30)]
    assert {await status(gateway, token) for token in [*flood, old]} == {401}
    assert provider.hits["keys"] == fetches + 1


async def test_known_keys_outlast_the_providers_outage(serve, provider, clock):
    gateway = await serve(auth={"jwt": [provider.settings()]})
    assert await status(gateway, provider.jwt()) == 200
    await provider.stop()
    for _ in range(2):
        clock.advance(86400)
        assert [await status(gateway, provider.jwt(key)) for key in ("first", "second")] == [200, 401]


async def test_a_provider_that_was_down_at_start_is_found_later(serve, provider, clock):
    await provider.stop()
    gateway = await serve(auth={"jwt": [provider.settings()]})
    answered, body = await gateway.rest("GET", "/v1/whoami", provider.jwt())
    assert (answered, body["error"]["code"]) == (503, "identity_provider_unavailable")
    await provider.start()
    clock.advance(6)
    assert await status(gateway, provider.jwt()) == 200


async def test_metadata_of_another_issuer_is_not_used(serve, provider, logs):
    gateway = await serve(auth={"jwt": [provider.settings(issuer=provider.url + "/")]})
    assert await status(gateway, provider.jwt(iss=provider.url + "/")) == 503
    assert any("must be exactly that" in line.get("reason", "") for line in logs)


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_provider_may_have_a_private_authority(serve, provider, tmp_path, trusted):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    await provider.stop()
    await provider.start(ssl_context=tls)
    provider.url = provider.url.replace("http:", "https:")
    gateway = await serve(auth={"jwt": [provider.settings(ca="ca.pem")]})
    assert await status(gateway, provider.jwt()) == (200 if trusted else 503)


async def test_a_cached_token_still_expires_on_time(serve, provider, clock):
    gateway = await serve(auth={"jwt": [provider.settings(introspection=CLIENT)]})
    tokens = [make(exp=clock.now() + 20) for make in (provider.jwt, provider.opaque_token)]
    assert [await status(gateway, token) for token in tokens] == [200, 200]
    clock.advance(20)
    assert [await status(gateway, token) for token in tokens] == [401, 401]


async def test_introspection_is_shared_cached_briefly_and_fails_closed(serve, provider, clock):
    gateway = await serve(auth={"jwt": [provider.settings(introspection=CLIENT)]})
    token, other = provider.opaque_token(), provider.opaque_token()
    assert set(await asyncio.gather(*(status(gateway, token) for _ in range(20)))) == {200}
    assert await status(gateway, "sk-cs-" + "0" * 48) == 401  # our own keys never go there
    assert provider.hits["introspect"] == 1
    del provider.opaque[token]
    clock.advance(31)
    assert await status(gateway, token) == 401
    await provider.stop()
    assert await status(gateway, other) == 503


@pytest.mark.parametrize("era", ERAS)
async def test_a_stream_ends_with_its_token_and_the_session_does_not(serve, provider, puppet, clock, era):
    gateway = await serve({"up": await puppet("modern")}, auth={"jwt": [provider.settings()]})
    client = await gateway.connect(era, provider.jwt())
    stream = await client.listen()
    clock.advance(601)
    assert await stream.rest() == []
    client.token = provider.jwt()
    assert await client.tool_names() == ["up__echo"]


async def test_the_log_says_why_and_never_holds_the_token(serve, provider, logs):
    gateway = await serve(auth={"jwt": [provider.settings()]})
    token = provider.jwt(aud="other")
    assert [await status(gateway, token) for _ in range(3)] == [401] * 3
    reasons = [line["reason"] for line in logs if line["event"] == "credential refused"]
    assert reasons == [f"its audience is not {AUDIENCE} (issuer 'sso')"] and token not in str(logs)


async def test_a_withdrawn_signing_key_ends_its_tokens_streams(serve, provider, clock):
    gateway = await serve(auth={"jwt": [provider.settings()]})
    token = provider.jwt()
    stream = await gateway.wire("modern", token).listen()
    provider.key_names = ["second"]
    clock.advance(301)
    assert await stream.rest() == [] and await status(gateway, token) == 401
