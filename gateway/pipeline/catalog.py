"""The upstreams' lists as one, and the way from an exposed name back to its upstream."""

import asyncio
from collections.abc import Sequence
from typing import Literal

import structlog
from cachetools import LRUCache
from msgspec import Raw, Struct

from gateway.protocol.call import Caller, Result
from gateway.protocol.capabilities import CacheHints
from gateway.protocol.errors import INVALID_PARAMS, Denied, RpcError, quoted
from gateway.protocol.fields import raw
from gateway.protocol.tools import ToolTraits
from gateway.settings.model import ListCache
from gateway.upstream.listing import EMPTY, TOOLS, Entry, Listing, ListKind
from gateway.upstream.lists import Freshness
from gateway.upstream.naming import SEPARATOR
from gateway.upstream.server import Upstream

log = structlog.get_logger()

MAX_MERGED_LISTS = 64
# A name that is not in the lists as last seen may have been added since.
_LOOKS: tuple[Freshness, ...] = ("known", "recent")


class Target(Struct, frozen=True):
    upstream: Upstream
    name: str  # the upstream's own
    traits: ToolTraits | None = None
    # unknown: the name points to an upstream that could not say what it has.
    standing: Literal["callable", "withheld", "unknown"] = "callable"

    @property
    def canonical(self) -> str:
        """What policy and activity call it, so that a change of prefix dodges nothing."""
        return self.upstream.name + SEPARATOR + self.name

    def require_callable(self, kind: ListKind, asked_for: str) -> None:
        if self.standing == "withheld":
            raise Denied(INVALID_PARAMS, _unknown(kind, asked_for))
        if self.standing == "unknown":
            raise self.upstream.refusal(
                self.upstream.health.unavailable(f"has not listed its {kind.field} yet")
            )


class Catalog:
    def __init__(self, upstreams: Sequence[Upstream], settings: ListCache) -> None:
        self.upstreams = {upstream.name: upstream for upstream in upstreams}
        self._all = tuple(upstreams)
        self._hints = CacheHints(settings.ttl_ms, settings.scope == "private")
        self._unprefixed = tuple(upstream for upstream in upstreams if not upstream.prefix)
        self._by_prefix = {
            prefix: tuple(upstream for upstream in upstreams if upstream.prefix in (prefix, ""))
            for prefix in {upstream.prefix for upstream in upstreams}
        }
        self._merged: LRUCache[object, Raw] = LRUCache(MAX_MERGED_LISTS)

    def visible(self, caller: Caller) -> Sequence[Upstream]:
        return self._all if caller.scope is None else (self.upstreams[caller.scope],)

    def hints(self, upstreams: Sequence[CacheHints]) -> CacheHints:
        return CacheHints.strictest([self._hints, *upstreams])

    async def merged(self, kind: ListKind, caller: Caller) -> Result:
        upstreams = self.visible(caller)
        found = await asyncio.gather(*(upstream.listing(kind, caller, "current") for upstream in upstreams))
        listings = tuple(cached.listing or EMPTY for cached in found)
        key = (kind, caller.era, caller.scope, listings)
        if (items := self._merged.get(key)) is None:
            renamed = caller.scope is None
            entries, clashes = merge(upstreams, listings)
            for (upstream, name), winner in clashes.items():
                log.warning("name clash", of=kind.field, name=name, upstream=upstream, kept=winner)
            items = self._merged[key] = raw(
                [entry.definition(caller.era, renamed=renamed) for entry in entries]
            )
        varies = CacheHints(private=any(upstream.lists.differs_by_caller(kind) for upstream in upstreams))
        return Result({kind.field: items, **self.hints([varies, *(c.hints for c in found)]).as_fields()})

    async def find(self, kind: ListKind, caller: Caller, name: str) -> Target:
        """Only upstreams whose prefix fits are consulted, so the cost does not grow with the catalog."""
        scoped = caller.scope is not None
        prefix, separated, _ = name.partition(SEPARATOR)
        fitting = self._by_prefix.get(prefix, self._unprefixed) if separated else self._unprefixed
        candidates = self.visible(caller) if scoped else fitting
        for freshness in _LOOKS:
            listings = {}
            for upstream in candidates:
                listing = listings[upstream] = (await upstream.listing(kind, caller, freshness)).listing
                if listing and (entry := (listing.by_name if scoped else listing.by_exposed).get(name)):
                    return Target(upstream, entry.name, entry.traits)
        # One that the name points to by its prefix goes before one that takes any name.
        for upstream in sorted(candidates, key=lambda upstream: not upstream.prefix):
            own = name if scoped or not upstream.prefix else name.partition(SEPARATOR)[2]
            if target := _unlisted(kind, upstream, listings[upstream], own, None if scoped else name):
                return target
        raise RpcError(INVALID_PARAMS, _unknown(kind, name))


def _unknown(kind: ListKind, name: str) -> str:
    return f"Unknown {kind.field.removesuffix('s')}: {quoted(name)}"


def _unlisted(
    kind: ListKind, upstream: Upstream, listing: Listing | None, own: str, exposed: str | None
) -> Target | None:
    if listing is not None:
        own = listing.withheld_exposed.get(exposed or "", own)
        if own in listing.withheld:
            return Target(upstream, own, standing="withheld")
    if kind is TOOLS and upstream.settings.unlisted_tools == "forward":
        entry = (listing or EMPTY).by_name.get(own)  # listed, under a name that had to be changed
        return Target(upstream, own, entry.traits if entry else None)
    return Target(upstream, own, standing="unknown") if listing is None else None


def merge(
    upstreams: Sequence[Upstream], listings: Sequence[Listing]
) -> tuple[list[Entry], dict[tuple[str, str], str]]:
    """The entries in a stable order, and those that lost their name to an earlier upstream:
    (upstream, name) to the winner."""
    owners: dict[str, str] = {}
    entries, clashes = [], {}
    for upstream, listing in zip(upstreams, listings, strict=True):
        for exposed, entry in listing.by_exposed.items():
            if (owner := owners.setdefault(exposed, upstream.name)) == upstream.name:
                entries.append(entry)
            else:
                clashes[upstream.name, entry.name] = owner
    return entries, clashes
