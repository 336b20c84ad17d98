"""The name under which an upstream's tool or prompt is exposed."""

import hashlib
import re

SEPARATOR = "__"
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_HASH_LENGTH = 8


def exposed_name(prefix: str, name: str, limit: int) -> str:
    """A name that model APIs accept. It depends on nothing but its arguments, so it stays the
    same across restarts and replicas, whatever other tools come and go."""
    if not prefix:
        return name
    legal = prefix + SEPARATOR + _ILLEGAL.sub("_", name)
    if len(legal) <= limit and not _ILLEGAL.search(name):
        return legal
    digest = hashlib.sha256(name.encode()).hexdigest()[:_HASH_LENGTH]
    return f"{legal[: limit - _HASH_LENGTH - 1]}_{digest}"
