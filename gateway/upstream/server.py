"""One configured upstream, as the pipeline sees it."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints
from gateway.cluster.relay import Relay
from gateway.protocol.call import ANSWER_SECONDS, Call, Caller, Notify, Result, Traced
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import HEADER_MISMATCH, PeerError, Refusal, RefusalCode, RpcError
from gateway.protocol.fields import fields_of, read
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.protocol.versions import Era
from gateway.settings import upstream as model
from gateway.store.contract import Store, StoreError
from gateway.upstream.adapters.connection import LinkContext, backoff
from gateway.upstream.adapters.legacy import LegacyLink
from gateway.upstream.auth.access_tokens import IdentitySigner
from gateway.upstream.errors import Unavailable, UpstreamError
from gateway.upstream.health import Health
from gateway.upstream.lists.cache import Cached, Freshness, Lists
from gateway.upstream.lists.listing import EMPTY, TOOLS, Listing, ListKind
from gateway.upstream.lists.naming import exposed_name
from gateway.upstream.notifier import Announcer, Notice
from gateway.upstream.session_keys import Seat, Seating
from gateway.upstream.sessions.router import Placement
from gateway.upstream.transports.dialer import Dialer

CLOSE_SECONDS = 5.0
IDLE_POLL_SECONDS = 1.0
_UNKNOWN = Cached()
_NOTHING = Cached(EMPTY)


class Shared(Struct, frozen=True):
    """What all upstreams have in common."""

    gateway_info: Raw
    max_tool_name: int
    response_bytes: int
    list_ttl: float
    session_timeout: float
    announce: Callable[[Notice], None]
    signer: IdentitySigner
    fingerprints: Fingerprints
    on_tools_fetched: Callable[[], None]  # when they differ from those that it had
    store: Store
    relay: Relay
    clock: Clock
    traced: Traced


class Watch(Struct, eq=False):
    """A client's subscription to a resource, which outlasts a change to its upstream's settings."""

    caller: Caller
    uri: str
    notify: Notify
    stop: Callable[[], object]
    among: set["Watch"]

    def end(self) -> None:
        if self in self.among:
            self.among.remove(self)
            self.stop()


class Upstream:
    def __init__(self, name: str, settings: model.Upstream, shared: Shared) -> None:
        self.name = name
        self.settings = settings
        self.prefix = name if settings.prefix is None else settings.prefix
        self.destination = shared.fingerprints.of(settings.destination)
        self._relay = shared.relay
        self._clock = shared.clock
        self._watches: set[Watch] = set()
        self._calls = 0
        self.call = shared.traced(self._call, name)
        self._background, self._supervisor = Background(), Background()
        self.dialer = Dialer(
            name, settings, shared.response_bytes, shared.signer, shared.clock, self._background
        )
        events = Announcer(name, shared.announce, shared.relay, self._background)
        context = LinkContext(
            name,
            settings,
            self.destination,
            self.dialer,
            events,
            shared.gateway_info,
            shared.clock,
            self._background,
        )
        self._seating = Seating(settings)
        self._placement = Placement(
            context, self._seating, shared.session_timeout, shared.store, shared.relay
        )
        rename = partial(exposed_name, self.prefix, limit=shared.max_tool_name)
        self.lists = Lists(
            context,
            self._placement,
            self._seating,
            rename,
            shared.list_ttl,
            events.tell_everyone,
            shared.on_tools_fetched,
        )
        self.health = Health(context, self._placement.pool, self._placement.scout, events.came_up)
        events.lists, events.health, events.placement = self.lists, self.health, self._placement

    def start(self) -> None:
        self._supervisor.spawn(self.health.run())
        self._placement.start()

    def leave(self) -> None:
        self._placement.leave()

    def retire(self, successor: "Upstream | None") -> None:
        for watch in list(self._watches):
            watch.end()
            if successor is not None:
                successor._take_over(watch)
        self._placement.retire()

    async def finish_calls(self) -> None:
        """Waits at least once, for a call that has found this upstream and not yet reached it."""
        with suppress(TimeoutError):
            async with self._clock.timeout(self.settings.timeout + ANSWER_SECONDS):
                await self._clock.sleep(IDLE_POLL_SECONDS)
                while self._calls or any(link.has_calls for link in self._placement.pool.links.values()):
                    await self._clock.sleep(IDLE_POLL_SECONDS)
        self.cut_off()

    def cut_off(self) -> None:
        for link in self._placement.pool.links.values():
            link.cut_off()

    async def cancel_parked(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        await self._placement.parking.abandon_all(is_withdrawn)

    async def close(self) -> None:
        await self._supervisor.close()
        await self._placement.close()
        await self._background.close(grace=CLOSE_SECONDS)
        await self.dialer.close()

    def era_for(self, caller: Caller) -> Era | None:
        """The caller's own if the server speaks it. None until the server has been reached."""
        offers = self.health.offers
        return caller.era if caller.era in offers else next(iter(offers), None)

    def offer(self, caller: Caller) -> Offer:
        era = self.era_for(caller)
        return self.health.offers[era] if era else Offer()

    def lists_in_own_process(self, caller: Caller) -> bool:
        era = self.era_for(caller)
        return era is not None and self.lists.needs_own_process(self._as_shown(caller), era)

    def has_own_tools(self, caller: Caller) -> bool:
        era = self.era_for(caller)
        return era is not None and self.lists.has_own_tools(self._as_shown(caller), era)

    async def listing(self, kind: ListKind, caller: Caller, freshness: Freshness) -> Cached:
        if (era := await self._era_for_lists(caller)) is None:
            return _UNKNOWN
        if kind.feature not in self.health.offers[era].features:
            return _NOTHING
        return await self.lists.get(kind, self._as_shown(caller), era, freshness)

    async def tools_since(self, caller: Caller, since: float, *, own: bool) -> Listing | None:
        if self.health.state != "healthy" or (era := await self._era_for_lists(caller)) is None:
            return None
        return await self.lists.tools_since(self._as_shown(caller), era, since, own=own)

    async def tools_for_call(self, caller: Caller) -> Listing:
        if (era := await self._era_for_lists(caller)) is None:
            raise self.health.unavailable()
        return await self.lists.tools_for_call(self._as_shown(caller), era)

    async def _era_for_lists(self, caller: Caller) -> Era | None:
        """Also learns whether another process has seen the caller's lists diverge."""
        await self.health.settled()
        if (era := self.era_for(caller)) is not None and self._relay.peers:
            await self._placement.learn_of(self._seating.for_calls(self._as_shown(caller), era))
        return era

    async def _call(self, call: Call, /, tool: ToolTraits | None = None) -> Result:
        """Raises the server's own error as PeerError, and Refusal if it gave no answer."""
        if (caller := self._as_shown(call.caller)) is not call.caller:
            call = replace(call, caller=caller)
        self._calls += 1
        try:
            seat = self._seat(caller)
            try:
                return await self._placement.call(seat, call, tool)
            except PeerError as error:
                stale = error.code == HEADER_MISMATCH and seat.era == "modern"
                if not stale or (newer := await self._newer_traits(call)) in (None, tool):
                    raise
            return await self._placement.call(seat, call, newer)  # refused unrun, for an old schema's headers
        except UpstreamError as error:
            raise self.refusal(error) from None
        finally:
            self._calls -= 1

    async def watch(self, caller: Caller, uri: str, notify: Notify) -> Callable[[], object]:
        watch = Watch(caller, uri, notify, await self._subscribe(caller, uri, notify), self._watches)
        self._watches.add(watch)
        return watch.end

    async def _subscribe(self, caller: Caller, uri: str, notify: Notify) -> Callable[[], object]:
        try:
            return await self._placement.watch(
                self._seat(self._as_shown(caller)), caller.principal, uri, notify
            )
        except UpstreamError as error:
            raise self.refusal(error) from None

    def _take_over(self, watch: Watch) -> None:
        async def keep() -> None:
            for failures in itertools.count(2):
                await self.health.settled()
                with suppress(Refusal, RpcError, StoreError):
                    watch.stop = await self._subscribe(watch.caller, watch.uri, watch.notify)
                    watch.notify(Notification("notifications/resources/updated", fields_of(uri=watch.uri)))
                    return
                await self._clock.sleep(backoff(failures))

        watch.stop, watch.among = self._supervisor.spawn(keep()).cancel, self._watches
        self._watches.add(watch)

    def end_session(self, caller: Caller) -> None:
        self._placement.pool.end_session(caller.session)
        if self.era_for(caller) and (seat := self._seat(self._as_shown(caller))).session is not None:
            self._background.spawn(
                self._placement.end_orphan(seat, caller.principal), expected=(StoreError, UpstreamError)
            )

    def roots_changed(self, caller: Caller) -> None:
        link = self._placement.pool.links.get(self._seating.for_calls(caller, "legacy"))
        if isinstance(link, LegacyLink):
            link.roots_changed()

    def refusal(self, error: UpstreamError) -> Refusal:
        self.health.failed(error)
        self.health.suspect()
        code: RefusalCode = "upstream_unavailable" if isinstance(error, Unavailable) else "outcome_unknown"
        return Refusal(code, f"The server '{self.name}' {error}")

    def _as_shown(self, caller: Caller) -> Caller:
        if self.settings.roots == "never" and caller.capabilities.roots:
            return replace(caller, capabilities=caller.capabilities.without_roots())
        return caller

    def _seat(self, caller: Caller) -> Seat:
        era = self.era_for(caller)
        if era is None:
            raise self.health.unavailable()
        return self._seating.for_calls(caller, era)

    async def _newer_traits(self, call: Call) -> ToolTraits | None:
        self.lists.outdate(TOOLS.feature)
        listing = (await self.listing(TOOLS, call.caller, "current")).listing or EMPTY
        entry = listing.by_name.get(read(call.params.get("name"), str) or "")
        return entry.traits if entry and call.method == "tools/call" else None
