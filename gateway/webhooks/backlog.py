"""Bounds the events that are kept for a disabled handler. The counts start from zero at each disabling."""

from gateway.base.clock import Clock
from gateway.store.contract import Store
from gateway.webhooks.handlers import Handler

MAX_BYTES = 64 << 20


class Backlog:
    def __init__(self, max_events: int, retention: float, store: Store, clock: Clock) -> None:
        self._max_events = max_events
        self._retention = retention
        self._store = store
        self._clock = clock

    async def admit(self, handler: Handler, size: int) -> bool:
        """If not, the event is counted as dropped."""
        fits = await self._add(handler, "bytes", size) <= MAX_BYTES
        if fits and await self._add(handler, "events", 1) <= self._max_events:
            return True
        await self._add(handler, "bytes", -size)
        await self._add(handler, "dropped", 1)
        return False

    async def dropped(self, handler: Handler) -> int:
        count = await self._store.counter(_counter(handler, "dropped")) if handler.disabled_at else None
        return count.value if count else 0

    async def _add(self, handler: Handler, what: str, amount: int) -> int:
        """A count ends when the first dead letter that it counted does."""
        expires = self._clock.now() + self._retention
        return await self._store.increment(_counter(handler, what), amount, expires=expires)


def _counter(handler: Handler, what: str) -> str:
    return f"backlog {what} {handler.id} {handler.disabled_at}"
