"""Finds the upstream behind a resource URI. URIs are never rewritten."""

import asyncio
import hashlib
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from cachetools import TTLCache
from msgspec import Raw

from gateway.base.clock import Clock
from gateway.catalog.visibility import Visibility
from gateway.protocol.call import Caller, Result
from gateway.protocol.errors import INVALID_PARAMS, RESOURCE_NOT_FOUND, RpcError, quoted
from gateway.protocol.fields import encode, read, without
from gateway.store.contract import Put, Store, StoreError
from gateway.upstream.lists.cache import Freshness
from gateway.upstream.lists.listing import EMPTY, RESOURCES, TEMPLATES, TOOLS, Listing, ListKind
from gateway.upstream.registry import UpstreamRegistry
from gateway.upstream.server import Upstream

HANDOUT_SECONDS = 7 * 86400
MAX_HANDOUTS_PER_RESULT = 256
MAX_REMEMBERED = 50_000
_TABLE = "handouts"

# The value of a key such as "uri", "resourceUri" or "openai/outputTemplate". Starting with a
# literal keeps the search fast over megabytes, and quotes inside text are escaped, so never match.
_URI_VALUE = re.compile(rb'"(?:(?<=[uU]ri")|(?<=outputTemplate"))\s*:\s*("(?:[^"\\]|\\.){1,4096}")')
_EXPRESSION = re.compile(r"\{[^{}]*\}")


def uris_in(document: Raw) -> list[str]:
    matches = islice(_URI_VALUE.finditer(memoryview(document)), MAX_HANDOUTS_PER_RESULT)
    return [uri for match in matches if (uri := read(Raw(match[1]), str))]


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


@lru_cache(maxsize=256)
def _named_by_tools(tools: Listing) -> frozenset[str]:
    return frozenset(uri for entry in tools.by_name.values() for uri in uris_in(entry.definitions["modern"]))


class ResourceRoutes:
    def __init__(
        self, upstreams: UpstreamRegistry, visibility: Visibility, store: Store, clock: Clock
    ) -> None:
        self._upstreams = upstreams
        self._visibility = visibility
        self._store = store
        self._clock = clock
        self._stored: TTLCache[str, str] = TTLCache(MAX_REMEMBERED, HANDOUT_SECONDS / 7, clock.now)

    async def find(self, caller: Caller, uri: str) -> Upstream:
        upstreams = self._upstreams.serving(caller.endpoint)
        if len(upstreams) == 1:
            await upstreams[0].health.settled()
            return upstreams[0]
        if upstream := await self._claimant(caller, uri, "known") or await self._claimant(
            caller, uri, "recent"
        ):
            return upstream
        serving = [upstream for upstream in upstreams if "resources" in upstream.offer(caller).features]
        if len(serving) == 1:
            return serving[0]
        raise resource_not_found(caller, uri)

    async def note(self, caller: Caller, upstream: Upstream, result: Result) -> None:
        """Remember who handed out the URIs in a result, for this principal alone."""
        if len(self._upstreams.by_name) == 1 or "resources" not in upstream.offer(caller).features:
            return
        # Structured output is a tool's own data, in which a "uri" can be anything.
        searched = without(result.fields, "structuredContent").values()
        keys = {_key(caller, uri) for value in searched for uri in uris_in(value)}
        if new := [key for key in keys if self._stored.get(key) != upstream.name]:
            expires = self._clock.now() + HANDOUT_SECONDS
            with suppress(StoreError):  # the call has run, and its result matters more
                await self._store.commit(
                    [Put(_TABLE, k, upstream.name.encode(), expires=expires) for k in new]
                )
                self._stored.update(dict.fromkeys(new, upstream.name))

    async def _claimant(self, caller: Caller, uri: str, freshness: Freshness) -> Upstream | None:
        async def listings(kind: ListKind) -> list[tuple[Upstream, Listing]]:
            upstreams = self._upstreams.serving(caller.endpoint)
            found = await asyncio.gather(
                *(self._visibility.listing(upstream, kind, caller, freshness) for upstream in upstreams)
            )
            return [
                (upstream, cached.listing or EMPTY) for upstream, cached in zip(upstreams, found, strict=True)
            ]

        for upstream, listing in await listings(RESOURCES):
            if uri in listing.by_name:
                return upstream
        record = await self._store.get(_TABLE, _key(caller, uri))
        giver = self._upstreams.by_name.get(record.value.decode()) if record else None
        if giver is not None and caller.endpoint.serves(giver.name):
            return giver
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
