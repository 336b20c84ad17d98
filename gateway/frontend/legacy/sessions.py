"""Creates, finds, renews and ends legacy sessions. The store decides whether one exists."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.catalog.changes import Changes
from gateway.cluster.relay import Relay, Serving
from gateway.frontend.legacy.session import TO_CLIENT, Session, SessionState
from gateway.frontend.legacy.watches import SessionWatches
from gateway.protocol.call import Caller
from gateway.protocol.endpoint import Endpoint
from gateway.protocol.messages import Notification, parse_one
from gateway.settings.model import SessionSettings
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Record, Store, StoreError, time_rank
from gateway.store.retry import retry_on_conflict

log = structlog.get_logger()

MAX_PER_PRINCIPAL = 10_000  # beyond it, the least recently used ends
MAX_IN_MEMORY = 50_000
MAX_SLACK_SECONDS = 60.0
# Other processes are told of a change before the client is. This covers one that did not hear.
RECHECK_SECONDS = 1.0
_TABLE = "sessions"
_CHANGED = "session changed"
_LEGAL_ID = re.compile(r"[!-~]{1,256}")

_Asker = tuple[Principal, Endpoint]
Change = Callable[[SessionState], SessionState]


class _Held(Struct):
    session: Session
    version: str
    expires: float
    stop_listening: Callable[[], None]
    checked_at: float
    renewing: bool = False
    restoring: bool = False


class Sessions:
    def __init__(
        self,
        settings: SessionSettings,
        store: Store,
        changes: Changes,
        watches: SessionWatches,
        on_end: Callable[[Caller], None],
        relay: Relay,
        clock: Clock,
        background: Background,
    ) -> None:
        self._settings = settings
        self._store = store
        self._changes = changes
        self._watches = watches
        self._on_end = on_end
        self._relay = relay
        self._stopping = False
        self._clock = clock
        self._background = background
        self._held: OrderedDict[str, _Held] = OrderedDict()
        # A session is stored to last this much longer than its timeout, so that most uses need no write.
        self._slack = min(settings.timeout / 10, MAX_SLACK_SECONDS)
        relay.serve(_CHANGED, str, self._changed_elsewhere)
        relay.on(TO_CLIENT, tuple[str, Raw], self._send_here)

    def throwaway(self, principal: Principal, endpoint: Endpoint, state: SessionState) -> Session:
        return Session(None, principal, endpoint, state, self._relay, self._clock)

    def held(self, session_id: str) -> Session | None:
        return held.session if (held := self._held.get(session_id)) else None

    async def create(
        self, principal: Principal, endpoint: Endpoint, state: SessionState, session_id: str | None = None
    ) -> Session:
        index = _index(state)
        is_full = await self._store.count(_TABLE, index) >= MAX_PER_PRINCIPAL
        surplus = (await self._store.scan(_TABLE, index, limit=1)).records if is_full else []
        write = self._put(session_id or secrets.token_hex(16), state, ABSENT)
        await self._store.commit([write])  # first, since an id that a client chose may be taken
        for oldest in surplus:
            await self._end(oldest.key)
        log.debug("session opened", principal=state.principal, version=state.version, session=write.key[:6])
        held = self._hold(Record(write.key, write.value, write.version, write.expires), (principal, endpoint))
        assert held is not None
        return held.session

    async def find(self, session_id: str, principal: Principal, endpoint: Endpoint) -> Session | None:
        """Another principal's session looks like none at all."""
        held = self._held.get(session_id)
        if held is None or min(held.expires, held.checked_at + RECHECK_SECONDS) <= self._clock.now():
            if not _LEGAL_ID.fullmatch(session_id):
                return None
            held = await self._load(session_id, (principal, endpoint))
        if held is None and self._settings.adopt_client_ids:
            with suppress(Conflict):
                return await self.create(
                    principal, endpoint, SessionState(principal.id, endpoint.name), session_id
                )
            held = await self._load(session_id, (principal, endpoint))
        if held is None or held.session.state.bound_to != (principal.id, endpoint.name):
            return None
        held.session.principal = principal
        self.used(held.session)
        return held.session

    def used(self, session: Session) -> None:
        if session.id is None or (held := self._held.get(session.id)) is None:
            return
        self._held.move_to_end(session.id)
        if not held.renewing and held.expires < self._clock.now() + self._settings.timeout:
            held.renewing = True
            self._background.spawn(self._renew(session.id, held), expected=(StoreError,))

    async def update(self, session: Session, change: Change) -> None:
        if session.id is not None:
            await self._write(session.id, change)
            await self._relay.tell_and_confirm(_CHANGED, session.id)
            await self._watches.align(session)

    async def take_stream(self, session: Session) -> None:
        """From now on, what any process has for the client comes here."""
        await self.update(session, lambda state: replace(state, stream_node=self._relay.node))

    def stream_closed(self, session: Session) -> None:
        def vacate(state: SessionState) -> SessionState:
            return (
                replace(state, stream_node=None) if session.streams_here and not session.has_stream else state
            )

        self.used(session)
        # Another node may still have an older stream of this session, which can take over.
        if self._relay.peers and not self._stopping and not session.ended:
            self._background.spawn(self.update(session, vacate), expected=(StoreError,))

    @retry_on_conflict
    async def _write(self, session_id: str, change: Change) -> None:
        if (held := self._held.get(session_id)) is None:
            return
        # It may have lapsed in the store while it was in use here, as when the machine slept.
        expected = held.version if held.expires > self._clock.now() else ABSENT
        state = change(held.session.state)
        write = self._put(session_id, state, expected)
        try:
            await self._store.commit([write])
        except Conflict:
            await self._load(session_id)
            raise
        held.session.adopt(state)
        held.version, held.expires = write.version, write.expires or 0

    async def end(self, session: Session) -> None:
        if session.id is not None:
            await self._end(session.id)

    def hang_up(self) -> None:
        """Close the streams of this process. The sessions go on, here or elsewhere."""
        self._stopping = True
        for held in self._held.values():
            held.session.hang_up()

    async def sweep_forever(self) -> None:
        while True:
            await self._clock.sleep(min(self._settings.timeout / 4, MAX_SLACK_SECONDS / 2))
            for session_id, held in list(self._held.items()):
                if held.session.in_use:
                    self.used(held.session)
                    self._take_vacant_stream(held.session)
                    self._restore_watches(held)
                elif held.expires <= self._clock.now():
                    with suppress(StoreError):
                        await self._load(session_id)

    async def stop_watches(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        """They stay stored, for the next stream that a valid credential opens."""
        for session in [held.session for held in self._held.values() if held.session.watches]:
            if await is_withdrawn(session.principal):
                session.stop_watching()

    def _notify(self, session_id: str, notification: Notification) -> None:
        held = self._held[session_id]
        held.session.notify(notification)
        if notification.method == "notifications/resources/list_changed":  # as after a reload or an outage
            self._restore_watches(held)

    def _restore_watches(self, held: _Held) -> None:
        """Try again those that failed, as when their upstream was still down after a restart."""

        async def restore() -> None:
            try:
                await self._watches.align(session)
            finally:
                held.restoring = False

        session = held.session
        if (
            session.has_stream
            and not held.restoring
            and len(session.watches) < len(session.state.subscriptions)
        ):
            held.restoring = True
            self._background.spawn(restore())

    async def _changed_elsewhere(self, session_id: str, _serving: Serving) -> None:
        if session_id in self._held and (held := await self._load(session_id)):
            self._take_vacant_stream(held.session)
            await self._watches.align(held.session)

    def _take_vacant_stream(self, session: Session) -> None:
        if session.has_stream and not (session.streams_here or session.streams_elsewhere or self._stopping):
            self._background.spawn(self.take_stream(session), expected=(StoreError,))

    def _send_here(self, sent: tuple[str, Raw]) -> None:
        if session := self.held(sent[0]):
            session.send_here(parse_one(sent[1]))

    async def _renew(self, session_id: str, held: _Held) -> None:
        try:
            await self._write(session_id, lambda state: state)
        finally:
            held.renewing = False

    async def _end(self, session_id: str) -> None:
        await self._store.commit([Delete(_TABLE, session_id)])
        await self._relay.tell_and_confirm(_CHANGED, session_id)
        self._forget(session_id, ended=True)

    async def _load(self, session_id: str, asker: _Asker | None = None) -> _Held | None:
        """A session comes into memory only at a request of its own principal's, to its own endpoint."""
        before = held.version if (held := self._held.get(session_id)) else None
        record = await self._store.get(_TABLE, session_id)
        held = self._held.get(session_id)
        if held is not None and held.version != before:  # written here meanwhile, so the read may be older
            return await self._load(session_id, asker)
        if record is None:
            if held is not None and held.session.in_use and held.expires <= self._clock.now():
                return held  # it has only lapsed, and its next renewal puts it back
            self._forget(session_id, ended=True)
            return None
        return self._hold(record, asker)

    def _hold(self, record: Record, asker: _Asker | None) -> _Held | None:
        state = msgspec.json.decode(record.value, type=SessionState)
        held = self._held.get(record.key)
        if held is not None and held.session.state.bound_to == state.bound_to:
            held.session.adopt(state)
            held.version, held.expires, held.checked_at = (
                record.version,
                record.expires or 0,
                self._clock.now(),
            )
            return held
        self._forget(record.key, ended=True)
        if asker is None or state.bound_to != (asker[0].id, asker[1].name):
            return None
        if len(self._held) >= MAX_IN_MEMORY:
            self._forget(
                next((key for key, old in self._held.items() if not old.session.in_use), ""), ended=False
            )
        session = Session(record.key, *asker, state, self._relay, self._clock)
        stop = self._changes.listen(session.caller(session.principal), partial(self._notify, record.key))
        held = self._held[record.key] = _Held(
            session, record.version, record.expires or 0, stop, self._clock.now()
        )
        return held

    def _forget(self, session_id: str, *, ended: bool) -> None:
        if (held := self._held.pop(session_id, None)) is not None:
            held.stop_listening()
            held.session.end()
            if ended:
                log.debug("session ended", principal=held.session.state.principal, session=session_id[:6])
                self._on_end(held.session.caller(held.session.principal))

    def _put(self, session_id: str, state: SessionState, expect: str) -> Put:
        now = self._clock.now()
        expires = now + self._settings.timeout + self._slack
        return Put(
            _TABLE, session_id, msgspec.json.encode(state), expect, expires, {_index(state): time_rank(now)}
        )


def _index(state: SessionState) -> str:
    return f"principal:{state.principal}"
