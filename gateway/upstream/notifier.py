"""Acts on what an upstream says outside any call: forgets lists, and tells the clients who should know."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from gateway.base.debounce import Debouncer
from gateway.cluster.relay import Relay, Serving
from gateway.protocol.messages import Notification
from gateway.store.contract import StoreError
from gateway.upstream.adapters.connection import Connection
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.health import Health
from gateway.upstream.lists.cache import Lists
from gateway.upstream.lists.listing import KINDS
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.sessions.router import SessionRouter

# Many callers' sessions may each report changes. Beyond so many in a row, the lists that all share are
# read again once in so many seconds.
SHARED_CHANGES = (20, 1.0)


class Notice(Struct, frozen=True):
    """A notification from outside any call, and who may have it. None means everyone."""

    upstream: str | None
    notification: Notification
    principal: str | None = None
    session: str | None = None
    holder: str | None = None  # of a connected account: it is only for those who use that


class ChangeNotifier:
    """What a caller's connection hears goes to all processes. Each has its own probe connection."""

    def __init__(
        self,
        context: ConnectionContext,
        lists: Lists,
        health: Health,
        router: SessionRouter,
        announce: Callable[[Notice], None],
        relay: Relay,
    ) -> None:
        upstream = self._upstream = context.name
        self._lists = lists
        self._health = health
        self._router = router
        self._announce = announce
        self._relay = relay
        self._background = context.background
        self._spreading: dict[tuple[str, SessionKey], bool] = {}  # whether it has changed again meanwhile
        self._shared_changes: dict[str, Debouncer] = {
            kind.feature: Debouncer(
                partial(self._look_for_change_to_all, kind.feature), *SHARED_CHANGES, context.clock
            )
            for kind in KINDS
        }
        self._announced_changes: dict[str, Debouncer] = {  # are recorded even if no client asks for the list
            kind.feature: Debouncer(partial(lists.recheck_pinned, kind), *SHARED_CHANGES, context.clock)
            for kind in KINDS
        }
        self._notice, self._changed = f"notice {upstream}", f"list changed {context.topic}"
        context.on_close.callback(relay.serve(self._changed, tuple[str, SessionKey], self._changed_elsewhere))
        if context.topic == upstream:  # for all of its connected accounts too
            relay.on(self._notice, Notice, announce)
        context.events.list_changed.connect(self._heard_of_change)
        context.events.notified.connect(self._notified)
        context.events.interrupted.connect(self._interrupted)
        lists.changed.connect(self._tell_everyone)
        lists.tools_listed.connect(health.listed)
        health.came_up.connect(self._came_up)
        health.checked.connect(lambda: lists.keep_tools_fresh(health.offers))

    def close(self) -> None:
        for changes in (*self._shared_changes.values(), *self._announced_changes.values()):
            changes.cancel()

    def _came_up(self, was_missed: bool) -> None:
        self._lists.outdate(None)
        self._lists.recheck(KINDS, self._health.offers, announce=False)
        if was_missed:
            offered = {feature for offer in self._health.offers.values() for feature in offer.features}
            for feature in sorted(offered & {kind.feature for kind in KINDS}):
                self._tell_everyone(feature)

    def _tell_everyone(self, feature: str) -> None:
        self._announce(Notice(self._upstream, list_changed(feature)))

    def _heard_of_change(self, connection: Connection, feature: str) -> None:
        self._lists.outdate(feature, connection.key)
        if self._router.holds(connection.key):
            self._shared_changes[feature].signal()
            self._router.diverge(connection.key)
            if (feature, connection.key) not in self._spreading:
                self._background.spawn(self._spread(feature, connection.key))
            self._spreading[feature, connection.key] = True
        # Until it is open, its lists were shown to nobody.
        elif connection.key.principal is None and connection.is_open:
            self._tell_everyone(feature)
            self._announced_changes[feature].signal()

    def _notified(self, connection: Connection, notification: Notification) -> None:
        if connection.key.principal is not None:
            self._tell(connection.key, notification)

    def _interrupted(self, connection: Connection) -> None:
        if connection.key.principal is not None:
            if connection.is_open and self._router.has_diverged(connection.key):
                self._lists.outdate(None, connection.key)
            return
        self._health.suspect()
        if connection.is_open and self._health.is_reachable:
            self._lists.outdate(None)
            if not connection.retry_in:  # or the lists themselves may be what keeps ending its session
                self._lists.recheck(KINDS, self._health.offers, announce=True)

    async def _spread(self, feature: str, key: SessionKey) -> None:
        """Clients are told last, so that whichever process they then ask has forgotten the old list."""
        try:
            while self._spreading[feature, key]:
                self._spreading[feature, key] = False
                await self._router.save(key)
                await self._relay.tell_and_confirm(self._changed, (feature, key))
                self._tell(key, list_changed(feature))
        finally:
            del self._spreading[feature, key]

    async def _changed_elsewhere(self, change: tuple[str, SessionKey], _serving: Serving) -> None:
        feature, key = change
        with suppress(StoreError):
            await self._router.learn_of(key, afresh=True)
        self._lists.outdate(feature, key)
        self._shared_changes[feature].signal()

    def _look_for_change_to_all(self, feature: str) -> None:
        """Many servers tell only the session that made a change, even if it holds for everyone."""
        self._lists.outdate(feature)
        kinds = tuple(kind for kind in KINDS if kind.feature == feature)
        self._lists.recheck(kinds, self._health.offers, announce=True)

    def _tell(self, key: SessionKey, notification: Notification) -> None:
        notice = Notice(self._upstream, notification, key.principal, key.session)
        self._announce(notice)
        self._relay.tell(self._notice, notice)


def list_changed(feature: str) -> Notification:
    return Notification(f"notifications/{feature}/list_changed")
