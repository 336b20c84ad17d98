"""A person is the same principal in the console as in an MCP client, or cannot sign in."""

import pytest

from gateway.settings.auth import Auth, Issuer, Login
from tests.servers.identity_provider import AUDIENCE, CLIENT
from tests.support.harness import TOKENS
from tests.support.wire import receipt_of

# The claims of a person's access token, and where their ID token differs.
OKTA = {"sub": "ada@example.com", "uid": "00u1a2b3c4d5e6f7g8h9"}, {"sub": "00u1a2b3c4d5e6f7g8h9", "uid": None}
ENTRA = {"sub": "for-the-api", "oid": "7f3a", "tid": "9c1d"}, {"sub": "for-the-console"}
ALIKE = {"sub": "auth0|5f7c"}, {}


@pytest.fixture
def sign_in(serve, provider, puppet, visit):
    """Someone who may approve has a call held, and then signs in to the console."""

    async def start(claims, readable, principal_claim):
        provider.user, provider.id_claims = claims[0] | {"groups": ["finance"]}, claims[1]
        provider.opaque_at_sign_in = not readable
        issuer = provider.settings(
            login=CLIENT, roles={"approver": ["finance"]}, principal_claim=principal_claim
        )
        gateway = await serve(
            {"up": await puppet("modern")},
            [{"tools": ["*"], "effect": "approve"}],
            auth={"tokens": TOKENS, "jwt": [issuer]},
            approvals={"hold": "1ms"},
        )
        held = receipt_of(await gateway.wire("modern", provider.jwt()).call("up__echo"))
        visitor = await visit(gateway)
        return gateway, held, visitor, await visitor.get("/sign-in/sso")

    return start


@pytest.mark.parametrize(
    "provided",
    [
        (OKTA, True, "sub"),
        (OKTA, True, "uid"),
        (OKTA, False, "uid"),
        (ENTRA, False, "oid"),
        (ALIKE, False, "sub"),
    ],
    ids=["okta", "okta uid", "okta uid, opaque", "entra oid", "auth0 and keycloak"],
)
async def test_nobody_approves_their_own_call_through_the_console(sign_in, provided):
    gateway, held, visitor, landed = await sign_in(*provided)
    assert landed.status == 200 and (await gateway.get(f"/v1/decisions/{held}"))["principal"] in landed.text
    refused = await visitor.post(f"/decisions/{held}", do="approve")
    assert refused.status == 403 and "Nobody decides their own request" in refused.text


@pytest.mark.parametrize(("claims", "remedy"), [(OKTA, "uid"), (ENTRA, "oid")])
async def test_a_sign_in_that_would_be_a_second_principal_is_refused_with_the_remedy(sign_in, claims, remedy):
    _, _, visitor, landed = await sign_in(claims, False, "sub")
    assert landed.status == 401 and f"principal_claim: {remedy}" in landed.text
    assert not await visitor.is_signed_in()


def test_what_the_configuration_alone_shows_is_warned_about():
    def warnings(*changes):
        issuer = {"issuer": "https://login.microsoftonline.com/9c1d/v2.0", "audience": AUDIENCE}
        return list(Auth(jwt=tuple(Issuer(**issuer | change) for change in changes)).warnings())

    login = {"login": Login(client_id="console")}
    assert "principal_claim: oid" in warnings(login)[0]
    assert "two principals" in warnings({}, {"name": "other", "audience": "other"})[0]
    assert not warnings(login | {"principal_claim": "oid"}, {"name": "machines", "kind": "agent"})
    assert not warnings(login | {"audience": "console"})
