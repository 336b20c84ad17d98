"""Tells every process of each change to a decision, so that nobody who waits for one has to poll."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.approvals.decision import Decision
from gateway.protocol.call import Caller, Notify
from gateway.protocol.fields import fields_of
from gateway.protocol.messages import Notification
from gateway.settings.model import ApprovalSettings
from gateway.store.contract import Store, StoreError

CREATED = "notifications/decisions/created"
_CHANNEL = "decisions"


class DecisionChange(Struct, frozen=True):
    decision: Decision  # without its arguments
    created: bool


class DecisionFeed:
    def __init__(self, settings: ApprovalSettings, store: Store) -> None:
        self.stopping = False
        self._unasked = settings.notify
        self._store = store
        self._waiting: dict[str | None, set[asyncio.Event]] = {}
        self._listeners: set[Callable[[DecisionChange], None]] = set()

    async def open(self) -> Callable[[], None]:
        return await self._store.subscribe(_CHANNEL, self._receive)

    def stop(self) -> None:
        """Send those who wait away with a receipt."""
        self.stopping = True
        for events in self._waiting.values():
            for event in events:
                event.set()

    async def publish(self, decision: Decision, *, created: bool) -> None:
        brief = replace(decision, arguments=Raw(b"null"), description=None, labels=(), budgets=())
        with suppress(StoreError):  # a waiter looks once more before it gives up
            await self._store.publish(_CHANNEL, msgspec.json.encode(DecisionChange(brief, created)))

    @contextmanager
    def watching(self, decision_id: str | None) -> Iterator[asyncio.Event]:
        """The event is set when that decision changes, and when the gateway stops."""
        events, event = self._waiting.setdefault(decision_id, set()), asyncio.Event()
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._waiting[decision_id]

    def is_watched(self, decision_id: str) -> bool:
        return decision_id in self._waiting

    @contextmanager
    def listening(self, listener: Callable[[DecisionChange], None]) -> Iterator[None]:
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def notifying(self, caller: Caller, notify: Notify, *, asked: bool) -> Iterator[None]:
        """Tell a client of each new decision that it asked for or may decide. A client that has not `asked`
        for that may log a notification that it does not know as an error."""
        audience = "all" if asked else self._unasked

        def listener(change: DecisionChange) -> None:
            held, principal = change.decision, caller.principal
            is_own = held.principal == principal.id and audience == "all"
            concerned = is_own or (audience != "none" and held.objection_to(principal) is None)
            if change.created and concerned and caller.endpoint.has_tool(held.upstream, held.tool):
                shown = ("status", "principal", "tool", "rule", "reason", "review_url", "expires_at")
                notify(
                    Notification(
                        CREATED, fields_of(decision_id=held.id, **{k: getattr(held, k) for k in shown})
                    )
                )

        with self.listening(listener):
            yield

    def _receive(self, message: bytes) -> None:
        change = msgspec.json.decode(message, type=DecisionChange)
        for event in self._waiting.get(change.decision.id, ()):
            event.set()
        for listener in tuple(self._listeners):
            listener(change)
