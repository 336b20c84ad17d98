"""A grant's access and refresh tokens, of which only hashes are kept. There is no I/O here.

A token names its grant, so that one read verifies it. A refresh token also carries a secret that all of that
grant's have, which tells one that was replaced from one that was made up.
"""

import hmac
import re
import secrets
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from gateway.auth.keys import digest

GRANT_PREFIX = "grant_"
ACCESS_PREFIX, REFRESH_PREFIX = "sk-cso-", "sk-csr-"
GRACE_SECONDS = 10.0  # for a client that refreshes twice at once
MAX_ACCESS_TOKENS = 8  # a refresh leaves earlier ones valid, for requests that are on their way

_ID_LENGTH, _PART_LENGTH = 16, 48
_TOKEN = re.compile(rf"(?:{ACCESS_PREFIX}|{REFRESH_PREFIX})([0-9a-f]{{{_ID_LENGTH}}})[0-9a-f]+")


class Pair(NamedTuple):
    access: str
    refresh: str


class TokenHashes(Struct, frozen=True):
    family: str  # of what its refresh tokens have in common
    refresh: str
    access: dict[str, float] = {}  # with when each expires
    # The last rotation. With the token that it replaced, and only with that, these give its pair again.
    replaced: str = ""
    salt: str = ""
    rotated_at: float = 0

    def state_of(self, refresh: str, now: float) -> Literal["current", "repeated", "reused", "unknown"]:
        if digest(refresh) == self.refresh:
            return "current"
        if digest(refresh) == self.replaced and now < self.rotated_at + GRACE_SECONDS:
            return "repeated"
        return "reused" if digest(refresh[:-_PART_LENGTH]) == self.family else "unknown"

    def rotated(self, refresh: str, now: float, life: float) -> Self:
        salted = replace(self, replaced=digest(refresh), salt=secrets.token_hex(16), rotated_at=now)
        pair = salted.pair_after(refresh)
        valid = [(hashed, end) for hashed, end in self.access.items() if now < end]
        access = dict([*valid, (digest(pair.access), now + life)][-MAX_ACCESS_TOKENS:])
        return replace(salted, refresh=digest(pair.refresh), access=access)

    def pair_after(self, refresh: str) -> Pair:
        def part(purpose: str) -> str:
            return hmac.new(refresh.encode(), f"{purpose} {self.salt}".encode(), "sha256").hexdigest()[
                :_PART_LENGTH
            ]

        name = refresh.removeprefix(REFRESH_PREFIX)[:_ID_LENGTH]
        return Pair(ACCESS_PREFIX + name + part("access"), refresh[:-_PART_LENGTH] + part("refresh"))


def first_tokens(now: float, life: float) -> tuple[str, TokenHashes, Pair]:
    """With the id of their grant."""
    name = secrets.token_hex(_ID_LENGTH // 2)
    seed = REFRESH_PREFIX + name + secrets.token_hex(_PART_LENGTH)
    tokens = TokenHashes(digest(seed[:-_PART_LENGTH]), "").rotated(seed, now, life)
    return GRANT_PREFIX + name, tokens, tokens.pair_after(seed)


def grant_named_in(token: str) -> str | None:
    return GRANT_PREFIX + match[1] if (match := _TOKEN.fullmatch(token)) else None
