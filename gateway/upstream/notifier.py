"""Acts on what an upstream says outside any call: forgets lists, and tells the clients who should know."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from gateway.base.background import Background
from gateway.cluster.relay import Emit, Relay
from gateway.protocol.messages import Notification
from gateway.store.contract import StoreError
from gateway.upstream.adapters.connection import Link
from gateway.upstream.health import Health
from gateway.upstream.lists.cache import Lists
from gateway.upstream.lists.listing import KINDS
from gateway.upstream.session_keys import Seat
from gateway.upstream.sessions.router import Placement


class Notice(Struct, frozen=True):
    """A notification from outside any call, and who may have it. None means everyone."""

    upstream: str | None
    notification: Notification
    principal: str | None = None
    session: str | None = None


class Announcer:
    """What a caller's seat hears goes to all processes. What a scout hears stays here: each has its own."""

    lists: Lists
    health: Health
    placement: Placement

    def __init__(
        self, upstream: str, announce: Callable[[Notice], None], relay: Relay, background: Background
    ) -> None:
        self._upstream = upstream
        self._announce = announce
        self._relay = relay
        self._background = background
        self._spreading: dict[tuple[str, Seat], bool] = {}  # whether it has changed again meanwhile
        self._notice, self._changed = f"notice {upstream}", f"list changed {upstream}"
        relay.on(self._notice, Notice, announce)
        relay.serve(self._changed, tuple[str, Seat], self._changed_elsewhere)

    def came_up(self, was_missed: bool) -> None:
        self.lists.outdate(None)
        self.lists.recheck(KINDS, self.health.offers, announce=False)
        if was_missed:
            offered = {feature for offer in self.health.offers.values() for feature in offer.features}
            for feature in sorted(offered & {kind.feature for kind in KINDS}):
                self.tell_everyone(feature)

    def tell_everyone(self, feature: str) -> None:
        self._announce(Notice(self._upstream, _list_changed(feature)))

    async def opened(self, link: Link) -> None:
        await self.placement.save(link.seat)

    def list_changed(self, link: Link, feature: str) -> None:
        self.lists.outdate(feature, link.seat)
        if self.placement.holds(link.seat):
            self.placement.diverge(link.seat)
            if (feature, link.seat) not in self._spreading:
                self._background.spawn(self._spread(feature, link.seat))
            self._spreading[feature, link.seat] = True
        elif link.seat.principal is None and link.is_open:  # until then, its lists were shown to nobody
            self.tell_everyone(feature)

    def noticed(self, link: Link, notification: Notification) -> None:
        if link.seat.principal is not None:
            self._tell(link.seat, notification)

    def interrupted(self, link: Link) -> None:
        if link.seat.principal is not None:
            if link.is_open and self.placement.has_diverged(link.seat):
                self.lists.outdate(None, link.seat)
            return
        self.health.suspect()
        if link.is_open and self.health.state == "healthy":
            self.lists.outdate(None)
            self.lists.recheck(KINDS, self.health.offers, announce=True)

    async def _spread(self, feature: str, seat: Seat) -> None:
        """Clients are told last, so that whichever process they then ask has forgotten the old list."""
        try:
            while self._spreading[feature, seat]:
                self._spreading[feature, seat] = False
                await self.placement.save(seat)
                await self._relay.tell_and_confirm(self._changed, (feature, seat))
                self._tell(seat, _list_changed(feature))
                self._look_for_change_to_all(feature)
        finally:
            del self._spreading[feature, seat]

    async def _changed_elsewhere(self, change: tuple[str, Seat], _emit: Emit) -> None:
        feature, seat = change
        with suppress(StoreError):
            await self.placement.learn_of(seat, afresh=True)
        self.lists.outdate(feature, seat)
        self._look_for_change_to_all(feature)

    def _look_for_change_to_all(self, feature: str) -> None:
        """Many servers tell only the session that made a change, even if it holds for everyone."""
        kinds = tuple(kind for kind in KINDS if kind.feature == feature)
        self.lists.recheck(kinds, self.health.offers, announce=True)

    def _tell(self, seat: Seat, notification: Notification) -> None:
        notice = Notice(self._upstream, notification, seat.principal, seat.session)
        self._announce(notice)
        self._relay.tell(self._notice, notice)


def _list_changed(feature: str) -> Notification:
    return Notification(f"notifications/{feature}/list_changed")
