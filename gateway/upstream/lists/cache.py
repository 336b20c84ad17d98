"""Fetches and caches an upstream's lists, sharing each among exactly the callers it holds for."""

import asyncio
import math
from collections.abc import Callable

import structlog
from cachetools import LRUCache
from msgspec.structs import replace

from gateway.base.principal import Principal
from gateway.base.signals import Signal
from gateway.protocol.call import GATEWAY, Caller
from gateway.protocol.capabilities import NO_CAPABILITIES, Offer
from gateway.protocol.errors import RpcError
from gateway.protocol.versions import Era
from gateway.store.contract import StoreError
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.errors import Unavailable, UpstreamError
from gateway.upstream.lists.confirming import UNCONFIRMED
from gateway.upstream.lists.listing import EMPTY, KINDS, TOOLS, Listing, ListKind
from gateway.upstream.lists.pinning import EVERY_CAPABILITY, PINNED_FEATURES, PinsChanged, Viewer
from gateway.upstream.lists.reader import ListReader
from gateway.upstream.lists.served import Fetched, ServedDefinitions
from gateway.upstream.lists.views import Cached, Freshness, View
from gateway.upstream.session_keys import SessionKey, SessionKeys
from gateway.upstream.sessions.router import SessionRouter

log = structlog.get_logger()

MAX_VIEWS = 4096
FETCH_SECONDS = 120.0
# How long a client waits for one upstream's list. If it comes later, clients are told.
HTTP_WAIT_SECONDS = 3.0
PROCESS_WAIT_SECONDS = 8.0
CONFIRM_SECONDS = 30.0  # and how long an approved call does
RETRY_SECONDS = 1.0
ROUTING_REFRESH_SECONDS = 60.0
UNCHECKED_SECONDS = 2 * ROUTING_REFRESH_SECONDS  # under `enforce`, a call waits for a list that is older


class Lists:
    def __init__(
        self,
        context: ConnectionContext,
        router: SessionRouter,
        keys: SessionKeys,
        reader: ListReader,
        default_ttl: float,
        on_tools_fetched: Callable[[], None],
        definitions: ServedDefinitions,
        offers: Callable[[], dict[Era, Offer]],
    ) -> None:
        self._context = context
        self._router = router
        self._keys = keys
        self._reader = reader
        self._default_ttl = default_ttl
        self.changed: Signal[[str]] = Signal()  # with the feature, when clients have an older list
        self.tools_listed: Signal[[Era, UpstreamError | None]] = Signal()  # to the gateway itself, or why not
        self._on_tools_fetched = on_tools_fetched
        self._spawns = context.dialer.spawns
        self._wait = PROCESS_WAIT_SECONDS if context.dialer.spawns else HTTP_WAIT_SECONDS
        self._cache: LRUCache[View, Cached] = LRUCache(MAX_VIEWS)
        self._definitions = definitions
        self._offers = offers
        every = EVERY_CAPABILITY.without_roots() if context.settings.roots == "never" else EVERY_CAPABILITY
        self._capable = replace(GATEWAY, capabilities=every)
        self.first_sight: set[asyncio.Task[None]] = set()  # running fetches that will make the first pins
        self._personal = context.per_principal
        self._private: set[ListKind] = set(KINDS if self._personal else ())  # or as the server says
        self._varied: set[ListKind] = set()  # as the gateway has seen

    async def get(
        self, kind: ListKind, caller: Caller, era: Era, freshness: Freshness, *, own: bool = False
    ) -> Cached:
        view = self._view(kind, caller, era, own=own)
        cached = self._cache.get(view) or self._cache.setdefault(view, Cached())
        age = (now := self._context.clock.now()) - cached.fetched_at
        if self._definitions.is_enforced and now - cached.asked_at > UNCHECKED_SECONDS:
            cached.outdated = True
        if freshness == "known" and not cached.outdated:
            if age > ROUTING_REFRESH_SECONDS:
                self._refresh(view, cached, caller, announce=True)
            return cached
        ttl = self._default_ttl if cached.hints.ttl_ms is None else cached.hints.ttl_ms / 1000
        if cached.outdated or age >= (
            RETRY_SECONDS if freshness == "recent" else min(ttl, self._default_ttl)
        ):
            self._refresh(view, cached, caller, announce=False)
            if cached.fetch is not None:
                await asyncio.wait(
                    [cached.fetch], timeout=max(cached.wait_until - self._context.clock.now(), 0)
                )
            cached.announce |= cached.fetch is not None or cached.listing is None
            if view.principal is None and self._view(kind, caller, era).principal is not None:
                return await self.get(kind, caller, era, freshness)  # it has just turned out to be private
        if cached.listing is None and freshness == "recent" and self._router.pool.is_lister(view.key):
            # There was no room for a lister. This is for a real request, so it may start the caller's own.
            return await self.get(kind, caller, era, freshness, own=True)
        if cached.listing is None and kind not in self._private:
            return self.plain(kind, era)
        return cached

    async def tools_since(self, caller: Caller, era: Era, since: float, *, own: bool) -> Listing | None:
        """The caller's tools as the server gave them at that time or later. None if it does not promptly,
        or if that would start the caller's process or session.
        `own` is to read them where the caller's calls go."""
        view = self._view(TOOLS, caller, era, own=own)
        if view.own and self._router.is_vacant(view.key):
            return None
        cached = self._cache.setdefault(view, Cached())
        return await self._fetched_since(view, cached, caller, since, 0 if cached.hung else self._wait)

    async def tools_for_call(self, caller: Caller, era: Era) -> Listing:
        """The tools as they are now, in the process that would take the caller's call, which may run a newer
        version of the server than the gateway's own. Raises Unavailable."""
        view, usual = self._view(TOOLS, caller, era, own=self._spawns), self._view(TOOLS, caller, era)
        cached, now = self._cache.setdefault(view, Cached()), self._context.clock.now()
        cached.retry_at = 0
        if (listing := await self._fetched_since(view, cached, caller, now, CONFIRM_SECONDS)) is None:
            failure = cached.failure or Unavailable(UNCONFIRMED)
            raise Unavailable(str(failure)).like(failure)
        # If this process lists other tools, the next call must be held by its list.
        if not cached.is_like(self._cache.get(usual, cached)):
            self._router.diverge(view.key)
        return listing

    async def _fetched_since(
        self, view: View, cached: Cached, caller: Caller, since: float, patience: float
    ) -> Listing | None:
        deadline = self._context.clock.now() + patience
        for _ in range(2):  # a fetch that is already running may have begun too early
            if cached.outdated or cached.asked_at < since:
                self._refresh(view, cached, caller, announce=False)
                if cached.fetch is not None:
                    await asyncio.wait([cached.fetch], timeout=max(deadline - self._context.clock.now(), 0))
        is_known = not cached.outdated and cached.asked_at >= since
        return cached.listing if is_known and not self._definitions.is_in_doubt(cached.fetched) else None

    def plain(self, kind: ListKind, era: Era) -> Cached:
        """The list as last seen by the gateway itself, a client with no capabilities."""
        return self._cache.get(self._view(kind, GATEWAY, era)) or Cached()

    def differs_by_caller(self, kind: ListKind) -> bool:
        return kind in self._private or kind in self._varied

    def needs_another_process(self, caller: Caller, era: Era) -> bool:
        return self._needs_process(self._keys.for_calls(caller, era))

    def has_own_tools(self, caller: Caller, era: Era) -> bool:
        return self._view(TOOLS, caller, era).own

    def outdate(self, feature: str | None, key: SessionKey | None = None) -> None:
        """Forget the lists of one feature or all: those of one caller's session, or else the shared ones."""
        for view, cached in self._cache.items():
            if feature in (None, view.kind.feature) and (
                view.key == key if key and key.principal else not view.key.principal
            ):
                cached.outdate()

    def pins_changed(self, change: PinsChanged) -> None:
        """Forget the lists that withhold what has been accepted, or still serve what has changed."""
        for view, cached in self._cache.items():
            if PINNED_FEATURES.get(view.kind.feature) != change.kind:
                continue
            listing = cached.listing or EMPTY
            if change.accepted:
                is_stale = cached.fetch is not None or not listing.unaccepted.isdisjoint(change.names)
            else:
                is_stale = cached.fetch is None and not change.names.isdisjoint(listing.by_name)
            if is_stale:
                cached.outdate()

    def serve_anew(self) -> None:
        """After `pin` or the overrides have changed."""
        for view, cached in self._cache.items():
            if cached.fetched is not None:
                self._serve(view, cached, cached.fetched)
                if self._definitions.is_pinned and not self._definitions.is_settled(
                    cached.fetched.comparison
                ):
                    cached.outdate()
            elif cached.fetch is not None:
                cached.outdate()
        self._on_tools_fetched()

    def recheck(self, kinds: tuple[ListKind, ...], offers: dict[Era, Offer], *, announce: bool) -> None:
        """Fetch the gateway's own view in the background."""
        for era, offer in offers.items():
            for kind in kinds:
                if kind.feature in offer.features and not self._context.on_demand:
                    self._refresh_plain(kind, era, announce=announce)

    def recheck_pinned(self, kind: ListKind) -> None:
        if self._definitions.is_pinned and kind.feature in PINNED_FEATURES:
            self.recheck((kind,), self._offers(), announce=False)

    def keep_tools_fresh(self, offers: dict[Era, Offer]) -> None:
        """So that a list which has begun to fail is noticed, and one that works again."""
        for era, offer in offers.items():
            cached = self.plain(TOOLS, era)
            is_old = self._context.clock.now() - cached.fetched_at > ROUTING_REFRESH_SECONDS
            if (
                "tools" in offer.features
                and not self._personal
                and (cached.failure or cached.outdated or is_old)
            ):
                self._refresh_plain(TOOLS, era, announce=True)

    def _refresh_plain(self, kind: ListKind, era: Era, *, announce: bool) -> None:
        view = self._view(kind, GATEWAY, era)
        cached = self._cache.setdefault(view, Cached())
        self._refresh(view, cached, GATEWAY, announce=announce and cached.listing is not None)

    def _view(self, kind: ListKind, caller: Caller, era: Era, *, own: bool = False) -> View:
        key, profile = self._keys.for_calls(caller, era), caller.capabilities.profile
        personal = self._personal and caller is not GATEWAY
        at_hand = self._needs_process(key) and not self._router.is_vacant(key)
        if not (own := own or at_hand or personal or self._router.has_diverged(key)):
            key = self._keys.for_lists(era, profile)
        private = kind in self._private and caller is not GATEWAY
        return View(kind, key, profile, caller.principal.rights if private else None, own)

    def _needs_process(self, key: SessionKey) -> bool:
        """Whether the gateway's own process cannot list for it. The caller's own does, once it has been
        started by a real request. Until then a lister does, for all callers with those capabilities."""
        return (
            self._spawns and key.principal is not None and key.profile not in (b"", NO_CAPABILITIES.profile)
        )

    def _refresh(self, view: View, cached: Cached, caller: Caller, *, announce: bool) -> None:
        now = self._context.clock.now()
        cached.announce |= announce
        if cached.fetch is None and now >= cached.retry_at:
            cached.wait_until = now if cached.hung else now + self._wait
            cached.fetch = self._context.background.spawn(self._fetch(view, cached, caller))

    async def _fetch(self, view: View, cached: Cached, caller: Caller) -> None:
        clock, started, fetched = self._context.clock, self._context.clock.now(), cached.fetched
        plain_view, before = self._view(view.kind, GATEWAY, view.key.era), cached.listing
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                for _ in range(3):  # again, if it changed while it was being read
                    changes = cached.changes
                    listing, hints = await self._reader.read(view, cached, caller, plain_view)
                    if hints.private:
                        self._private.add(view.kind)
                    if not self._definitions.is_enforced:  # then a slow store must not keep it back
                        self._serve(view, cached, Fetched(view.kind, listing, None))
                    earlier, fetched = fetched, await self._compared(view, listing, fetched)
                    if fetched is not earlier and fetched.comparison and fetched.comparison.is_first:
                        self._complete_first_sight(view, caller)
                    if changes == cached.changes:
                        break
        except (UpstreamError, RpcError, StoreError, TimeoutError) as error:
            cached.retry_at, cached.hung = clock.now() + RETRY_SECONDS, clock.now() - started >= self._wait
            self._failed(view, cached, error)
            return
        finally:
            cached.fetch = None
        assert fetched is not None
        self._serve(view, cached, fetched)
        changed = cached.listing is not before
        announce = cached.announce and changed
        cached.hints, cached.fetched_at = hints, clock.now()
        cached.asked_at, cached.failure = started, None
        cached.outdated = cached.hung = cached.announce = False
        if self._definitions.is_in_doubt(fetched):
            cached.fetched_at, cached.retry_at, cached.announce = -math.inf, clock.now() + RETRY_SECONDS, True
        plain = self.plain(view.kind, view.key.era)
        if not plain.outdated and not plain.is_like(cached):
            self._varied.add(view.kind)
        if view.kind is TOOLS and cached is plain:
            self.tools_listed.send(view.key.era, None)
        if announce:
            self.changed.send(view.kind.feature)
        if changed and view.kind is TOOLS:
            self._on_tools_fetched()

    def _complete_first_sight(self, seen: View, caller: Caller) -> None:
        """Fetches the other views now, so that the first pins cover all that the server offers today."""
        offers, era = self._offers(), seen.key.era
        if self._context.on_demand:  # the gateway has no account to list the other kinds with
            pinned = PINNED_FEATURES.keys() & offers.get(era, Offer()).features
            rest = [(kind, caller, era) for kind in KINDS if kind.feature in pinned]
        elif self._definitions.is_enforced and seen.kind not in self._private:
            eras = [era for era, offer in offers.items() if seen.kind.feature in offer.features]
            rest = [(seen.kind, lister, era) for era in eras for lister in (GATEWAY, self._capable)]
        else:
            return
        for kind, lister, era in rest:
            cached = self._cache.setdefault(view := self._view(kind, lister, era), Cached())
            if cached.fetched is None and cached.failure is None:
                self._refresh(view, cached, lister, announce=False)
                if cached.fetch is not None and self._definitions.is_enforced:
                    self.first_sight.add(cached.fetch)
                    cached.fetch.add_done_callback(self.first_sight.discard)

    async def finish_first_sight(self) -> None:
        """Waits for the first pins, so that whatever changes after a client has a list counts as a change."""
        await asyncio.wait(self.first_sight, timeout=self._wait)
        self.first_sight.clear()

    async def _compared(self, view: View, listing: Listing, earlier: Fetched | None) -> Fetched:
        principal = view.principal or (Principal(view.key.principal) if view.key.principal else None)
        viewer = Viewer(view.key.era, view.profile, principal)
        if viewer.is_gateway and self._personal and listing is EMPTY:  # it may list only to people
            return Fetched(view.kind, listing, None)
        for lister in (GATEWAY, self._capable) if self._definitions.is_enforced else ():
            if (ahead := self._view(view.kind, lister, view.key.era)) == view:
                break
            if (first := self._cache.get(ahead)) and first.fetch and first.fetched is None:
                await asyncio.wait([first.fetch], timeout=self._wait / 2)  # so that it is seen first
        return await self._definitions.compared(view.kind, listing, viewer, earlier, self._offers())

    def _serve(self, view: View, cached: Cached, fetched: Fetched) -> None:
        before, cached.fetched, cached.listing = cached.listing, fetched, self._definitions.served(fetched)
        is_telling = (
            fetched.listing is not EMPTY if self._personal else cached is self.plain(TOOLS, view.key.era)
        )
        if cached.listing is not before and view.kind is TOOLS and is_telling:
            self._definitions.log_warnings(fetched.listing)

    def _failed(self, view: View, cached: Cached, error: Exception) -> None:
        kind, era = view.kind, view.key.era
        if isinstance(error, Unavailable):
            cached.failure = error
        elif isinstance(error, UpstreamError):
            cached.failure = Unavailable(f"cannot list its {kind.field}: it {error}").like(error)
        else:
            said = f"It said: {error.message}" if isinstance(error, RpcError) else str(error)
            cached.failure = Unavailable(f"cannot list its {kind.field}", detail=said or "It does not answer")
        cached.retry_at += cached.failure.retry_after
        is_own = kind is TOOLS and cached is self.plain(TOOLS, era)
        is_reported_by_health = is_own or isinstance(error, Unavailable)
        report = log.debug if is_reported_by_health else log.warning
        report("cannot list", upstream=self._context.name, reason=cached.failure.explanation)
        if is_own and not isinstance(error, StoreError):
            self.tools_listed.send(era, cached.failure)
        elif kind is TOOLS and not is_own and not self._personal:
            self._refresh_plain(TOOLS, era, announce=True)
