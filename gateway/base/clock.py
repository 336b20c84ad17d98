"""Time, as a dependency: tests pass a clock they can move."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

SLOT_SECONDS = 0.25


class Timer(Protocol):
    def cancel(self) -> None: ...


class _Slot(dict["_SlotTimer", Callable[[], object]]):
    """The callbacks that share one timer."""

    def __init__(self, number: float) -> None:
        self.number = number


class _SlotTimer:
    __slots__ = ("_slot",)

    def __init__(self, slot: _Slot) -> None:
        self._slot = slot

    def cancel(self) -> None:
        self._slot.pop(self, None)


class Clock:
    now: Callable[[], float] = staticmethod(time.time)  # seconds since the Unix epoch

    def __init__(self) -> None:
        self._slots: dict[float, _Slot] = {}  # the newest, for each delay

    def moment(self, later: float = 0) -> datetime:
        return datetime.fromtimestamp(self.now() + later, UTC)

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(max(delay, 0), callback)

    def call_about(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Up to SLOT_SECONDS late, and far cheaper. For a timer that nearly every call cancels."""
        number = (now := self.now()) // SLOT_SECONDS
        if (slot := self._slots.get(delay)) is None or slot.number != number:
            slot = self._slots[delay] = _Slot(number)
            self.call_later((number + 1) * SLOT_SECONDS + delay - now, partial(self._fire, delay, slot))
        slot[timer := _SlotTimer(slot)] = callback
        return timer

    def _fire(self, delay: float, slot: _Slot) -> None:
        if self._slots.get(delay) is slot:
            del self._slots[delay]
        while slot:
            slot.popitem()[1]()

    @asynccontextmanager
    async def timeout(self, delay: float) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as deadline:
            timer = self.call_later(delay, lambda: deadline.reschedule(0))
            try:
                yield
            finally:
                timer.cancel()

    async def wait(self, event: asyncio.Event, delay: float) -> None:
        """Return when the event is set or the delay has passed."""
        with suppress(TimeoutError):
            async with self.timeout(delay):
                await event.wait()

    async def sleep(self, delay: float) -> None:
        await self.wait(asyncio.Event(), delay)
