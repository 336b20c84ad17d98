"""Where a client may have a person's browser sent, with a code."""

import re
from collections.abc import Sequence
from urllib.parse import SplitResult, unquote, urlsplit

from gateway.settings.section import is_loopback

MAX_URI_LENGTH = 1000
# What a browser handles by itself, and so is no application's own scheme.
_NOT_APPS = frozenset(
    "about blob chrome data file filesystem ftp http intent javascript vbscript view-source ws wss".split()  # noqa: SIM905
)


def flaw_in(uri: str) -> str | None:
    """Completes "A redirect URI ...". What browsers and Python might read differently is refused."""
    if not re.fullmatch(rf'[!"$-\[\]-~]{{1,{MAX_URI_LENGTH}}}', uri):
        return f"has at most {MAX_URI_LENGTH} visible ASCII characters, and no fragment or backslash"
    try:
        parts = urlsplit(uri)
        parts.port  # noqa: B018  (it raises for one that is no number)
    except ValueError:
        return "needs a valid host and port"
    if "@" in parts.netloc or "%" in parts.netloc or {".", ".."} & set(unquote(parts.path).split("/")):
        return "has no user name, escaped host or dot segment"
    if parts.scheme == "https" and not parts.hostname:
        return "needs a valid host and port"
    if (not parts.scheme or parts.scheme in _NOT_APPS) and not _is_local(parts):
        return "must be https, http on localhost, or have an application's own scheme"
    return None


def is_local(uri: str) -> bool:
    return _is_local(urlsplit(uri))


def is_listed(uri: str, prefixes: Sequence[str]) -> bool:
    """A prefix ends at a boundary, so https://example.com does not cover https://example.com.evil.test."""
    uri = uri.lower()
    return is_local(uri) or any(
        uri.startswith(prefix) and (prefix.endswith(("/", ":")) or uri[len(prefix) :][:1] in ("", "/", "?"))
        for prefix in map(str.lower, prefixes)
    )


def is_allowed(uri: str, prefixes: Sequence[str]) -> bool:
    return flaw_in(uri) is None and (not prefixes or is_listed(uri, prefixes))


def matches(asked: str, registered: str) -> bool:
    """Exactly, except that a program on the person's computer listens on any free port (RFC 8252, 7.3)."""
    if flaw_in(asked) is not None:
        return False
    one, other = urlsplit(asked), urlsplit(registered)
    if _is_local(one):
        return one._replace(netloc=one.hostname or "") == other._replace(netloc=other.hostname or "")
    return asked == registered


def destination_of(uri: str) -> str:
    """What a person needs to see of it."""
    parts = urlsplit(uri)
    return parts.netloc.lower() if parts.scheme in ("http", "https") else f"{parts.scheme}://{parts.netloc}"


def _is_local(parts: SplitResult) -> bool:
    return parts.scheme == "http" and is_loopback(parts.hostname or "")
