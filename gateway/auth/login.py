"""A person's sign-in by OpenID Connect: the authorization code flow, with PKCE."""

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.auth.access import BadCredential
from gateway.auth.authenticator import Authenticator
from gateway.auth.claims import access_for, claim_at, principal_for
from gateway.base.principal import Principal
from gateway.outbound.oauth import OFFLINE, ProviderError, code_request_url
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
    has_userinfo: bool = False  # among its claims


class SplitIdentity(BadCredential):
    """Signing in would make one person two principals, who could approve each other's calls."""


class ProviderToken(Struct, frozen=True):
    """A person's refresh token, with what it was issued under."""

    value: str
    issuer: str
    client_id: str
    subject: str
    needs_userinfo: bool  # for the groups
    expires: float | None = None  # if the provider has said

    def after(self, tokens: "LoginTokens", now: float) -> "ProviderToken":
        life = tokens.refresh_expires_in or tokens.refresh_token_expires_in
        expires = now + life if life else None if tokens.refresh_token else self.expires
        return replace(self, value=tokens.refresh_token or self.value, expires=expires)

    def is_from(self, issuer: Issuer) -> bool:
        return issuer.login is not None and (issuer.issuer, issuer.login.client_id) == (
            self.issuer,
            self.client_id,
        )


class LoginTokens(Struct):
    id_token: str = ""
    access_token: str = ""
    refresh_token: str | None = None
    # Neither is standard. Keycloak has the first, which is short unless it has given offline access.
    refresh_expires_in: float | None = None
    refresh_token_expires_in: float | None = None


def login_providers(authenticator: Authenticator) -> dict[str, "Provider"]:
    providers = authenticator.issuers.providers if authenticator.issuers else ()
    return {provider.settings.name: provider for provider in providers if provider.settings.login}


def login_provider(authenticator: Authenticator, name: str) -> "Provider":
    if (provider := login_providers(authenticator).get(name)) is None:
        raise BadCredential("no issuer of that name has `login`")
    return provider


async def authorization_url(authenticator: Authenticator, flow: Flow, callback: str) -> str:
    provider = login_provider(authenticator, flow.name)
    login = provider.settings.login
    assert login is not None
    await provider.require_reachable()
    scopes, more = ["openid", *login.scopes], {}
    if authenticator.settings.oauth.enabled:
        offered = (await provider.metadata()).scopes_supported or ()
        scopes += [OFFLINE] * (login.offline_access and OFFLINE in offered)
        # OpenID Connect wants the prompt with that scope. Entra does not, and would then ask for an admin.
        more = {"prompt": "consent"} if OFFLINE in scopes and not provider.settings.is_entra else {}
    endpoint, scopes = await provider.endpoint("authorization_endpoint"), list(dict.fromkeys(scopes))
    return code_request_url(
        endpoint, login.client_id, callback, scopes, flow.state, flow.verifier, nonce=flow.nonce, **more
    )


async def redeem(
    authenticator: Authenticator, flow: Flow, callback: str, answer: Mapping[str, str], now: float
) -> tuple[VerifiedLogin, ProviderToken | None]:
    """`answer` is the callback's query. Raises BadCredential or ProviderError."""
    provider = login_provider(authenticator, flow.name)
    issuer, login = provider.settings, provider.settings.login
    assert login is not None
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
    tokens = await provider.client.post(await provider.endpoint("token_endpoint"), login, form, LoginTokens)
    verified = await _verified(authenticator, provider, tokens, now)
    if verified.claims.get("nonce") != flow.nonce:
        raise BadCredential("its ID token is for another sign-in")
    await _admit(authenticator, verified, issuer)
    subject = str(verified.claims.get("sub"))
    if not tokens.refresh_token:
        return verified, None
    token = ProviderToken("", issuer.issuer, login.client_id, subject, verified.has_userinfo)
    return verified, token.after(tokens, now)


async def refresh(provider: "Provider", token: ProviderToken) -> LoginTokens:
    assert provider.settings.login is not None
    form = {"grant_type": "refresh_token", "refresh_token": token.value}
    return await provider.client.post(
        await provider.endpoint("token_endpoint"), provider.settings.login, form, LoginTokens
    )


async def confirm(
    authenticator: Authenticator,
    provider: "Provider",
    person: str,
    token: ProviderToken,
    tokens: LoginTokens,
    now: float,
) -> None:
    """Takes in what a refresh has brought. Raises BadCredential if that does not say who they are now."""
    issuer = provider.settings
    if tokens.id_token:
        verified = await _verified(authenticator, provider, tokens, now)
        if (
            token.needs_userinfo
            and not verified.has_userinfo
            and claim_at(verified.claims, issuer.groups_claim) is None
        ):
            raise BadCredential("its userinfo endpoint, which has their groups, gives no answer")
    else:  # which OpenID Connect allows
        claims = await _userinfo(provider, tokens, token.subject)
        if claim_at(claims, issuer.groups_claim) is None:
            raise BadCredential("its answer has neither an ID token nor groups")
        verified = VerifiedLogin(issuer.name, claims, _readable_claims(tokens.access_token, issuer))
    if principal_of(verified, issuer).id != person:
        raise BadCredential("it now has another name for them")
    await _admit(authenticator, verified, issuer)


async def _verified(
    authenticator: Authenticator, provider: "Provider", tokens: LoginTokens, now: float
) -> VerifiedLogin:
    issuer, login = provider.settings, provider.settings.login
    assert login is not None
    if not tokens.id_token:
        raise BadCredential("the provider gave no ID token")
    claims, more = dict(await provider.verify(tokens.id_token)), {}
    # A provider may keep groups out of ID tokens, and a personal agent must not escape a rule by that.
    if authenticator.settings.has_personal_agents and claim_at(claims, issuer.groups_claim) is None:
        more = await _userinfo(provider, tokens, str(claims.get("sub")))
    verified = VerifiedLogin(
        issuer.name, more | claims, _readable_claims(tokens.access_token, issuer), bool(more)
    )
    access = access_for(
        _as_in_access_tokens(verified, issuer), replace(issuer, audience=login.client_id), "login", now
    )
    if access.only_for is not None or claims.get("azp", login.client_id) != login.client_id:
        raise BadCredential("its ID token is for another client")
    return verified


async def _userinfo(provider: "Provider", tokens: LoginTokens, subject: str) -> dict[str, Any]:
    """Empty if the provider has no such endpoint, or none for this access token."""
    if not (url := (await provider.metadata()).userinfo_endpoint) or not tokens.access_token:
        return {}
    try:
        claims = await provider.client.get(url, dict[str, Any], tokens.access_token)
    except ProviderError as error:
        if error.status in (200, 400, 401, 403, 404):
            return {}
        raise
    return claims if str(claims.get("sub")) == subject else {}


async def _admit(authenticator: Authenticator, verified: VerifiedLogin, issuer: Issuer) -> None:
    assert authenticator.issuers is not None
    claims = {**verified.access_claims, **verified.claims}
    await authenticator.issuers.admit(principal_of(verified, issuer), claims, issuer, is_direct=True)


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
