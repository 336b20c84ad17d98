"""Time, as a dependency: tests pass a clock they can move."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def now(self) -> float:
        """Seconds since the Unix epoch."""
        return time.time()

    def moment(self, later: float = 0) -> datetime:
        return datetime.fromtimestamp(self.now() + later, UTC)

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(max(delay, 0), callback)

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
