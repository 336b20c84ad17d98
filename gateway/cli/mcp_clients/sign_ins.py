"""What a client's entry says about signing in to its server. Each client has its own words for it."""

from typing import Any

from msgspec import Struct

KEYS = ("oauth", "auth", "authProviderType", "oauth_resource", "scopes")
_SPELLINGS = {
    "client_id": "clientid",
    "client_secret": "clientsecret",
    "authorize_url": "authorizationurl",
    "token_url": "tokenurl",
}


class OAuthEntry(Struct):
    texts: dict[str, str] = {}  # by the keys of `connect.oauth`
    scopes: list[str] = []


def sign_in_of(entry: dict[str, Any]) -> OAuthEntry | None:
    """None unless it shows that the server has one."""
    said = entry.get("oauth", entry.get("auth"))
    given = said if isinstance(said, dict) else {}
    words = {str(key).lower().replace("_", ""): value for key, value in given.items()}
    is_implied = (
        entry.get("oauth_resource")
        or entry.get("scopes")
        or entry.get("authProviderType") == "dynamic_discovery"
    )
    is_stated = isinstance(said, dict) or str(said).lower() in ("true", "oauth")
    if not (is_stated or is_implied) or said is False or words.get("enabled") is False:
        return None
    scopes = words.get("scopes") or words.get("scope") or entry.get("scopes") or []
    return OAuthEntry(
        {key: str(words[word]).strip() for key, word in _SPELLINGS.items() if words.get(word)},
        [scope for each in (scopes if isinstance(scopes, list) else [scopes]) for scope in str(each).split()],
    )
