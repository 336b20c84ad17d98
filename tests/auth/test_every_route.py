"""Each kind of credential, good and bad, on each route that needs one."""

import base64
import hashlib
import hmac

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.servers.identity_provider import CLIENT
from tests.support.harness import ADMIN, ALICE, TOKENS

SECRET = "a session secret of at least 32 bytes"
EC_KEY = ec.generate_private_key(ec.SECP256R1())
PUBLIC_KEY = EC_KEY.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def signed_with_the_public_key(claims):
    signed = jwt.encode(claims, SECRET).rpartition(".")[0]
    signature = hmac.digest(PUBLIC_KEY, signed.encode(), hashlib.sha256)
    return f"{signed}.{base64.urlsafe_b64encode(signature).decode().rstrip('=')}"


async def test_good_credentials_pass_and_bad_ones_do_not(serve, provider, puppet, http, clock):
    issuers = [
        provider.settings(introspection=CLIENT),
        provider.settings(name="app", issuer="app", secret=SECRET),
        provider.settings(name="fixed", issuer="fixed", public_key=PUBLIC_KEY.decode(), kind="agent"),
    ]
    gateway = await serve({"up": await puppet("modern")}, auth={"tokens": TOKENS, "jwt": issuers}, memory={})
    user, agent = await gateway.mint(principal="carol"), await gateway.mint(principal="bot", kind="agent")
    expired, revoked = await gateway.mint(principal="a", expires_in=1), await gateway.mint(principal="b")
    await gateway.mint(principal="sso:taken", kind="agent")
    await gateway.rest("DELETE", f"/v1/keys/{revoked['id']}")
    clock.advance(2)
    good = [
        ("carol", bearer(user["key"])),
        ("carol", {"x-api-key": user["key"]} | bearer(user["key"])),
        ("bot", {"x-api-key": agent["key"]}),
        ("alice", bearer(ALICE)),
        ("sso:ada", bearer(provider.jwt())),
        ("sso:ada", bearer(provider.opaque_token())),
        ("app:ada", bearer(jwt.encode(provider.claims(iss="app"), SECRET))),
        ("fixed:ada", bearer(jwt.encode(provider.claims(iss="fixed"), EC_KEY, "ES256"))),
    ]
    past = clock.now() - 1
    invalid = [
        *("wrong", "", "a.b.c", "sk-cs-" + "é" * 48, "é", expired["key"], revoked["key"]),
        *(
            make(**fault)
            for make in (provider.jwt, provider.opaque_token)
            for fault in (
                {"exp": past},
                {"exp": "never"},
                {"nbf": past + 600},
                {"aud": "https://other.example.com/mcp"},
                {"aud": "https://mcp.example.com/mcp-admin"},
                {"aud": None},
                {"iss": "https://other.example.com"},
                {"sub": None},
                {"sub": "line\nbreak"},
                {"sub": "taken"},
            )
        ),
        provider.jwt(exp=None),
        provider.jwt(iss=None),
        provider.jwt("forged", kid="first"),
        provider.jwt("encrypting"),
        provider.jwt(iss="app"),
        provider.opaque_token(active=False),
        provider.opaque_token(token_type="refresh_token"),
        jwt.encode(provider.claims(), None, "none"),
        jwt.encode(provider.claims(), SECRET, headers={"kid": "first"}),
        jwt.encode(provider.claims(iss="app"), SECRET * 2, "HS512"),
        signed_with_the_public_key(provider.claims(iss="fixed")),
    ]
    bad = [
        ("missing_credential", {}),
        ("conflicting_credentials", bearer(ADMIN) | {"x-api-key": ALICE}),
        ("invalid_credential", {"Authorization": f"Basic {ADMIN}"}),
        *(("invalid_credential", bearer(token)) for token in invalid),
    ]
    routes = [(route.method, route.path.format(id="x")) for route in gateway.routes]
    routes += [(method, path) for method in ("POST", "GET", "DELETE") for path in ("/mcp", "/mcp/up")]

    for principal, headers in good:
        async with http.get(f"{gateway.url}/v1/whoami", headers=headers) as response:
            assert (await response.json())["id"] == principal
        for method, path in routes:
            async with http.request(method, gateway.url + path, headers=headers) as response:
                assert response.status != 401 and response.status < 500, (principal, method, path)
    messages = set()
    for code, headers in bad:
        for method, path in routes:
            async with http.request(method, gateway.url + path, headers=headers) as response:
                assert response.status == 401, (headers, method, path)
                error = (await response.json())["error"]
                assert error["code"] == code and "resource_metadata" in response.headers["WWW-Authenticate"]
                messages.add(error["message"])
    assert len(messages) == 3  # one for each code, so none tells why
