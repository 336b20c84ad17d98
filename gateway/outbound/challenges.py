"""What a server asks for in `WWW-Authenticate` (RFC 6750, section 3, and RFC 9728, section 5.1)."""

from collections.abc import Iterable
from urllib.request import parse_http_list

from msgspec import Struct

MAX_SCOPES, MAX_SCOPE_LENGTH = 100, 200


class Challenge(Struct, frozen=True):
    error: str = ""
    scopes: tuple[str, ...] = ()
    resource_metadata: str = ""


def bearer_challenge(lines: Iterable[str]) -> Challenge | None:
    """One line may hold the challenges of several schemes, with commas both between and within them."""
    schemes: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for item in parse_http_list(",".join(lines)):
        name, equals, value = item.partition("=")
        words = name.lower().split()
        if len(words) > bool(equals):
            parameters = schemes.setdefault(words[0], {})
        if equals and words:
            parameters[words[-1]] = value.strip().strip('"')
    if (bearer := schemes.get("bearer")) is None:
        return None
    scopes = usable_scopes(bearer.get("scope", "").split())
    return Challenge(bearer.get("error", ""), scopes, bearer.get("resource_metadata", ""))


def usable_scopes(*lists: Iterable[str]) -> tuple[str, ...]:
    """Each once, and within bounds, since a server chose them."""
    every = (scope for scopes in lists for scope in scopes if scope.isascii() and scope.isprintable())
    return tuple(dict.fromkeys(scope for scope in every if 0 < len(scope) <= MAX_SCOPE_LENGTH))[:MAX_SCOPES]
