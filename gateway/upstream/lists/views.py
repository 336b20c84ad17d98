"""One of an upstream's lists as some callers see it, and what is cached of that."""

import asyncio
import math
from typing import Literal

from msgspec import Struct

from gateway.base.principal import Principal
from gateway.protocol.capabilities import CacheHints
from gateway.upstream.errors import Unavailable
from gateway.upstream.lists.listing import Listing, ListKind
from gateway.upstream.lists.served import Fetched
from gateway.upstream.session_keys import SessionKey

# current: within its TTL, to show. known: as last seen, to route by. recent: a second look after a miss.
Freshness = Literal["current", "known", "recent"]
LOOKUP_ORDER: tuple[Freshness, ...] = ("known", "recent")  # what is not in the lists as last seen may be new


class View(Struct, frozen=True, cache_hash=True):
    kind: ListKind
    key: SessionKey
    profile: bytes
    principal: Principal | None  # its groups and roles may be forwarded too
    own: bool  # read where the caller's calls go


class Cached(Struct, eq=False):
    listing: Listing | None = None  # as it is served. None until a fetch has succeeded
    hints: CacheHints = CacheHints()
    fetched: Fetched | None = None  # what that is made from
    fetched_at: float = -math.inf
    asked_at: float = -math.inf  # when that fetch began
    failure: Unavailable | None = None  # of the last fetch
    outdated: bool = True
    changes: int = 0  # how often the server has said so
    fetch: asyncio.Task[None] | None = None
    wait_until: float = 0.0  # for the running fetch
    retry_at: float = 0.0
    hung: bool = False  # the last fetch made its callers wait in vain
    # If it is from a lister: what the gateway's own process listed then, and when that was.
    beside: tuple[Listing, float] | None = None
    announce: bool = False  # clients have an older list, and must hear if the next one differs

    def outdate(self) -> None:
        self.outdated, self.retry_at, self.changes = True, 0.0, self.changes + 1

    def is_like(self, other: "Cached") -> bool:
        """As the server gave them."""
        return (self.fetched and self.fetched.listing) is (other.fetched and other.fetched.listing)
