"""What a token's verified claims give its bearer, in the shapes that identity providers give them."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from gateway.auth.access import Access, BadCredential
from gateway.auth.identities import Profile
from gateway.base.principal import MAX_ID_LENGTH, Principal
from gateway.settings.auth import Issuer

# For a provider whose clock is ahead. An expiry gets no such slack.
CLOCK_SKEW_SECONDS = 30
MAX_GROUPS = 1000

Claims = Mapping[str, Any]


def access_for(claims: Claims, issuer: Issuer, credential: str, now: float) -> Access:
    expires = _moment(claims, "exp", math.inf)
    if expires <= now:
        raise BadCredential("it has expired")
    if _moment(claims, "nbf", 0) > now + CLOCK_SKEW_SECONDS:
        raise BadCredential("it is not valid yet")
    principal = principal_for(claims, issuer, credential)
    has_roles = issuer.role_scope is None or _has_scope(claims, issuer.role_scope)
    return Access(
        principal if has_roles else replace(principal, roles=()),
        expires,
        _endpoints(claims, issuer.audience),
        () if all(_has_scope(claims, scope) for scope in issuer.required_scopes) else issuer.required_scopes,
    )


def principal_for(claims: Claims, issuer: Issuer, credential: str) -> Principal:
    subject = claim_at(claims, issuer.principal_claim)
    if type(subject) not in (str, int) or subject == "":
        raise BadCredential(f"it has no '{issuer.principal_claim}' claim (principal_claim)")
    if issuer.principal_claim == "email" and _is_unverified(claims):
        raise BadCredential("its email address is not verified")
    groups = tuple(dict.fromkeys(_texts(claim_at(claims, issuer.groups_claim))))[:MAX_GROUPS]
    principal = Principal(
        f"{issuer.name}:{subject}", issuer.kind, None, groups, issuer.roles.held_by(groups), credential
    )
    if flaw := principal.flaw():
        raise BadCredential(f"its principal {flaw[1]}")
    return principal


def profile_in(claims: Claims) -> Profile:
    """By the standard claims of OpenID Connect."""

    def text(name: str) -> str:
        return value.strip()[:MAX_ID_LENGTH] if isinstance(value := claims.get(name), str) else ""

    def storable(value: str) -> str | None:
        return value.encode(errors="replace").decode() or None

    name = text("name") or f"{text('given_name')} {text('family_name')}".strip() or text("preferred_username")
    return Profile(storable(name), None if _is_unverified(claims) else storable(text("email")))


def issued_at(claims: Claims, now: float) -> float | None:
    """A time that lies ahead must not outrank what the provider says next."""
    stated = claims.get("iat")
    return min(stated, int(now)) if isinstance(stated, int | float) else None


def claim_at(claims: Any, path: str) -> Any:
    """A dot steps into an object, unless it is part of a name, as in Auth0's `https://example.com/groups`."""
    if not isinstance(claims, Mapping):
        return None
    if path in claims:
        return claims[path]
    for name, inner in claims.items():
        if path.startswith(f"{name}.") and (found := claim_at(inner, path[len(name) + 1 :])) is not None:
            return found
    return None


def _is_unverified(claims: Claims) -> bool:
    return claims.get("email_verified") in (False, "false")


def _has_scope(claims: Claims, required: str) -> bool:
    """Entra's clients ask for `<identifier URI>/<name>`, and its tokens carry the name alone, in a `scp`
    that is text. Other providers give a scope as it was asked for, whatever it looks like."""
    granted = {
        word for name in ("scope", "scp") for text in _texts(claims.get(name)) for word in text.split()
    }
    scheme, is_uri, rest = required.partition("://")
    shortened = is_uri and (scheme == "api" or isinstance(claims.get("scp"), str))
    return required in granted or bool(shortened and any(rest.endswith(f"/{name}") for name in granted))


def _endpoints(claims: Claims, audience: str) -> frozenset[str] | None:
    """A client of /mcp/shop asks for a token for that URL (RFC 8707), which must then open no other."""
    own, stated = audience.rstrip("/"), {text.rstrip("/") for text in _texts(claims.get("aud"))}
    if own in stated:
        return None
    if upstreams := frozenset(text.removeprefix(f"{own}/") for text in stated if text.startswith(f"{own}/")):
        return upstreams
    raise BadCredential(f"its audience is not {audience}")


def _moment(claims: Claims, name: str, absent: float) -> float:
    if name not in claims:
        return absent
    if type(value := claims[name]) not in (int, float) or not abs(value) < 1e12:
        raise BadCredential(f"its '{name}' is not a time")
    return float(value)


def _texts(value: Any) -> list[str]:
    return [
        item
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, str) and item.isprintable()
    ]
