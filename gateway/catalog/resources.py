"""Finds the upstream behind a resource URI. URIs are not rewritten, except as `apps.py` says."""

import hashlib
import re
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from cachetools import TTLCache
from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.catalog.apps import Apps, qualified
from gateway.catalog.target import Target
from gateway.catalog.visibility import Visibility
from gateway.protocol.call import Caller, Result
from gateway.protocol.errors import INVALID_PARAMS, RESOURCE_NOT_FOUND, RpcError, quoted
from gateway.protocol.fields import encode, without
from gateway.protocol.uris import APP_SCHEME, uris_in, with_uris_changed
from gateway.store.contract import Put, Store, StoreError
from gateway.upstream.lists.listing import RESOURCES, TEMPLATES, TOOLS, Listing
from gateway.upstream.lists.views import LOOKUP_ORDER, Freshness
from gateway.upstream.registry import UpstreamRegistry
from gateway.upstream.server import Upstream

HANDOUT_SECONDS = 7 * 86400
MAX_REMEMBERED = 50_000
_TABLE = "handouts"

_EXPRESSION = re.compile(r"\{[^{}]*\}")


def template_fit(template: str, uri: str) -> int:
    """How many characters of the URI the template spells out; -1 if it cannot have produced it.

    An expression may stand for anything: the server has the last word, and this takes linear time.
    """
    first, *rest = _EXPRESSION.split(template)
    if not rest:
        return len(uri) if uri == template else -1
    *middle, last = rest
    if not uri.startswith(first) or not uri[len(first) :].endswith(last):
        return -1
    position, end = len(first), len(uri) - len(last)
    for literal in middle:
        if (position := uri.find(literal, position, end)) < 0:
            return -1
        position += len(literal)
    return len(first) + sum(map(len, rest))


_NAMED = WeakKeyDictionary[Listing, frozenset[str]]()


def _named_by_tools(tools: Listing) -> frozenset[str]:
    if tools not in _NAMED:
        definitions = (entry.definitions["modern"] for entry in tools.by_name.values())
        _NAMED[tools] = frozenset(uri for definition in definitions for uri in uris_in(definition))
    return _NAMED[tools]


class ResourceRoutes:
    def __init__(
        self, upstreams: UpstreamRegistry, visibility: Visibility, apps: Apps, store: Store, clock: Clock
    ) -> None:
        self._upstreams = upstreams
        self._visibility = visibility
        self._apps = apps
        self._store = store
        self._clock = clock
        self._stored: TTLCache[str, str] = TTLCache(MAX_REMEMBERED, HANDOUT_SECONDS / 7, clock.now)

    async def find(self, caller: Caller, uri: str) -> Target:
        if len(configured := self._upstreams.serving(caller.endpoint)) == 1:
            only = await self._visibility.reached_by(caller, configured[0])
            await only.health.settled()
            return Target(RESOURCES, only, uri)
        for freshness in LOOKUP_ORDER:
            if uri.startswith(APP_SCHEME) and (
                page := (await self._apps.page_uris(caller, freshness)).find(uri)
            ):
                return page
            if upstream := await self._claimant(caller, uri, freshness):
                return Target(RESOURCES, upstream, uri)
        upstreams = await self._visibility.all_reached_by(caller, configured)
        serving = [upstream for upstream in upstreams if "resources" in upstream.offer(caller).features]
        serving = serving or [each for each in upstreams if each.settings.connect and each.account is None]
        if len(serving) == 1:
            return Target(RESOURCES, serving[0], uri)
        raise resource_not_found(caller, uri)

    async def hand_out(self, caller: Caller, upstream: Upstream, result: Result) -> Result:
        """Remembers whose the URIs in a result are, for this principal alone, and gives its pages the URIs
        that they have on the caller's endpoint."""
        if len(self._upstreams.by_name) == 1 or "resources" not in upstream.offer(caller).features:
            return result
        # Structured output is a tool's own data, in which a "uri" can be anything.
        searched = without(result.fields, "structuredContent")
        uris = {uri for value in searched.values() for uri in uris_in(value)}
        if any(uri.startswith(APP_SCHEME) for uri in uris):
            try:
                expose = partial((await self._apps.page_uris(caller)).exposed, upstream)
            except StoreError:  # the call has run; this spelling always leads to its own upstream
                expose = partial(qualified, upstream)
            if uris != (uris := set(map(expose, uris))):
                changed = {key: with_uris_changed(value, expose) for key, value in searched.items()}
                result = replace(result, fields=result.fields | changed)
        if new := [key for uri in uris if self._stored.get(key := _key(caller, uri)) != upstream.name]:
            expires = self._clock.now() + HANDOUT_SECONDS
            with suppress(StoreError):  # the call has run, and its result matters more
                await self._store.commit(
                    [Put(_TABLE, k, upstream.name.encode(), expires=expires) for k in new]
                )
                self._stored.update(dict.fromkeys(new, upstream.name))
        return result

    async def _claimant(self, caller: Caller, uri: str, freshness: Freshness) -> Upstream | None:
        listings = partial(self._apps.listings, caller=caller, freshness=freshness)
        for upstream, listing in await listings(RESOURCES):
            if uri in listing.by_name:
                return upstream
        record = await self._store.get(_TABLE, _key(caller, uri))
        giver = self._upstreams.by_name.get(record.value.decode()) if record else None
        if giver is not None and caller.endpoint.serves(giver.name):
            return await self._visibility.reached_by(caller, giver)
        best, best_fit = None, -1
        for upstream, listing in await listings(TEMPLATES):
            for template in listing.by_name:
                # A completion request names the template itself.
                if (fit := len(uri) + 1 if template == uri else template_fit(template, uri)) > best_fit:
                    best, best_fit = upstream, fit
        return best or next(
            (up for up, tools in await listings(TOOLS) if uri in _named_by_tools(tools)), None
        )


def resource_not_found(caller: Caller, uri: str) -> RpcError:
    code = INVALID_PARAMS if caller.era == "modern" else RESOURCE_NOT_FOUND
    return RpcError(code, f"Resource not found: {quoted(uri)}", {"uri": uri})


def _key(caller: Caller, uri: str) -> str:
    return hashlib.sha256(encode((caller.principal.id, uri))).hexdigest()
