"""The upstreams' lists as one, and the way from an exposed name back to its upstream."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import structlog
from cachetools import LRUCache
from msgspec import Raw

from gateway.base.globs import matcher
from gateway.catalog.apps import Apps, PageUris
from gateway.catalog.builtin import BuiltinTools
from gateway.catalog.merging import judged_as, merge, usable
from gateway.catalog.search.call import CALL
from gateway.catalog.target import Target
from gateway.catalog.unlisted import unlisted
from gateway.catalog.visibility import Visibility
from gateway.policy.current import CurrentPolicy
from gateway.policy.mistakes import idle_globs, tool_globs
from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import GATEWAY, Caller, Result
from gateway.protocol.capabilities import CacheHints
from gateway.protocol.endpoint import MAIN_ENDPOINT, Endpoint
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import fields_of, opened, raw
from gateway.protocol.uris import with_uris_changed
from gateway.settings.model import ListCache
from gateway.upstream.lists.listing import EMPTY, RESOURCES, TOOLS, Listing, ListKind
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.views import LOOKUP_ORDER, Freshness
from gateway.upstream.registry import UpstreamRegistry
from gateway.upstream.server import Upstream

log = structlog.get_logger()

MAX_MERGED_BYTES = 64 << 20


class Catalog:
    def __init__(
        self,
        settings: ListCache,
        upstreams: UpstreamRegistry,
        builtins: BuiltinTools,
        visibility: Visibility,
        apps: Apps,
        policy: CurrentPolicy,
    ) -> None:
        self.upstreams = upstreams
        self.builtins = builtins
        self.visibility = visibility
        self.apps = apps
        self._hints = CacheHints(settings.ttl_ms, settings.scope == "private")
        self._policy = policy
        self._merged: LRUCache[object, Raw] = LRUCache(MAX_MERGED_BYTES, lambda items: len(items) + 4096)
        self._index_prefixes()
        upstreams.changed.connect(self._index_prefixes)
        upstreams.changed.connect(self._merged.clear)

    def _index_prefixes(self) -> None:
        upstreams = self.upstreams.by_name.values()
        self._by_prefix = {
            prefix: [upstream for upstream in upstreams if upstream.prefix in (prefix, "")]
            for prefix in {"", *(upstream.prefix for upstream in upstreams)}
        }

    def visible(self, caller: Caller) -> Sequence[Upstream]:
        return [upstream.as_last_used_by(caller) for upstream in self.upstreams.serving(caller.endpoint)]

    async def reached_by(self, caller: Caller) -> list[Upstream]:
        """The same, once their accounts have been looked up."""
        return await self.visibility.all_reached_by(caller, self.upstreams.serving(caller.endpoint))

    def hints(self, upstreams: Sequence[CacheHints]) -> CacheHints:
        return CacheHints.strictest([self._hints, *upstreams])

    async def merged(self, kind: ListKind, caller: Caller, freshness: Freshness = "current") -> Result:
        upstreams = await self.reached_by(caller)
        rulebook, principal = self._policy.rulebook, caller.principal
        found = await self.visibility.listings(upstreams, kind, caller, freshness)
        listings = tuple(cached.listing or EMPTY for cached in found)
        builtins = self.builtins.served_at(caller.endpoint) if kind is TOOLS else ()
        own = tuple(self._builtin_definitions(caller, upstreams)) if kind is TOOLS else ()
        with_pages = [
            upstream for upstream, listing in zip(upstreams, listings, strict=True) if listing.pages
        ]
        pages = await self.apps.page_uris(caller) if with_pages else PageUris()
        allowed = {up: await self.apps.allowed_pages(caller, up) for up in with_pages if kind is RESOURCES}
        key = (
            kind,
            caller.era,
            caller.endpoint.name,
            caller.endpoint.toolset,
            listings,
            own,
            rulebook,
            judged_as(principal, rulebook),
            pages.changed,
            *allowed.values(),
        )
        if (items := self._merged.get(key)) is None:
            items = await self._merge(kind, caller, upstreams, listings, own, pages, allowed)
            if len(items) < MAX_MERGED_BYTES / 2:
                self._merged[key] = items
        varies = self._policy.differs_by_caller or any(tool.personal for tool in builtins)
        private = CacheHints(
            private=varies or any(up.per_principal or up.lists.differs_by_caller(kind) for up in upstreams)
        )
        return Result({kind.field: items, **self.hints([private, *(c.hints for c in found)]).as_fields()})

    async def find(self, kind: ListKind, caller: Caller, name: str) -> Target:
        """Only upstreams whose prefix fits are consulted, so the cost does not grow with the catalog.
        The rest are only for an unknown name that has no upstream's prefix, which may be an app's call."""
        endpoint = caller.endpoint
        if prefixed := endpoint.prefixed:
            prefix, separated, _ = name.partition(SEPARATOR)
            fitting = self._by_prefix.get(prefix if separated else "", self._by_prefix[""])
            candidates = [upstream for upstream in fitting if endpoint.serves(upstream.name)]
        else:
            candidates = self.upstreams.serving(endpoint)
        for freshness in LOOKUP_ORDER:
            listings = {}
            for each in candidates:
                upstream = (
                    each if each.settings.connect is None else await self.visibility.reached_by(caller, each)
                )
                if kind is not TOOLS and not await self.visibility.is_carried(caller, upstream):
                    continue
                listing = listings[upstream] = (
                    await self.visibility.listing(upstream, kind, caller, freshness)
                ).listing
                if listing and (
                    entry := (listing.by_exposed if prefixed else listing.by_unprefixed).get(name)
                ):
                    return Target(
                        kind, upstream, entry.name, entry, "callable" if entry.governed else "unknown"
                    )
        # One that the name points to by its prefix goes before one that takes any name.
        for upstream in sorted(listings, key=lambda upstream: not upstream.prefix):
            if target := await unlisted(kind, caller, upstream, listings[upstream], name):
                return target
        may_be_an_apps = kind is TOOLS and prefixed and not any(upstream.prefix for upstream in candidates)
        if may_be_an_apps and (target := await self.apps.find_tool(caller, name)):
            return target
        raise RpcError(INVALID_PARAMS, kind.unknown(name))

    async def tool_names(self) -> tuple[list[str], list[str]]:
        """All that there are, as rules know them, and the upstreams that may have any others."""
        names, silent = [tool.name for tool in self.builtins.served_at(MAIN_ENDPOINT)], []
        for upstream in list(self.upstreams.by_name.values()):
            listing = (await (await upstream.for_caller(GATEWAY)).listing(TOOLS, GATEWAY, "known")).listing
            known = listing or EMPTY
            names += [
                upstream.name + SEPARATOR + name
                for name in (*known.by_name, *known.unaccepted, *known.hidden)
            ]
            silent += [upstream.name] * (listing is None)
        return names, silent

    async def idle_globs(self, rulebook: Rulebook) -> list[tuple[str, str]]:
        """Each rule and glob that matches no tool."""
        return list(idle_globs(rulebook, *await self.tool_names())) if tool_globs(rulebook) else []

    async def _merge(
        self,
        kind: ListKind,
        caller: Caller,
        upstreams: Sequence[Upstream],
        listings: Sequence[Listing],
        own: Sequence[bytes],
        pages: PageUris,
        allowed_pages: dict[Upstream, frozenset[str]],
    ) -> Raw:
        rulebook, prefixed = self._policy.rulebook, caller.endpoint.prefixed
        entries, clashes = merge(upstreams, listings, pages.changed if kind is RESOURCES else ())
        items = []
        for upstream, entry in await usable(kind, entries, rulebook, caller.principal, allowed_pages):
            if kind is TOOLS and self.builtins.find(caller, entry.exposed if prefixed else entry.unprefixed):
                clashes[upstream.name, entry.name] = "the gateway"
            elif kind is not TOOLS or _is_listed_at(caller.endpoint, upstream.name + SEPARATOR + entry.name):
                definition = entry.definition(caller.era, prefixed=prefixed)
                if any((upstream.name, uri) in pages.changed for uri in entry.pages):
                    definition = _with_pages_exposed(definition, kind, partial(pages.exposed, upstream))
                items.append(definition)
        for (loser, name), winner in clashes.items():
            log.warning("name clash", of=kind.field, name=name, upstream=loser, kept=winner)
        return raw(items + [Raw(definition) for definition in own])

    def _builtin_definitions(self, caller: Caller, upstreams: Sequence[Upstream]) -> Iterator[bytes]:
        endpoint = caller.endpoint
        for tool in self.builtins.served_at(endpoint):
            is_wanted = (
                tool.for_search or tool.subject.upstream == "action" or _is_listed_at(endpoint, tool.name)
            )
            if is_wanted and tool.is_listed(caller, self._policy.rulebook):
                definition = tool.shown_to(caller)
                if (
                    tool.name == CALL
                    and caller.era == "legacy"
                    and any(up.offer(caller).tasks for up in upstreams)
                ):
                    definition = raw(opened(definition) | fields_of(execution={"taskSupport": "optional"}))
                yield bytes(definition)


def _is_listed_at(endpoint: Endpoint, tool: str) -> bool:
    toolset = endpoint.toolset
    return toolset is None or not toolset.searches or bool(matcher(toolset.always)(tool))


def _with_pages_exposed(definition: Raw, kind: ListKind, expose: Callable[[str], str]) -> Raw:
    if kind is not TOOLS:
        return with_uris_changed(definition, expose)
    fields = opened(definition)
    return raw(fields | {"_meta": with_uris_changed(fields["_meta"], expose)})
