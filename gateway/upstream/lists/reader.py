"""Reads one of an upstream's lists from the session that a view names."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

import structlog

from gateway.protocol.call import GATEWAY, Caller
from gateway.protocol.capabilities import CacheHints
from gateway.protocol.fields import encode
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.lists.listing import EMPTY, Listing, ListKind, build_listing
from gateway.upstream.lists.pages import Pages, read_pages
from gateway.upstream.lists.views import Cached, View
from gateway.upstream.sessions.router import SessionRouter

log = structlog.get_logger()

LISTER_TRUST_SECONDS = 3600.0
INLINE_BYTES = 64 << 10  # a longer list is read on a thread

T = TypeVar("T")


class ListReader:
    def __init__(
        self,
        context: ConnectionContext,
        router: SessionRouter,
        rename: Callable[[str], str],
        built: WeakValueDictionary[bytes, Listing],
    ) -> None:
        self._context = context
        self._router = router
        self._rename = rename
        self._built = built  # equal lists are one object

    async def read(
        self, view: View, cached: Cached, caller: Caller, plain_view: View
    ) -> tuple[Listing, CacheHints]:
        """A lister that has stopped is not started again while the gateway's own process lists the same."""
        pool, now = self._router.pool, self._context.clock.now()
        if not pool.is_lister(view.key):
            return await self._read(view, caller)
        plain, _ = await self._read(plain_view, GATEWAY)
        then, listed_at = cached.beside or (None, now)
        is_same = then is plain and now - listed_at < LISTER_TRUST_SECONDS
        if cached.fetched and is_same and view.key not in pool.connections:
            return cached.fetched.listing, cached.hints
        found = await self._read(view, caller)
        cached.beside = plain, now
        return found

    async def _read(self, view: View, caller: Caller) -> tuple[Listing, CacheHints]:
        kind, send = view.kind, self._router.call if view.own else self._router.call_here
        pages = await read_pages(kind, lambda call: send(view.key, call, None), caller)
        tasks = view.key.era == "modern" and self._router.probed_offer("modern").tasks
        return await self._listing(kind, pages, tasks), CacheHints.strictest(pages.hints)

    async def _listing(self, kind: ListKind, pages: Pages, tasks: bool) -> Listing:
        if not pages.items:
            return EMPTY
        read = kind.method, tasks, pages.items, pages.warning
        digest = await _over(pages, lambda: hashlib.sha256(encode(read)).digest())
        if (listing := self._built.get(digest)) is not None:
            return listing
        built = await _over(pages, lambda: build_listing(kind, pages.items, self._rename, tasks=tasks))
        if (listing := self._built.setdefault(digest, built)) is built:
            if warning := pages.warning:
                listing.warning = warning
                log.warning("a list may be incomplete", upstream=self._context.name, reason=warning)
            for name, reason in listing.withheld.items():
                log.warning("withheld", upstream=self._context.name, of=kind.field, name=name, reason=reason)
        return listing


async def _over(pages: Pages, work: Callable[[], T]) -> T:
    return work() if sum(map(len, pages.items)) <= INLINE_BYTES else await asyncio.to_thread(work)
