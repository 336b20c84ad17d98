"""A person's sign-in by OpenID Connect: the authorization code flow, with PKCE."""

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.auth.authenticator import Authenticator
from gateway.auth.claims import claim_at, grant_for, principal_for
from gateway.auth.grant import BadCredential
from gateway.base.principal import Principal
from gateway.settings.auth import Issuer

if TYPE_CHECKING:
    from gateway.auth.provider import Provider

OKTA_USER_PREFIX = "00u"


class Flow(Struct, frozen=True):
    """What the browser carries, sealed, while it is at the provider."""

    name: str  # the issuer's
    then: str
    state: str = field(default_factory=secrets.token_urlsafe)
    nonce: str = field(default_factory=secrets.token_urlsafe)
    verifier: str = field(default_factory=secrets.token_urlsafe)


class VerifiedLogin(Struct, frozen=True):
    name: str
    claims: dict[str, Any]  # of the ID token
    access_claims: dict[str, Any] = {}  # of the access token that came with it, if they can be read


class SplitIdentity(BadCredential):
    """Signing in would make one person two principals, who could approve each other's calls."""


class _Tokens(Struct):
    id_token: str
    access_token: str = ""


def login_providers(authenticator: Authenticator) -> dict[str, "Provider"]:
    providers = authenticator.issuers.providers if authenticator.issuers else ()
    return {provider.settings.name: provider for provider in providers if provider.settings.login}


def login_provider(authenticator: Authenticator, name: str) -> "Provider":
    if (provider := login_providers(authenticator).get(name)) is None:
        raise BadCredential("no issuer of that name has `login`")
    return provider


async def authorization_url(authenticator: Authenticator, flow: Flow, callback: str) -> str:
    from authlib.oauth2.rfc6749.parameters import prepare_grant_uri  # it takes a while to import
    from authlib.oauth2.rfc7636 import create_s256_code_challenge

    provider = login_provider(authenticator, flow.name)
    login = provider.settings.login
    assert login is not None
    await provider.require_reachable()
    url: str = prepare_grant_uri(
        await provider.endpoint("authorization_endpoint"),
        login.client_id,
        "code",
        callback,
        list(dict.fromkeys(("openid", *login.scopes))),
        flow.state,
        nonce=flow.nonce,
        code_challenge=create_s256_code_challenge(flow.verifier),
        code_challenge_method="S256",
    )
    return url


async def redeem(
    authenticator: Authenticator, flow: Flow, callback: str, answer: Mapping[str, str], now: float
) -> VerifiedLogin:
    """`answer` is the callback's query. Raises BadCredential or ProviderError."""
    provider = login_provider(authenticator, flow.name)
    issuer, login = provider.settings, provider.settings.login
    assert login is not None and authenticator.issuers is not None
    if answer.get("state") != flow.state or answer.get("iss", issuer.issuer) != issuer.issuer:  # RFC 9207
        raise BadCredential("the answer is to another sign-in")
    if "code" not in answer:
        raise BadCredential(f"the provider said {answer.get('error', 'nothing')[:60]!r}")
    form = {
        "grant_type": "authorization_code",
        "code": answer["code"],
        "redirect_uri": callback,
        "code_verifier": flow.verifier,
    }
    tokens = await provider.client.post(await provider.endpoint("token_endpoint"), login, form, _Tokens)
    claims = await provider.verify(tokens.id_token)
    verified = VerifiedLogin(flow.name, dict(claims), _readable_claims(tokens.access_token, issuer))
    grant = grant_for(
        _as_in_access_tokens(verified, issuer), replace(issuer, audience=login.client_id), "login", now
    )
    ours = grant.only_for is None and claims.get("azp", login.client_id) == login.client_id
    if not ours or claims.get("nonce") != flow.nonce:
        raise BadCredential("its ID token is for another client or another sign-in")
    await authenticator.issuers.admit(grant.principal, {**verified.access_claims, **claims})
    return verified


def principal_of(verified: VerifiedLogin, issuer: Issuer) -> Principal:
    """Raises BadCredential."""
    return principal_for(_as_in_access_tokens(verified, issuer), issuer, "login")


def _as_in_access_tokens(verified: VerifiedLogin, issuer: Issuer) -> dict[str, Any]:
    """The ID token's claims, naming the person as the access tokens of their MCP clients do."""
    claims, naming = verified.claims, issuer.principal_claim
    subject = claims.get("sub")
    if naming == "sub" and claims.get("oid", subject) != subject and issuer.has_separate_login:
        raise SplitIdentity(
            "Entra gives a person another `sub` in each application; set `principal_claim: oid`"
        )
    if (name := claim_at(verified.access_claims, naming)) is not None:
        return {**claims, naming: name}
    if isinstance(subject, str) and subject.startswith(OKTA_USER_PREFIX):
        if naming == "sub":
            raise SplitIdentity(
                "Okta's access tokens have another `sub` than its ID tokens; set `principal_claim: uid`"
            )
        return {"uid": subject, **claims}
    return claims


def _readable_claims(access_token: str, issuer: Issuer) -> dict[str, Any]:
    """It has come straight from the issuer, beside an ID token that is verified, so it needs no check."""
    import jwt  # it takes a while to import

    try:
        claims: dict[str, Any] = jwt.decode(access_token, options={"verify_signature": False})
    except (jwt.PyJWTError, RecursionError):
        return {}
    return claims if claims.get("iss") == issuer.issuer else {}
