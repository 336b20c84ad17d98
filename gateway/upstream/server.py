"""One configured upstream, as the pipeline sees it."""

from collections.abc import Callable
from functools import partial

import structlog
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.background import Background
from gateway.clock import Clock
from gateway.protocol.call import Call, Caller, Notify, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import HEADER_MISMATCH, PeerError, Refusal
from gateway.protocol.fields import read
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.protocol.versions import Era
from gateway.settings import model
from gateway.upstream.errors import Unavailable, UpstreamError
from gateway.upstream.health import Health
from gateway.upstream.legacy import LegacyLink
from gateway.upstream.link import Link, LinkContext
from gateway.upstream.listing import EMPTY, KINDS, TOOLS, ListKind
from gateway.upstream.lists import Cached, Freshness, Lists
from gateway.upstream.naming import exposed_name
from gateway.upstream.parking import Parking
from gateway.upstream.pool import Pool
from gateway.upstream.seats import Seating
from gateway.upstream.stateless import StatelessView
from gateway.upstream.transports.dialer import Dialer

log = structlog.get_logger()

CLOSE_SECONDS = 5.0
_UNKNOWN = Cached()
_NOTHING = Cached(EMPTY)


class Notice(Struct, frozen=True):
    """A notification from outside any call, and who may have it. None means everyone."""

    upstream: str
    notification: Notification
    principal: str | None = None
    session: str | None = None


class Shared(Struct, frozen=True):
    """What all upstreams have in common."""

    gateway_info: Raw
    max_tool_name: int
    response_bytes: int
    list_ttl: float
    session_timeout: float
    announce: Callable[[Notice], None]
    clock: Clock


class Upstream:
    def __init__(self, name: str, settings: model.Upstream, shared: Shared) -> None:
        self.name = name
        self.settings = settings
        self.prefix = name if settings.prefix is None else settings.prefix
        self._announce = shared.announce
        self._background = Background()
        self._supervisor = Background()
        self.dialer = Dialer(name, settings, shared.response_bytes, self._background)
        context = LinkContext(
            name, settings, self.dialer, self, shared.gateway_info, shared.clock, self._background
        )
        self._seating = Seating(settings)
        permanent = {self._seating.for_lists("modern"), self._seating.for_lists("legacy")}
        self._pool = Pool(context, permanent, shared.session_timeout)
        self._stateless = StatelessView(Parking(shared.clock, self._supervisor))
        rename = partial(exposed_name, self.prefix, limit=shared.max_tool_name)
        self.lists = Lists(context, self._pool, self._seating, rename, shared.list_ttl, self._tell_everyone)
        self.health = Health(
            context, self._pool, lambda era: self._pool.get(self._seating.for_lists(era)), self._up
        )

    def start(self) -> None:
        self._supervisor.spawn(self.health.run())

    async def close(self) -> None:
        await self._supervisor.close()
        await self._pool.close()
        await self._background.close(grace=CLOSE_SECONDS)
        await self.dialer.close()

    def era_for(self, caller: Caller) -> Era | None:
        """The caller's own if the server speaks it. None until the server has been reached."""
        offers = self.health.offers
        return caller.era if caller.era in offers else next(iter(offers), None)

    def offer(self, caller: Caller) -> Offer:
        era = self.era_for(caller)
        return self.health.offers[era] if era else Offer()

    async def listing(self, kind: ListKind, caller: Caller, freshness: Freshness) -> Cached:
        await self.health.settled()
        era = self.era_for(caller)
        if era is None:
            return _UNKNOWN
        if kind.feature not in self.health.offers[era].features:
            return _NOTHING
        return await self.lists.get(kind, self._as_shown(caller), era, freshness)

    async def call(self, call: Call, tool: ToolTraits | None = None) -> Result:
        """Raises the server's own error as PeerError, and Refusal if it gave no answer."""
        if (caller := self._as_shown(call.caller)) is not call.caller:
            call = replace(call, caller=caller)
        try:
            link = self._link(caller)
            if link.seat.era == "legacy":
                return await self._stateless.call(link, call, tool)
            try:
                return await link.call(call, tool)
            except PeerError as error:
                if error.code != HEADER_MISMATCH or (newer := await self._newer_traits(call)) in (None, tool):
                    raise
                return await link.call(call, newer)  # it was refused unrun, for headers from an old schema
        except UpstreamError as error:
            raise self.refusal(error) from None

    async def watch(self, caller: Caller, uri: str, notify: Notify) -> Callable[[], None]:
        try:
            return await self._link(self._as_shown(caller)).watch(uri, notify)
        except UpstreamError as error:
            raise self.refusal(error) from None

    def end_session(self, session: str) -> None:
        self._pool.end(lambda link: link.seat.session == session)

    def roots_changed(self, caller: Caller) -> None:
        link = self._pool.links.get(self._seating.for_calls(caller, "legacy"))
        if isinstance(link, LegacyLink):
            link.roots_changed()

    def refusal(self, error: UpstreamError) -> Refusal:
        self.health.suspect()
        if isinstance(error, Unavailable):
            advice = "The request did not run, so it is safe to try again shortly."
            return Refusal("upstream_unavailable", f"The server '{self.name}' {error}. {advice}")
        advice = "The request may have run. Check whether it took effect before you repeat it."
        return Refusal("outcome_unknown", f"The server '{self.name}' {error}. {advice}")

    def _as_shown(self, caller: Caller) -> Caller:
        if self.settings.roots == "never" and caller.capabilities.roots:
            return replace(caller, capabilities=caller.capabilities.without_roots())
        return caller

    def _link(self, caller: Caller) -> Link:
        era = self.era_for(caller)
        if era is None:
            raise self.health.unavailable()
        return self._pool.get(self._seating.for_calls(caller, era), caller.info)

    async def _newer_traits(self, call: Call) -> ToolTraits | None:
        self.lists.outdate(TOOLS.feature)
        listing = (await self.listing(TOOLS, call.caller, "current")).listing or EMPTY
        entry = listing.by_name.get(read(call.params.get("name"), str) or "")
        return entry.traits if entry and call.method == "tools/call" else None

    def _up(self, was_missed: bool) -> None:
        self.lists.outdate(None)
        self.lists.recheck((TOOLS,), self.health.offers, announce=False)
        if was_missed:
            offered = {feature for offer in self.health.offers.values() for feature in offer.features}
            for feature in sorted(offered & {kind.feature for kind in KINDS}):
                self._tell_everyone(feature)

    def _tell_everyone(self, feature: str) -> None:
        self._announce(Notice(self.name, Notification(f"notifications/{feature}/list_changed")))

    def list_changed(self, link: Link, notification: Notification) -> None:
        feature, seat = notification.method.split("/")[1], link.seat
        self.lists.outdate(feature, seat)
        # A session that is still being opened has shown its lists to nobody yet.
        if seat.principal is not None or link.is_open:
            self._announce(Notice(self.name, notification, seat.principal, seat.session))
        if seat.principal is not None:  # many servers tell only the session that made a change for all
            self.lists.recheck(
                tuple(k for k in KINDS if k.feature == feature), self.health.offers, announce=True
            )

    def noticed(self, link: Link, notification: Notification) -> None:
        if link.seat.principal is not None:
            self._announce(Notice(self.name, notification, link.seat.principal, link.seat.session))

    def interrupted(self, link: Link) -> None:
        if link.seat.principal is None:
            self.health.suspect()
            if link.is_open and self.health.state == "healthy":
                self.lists.outdate(None)
                self.lists.recheck(KINDS, self.health.offers, announce=True)
