"""Goes through what is open or stored after something that it depends on has changed."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from gateway.base.clock import Clock
from gateway.base.signals import Signal
from gateway.store.contract import StoreError

log = structlog.get_logger()

PAUSE_SECONDS = 0.2  # so that a burst of changes causes few sweeps
RETRY_SECONDS = 5.0


class Unfinished(Exception):
    """A sweep could not see to everything, and is to be tried again."""


class Reconciler:
    """It also sweeps at the start, for what changed while the gateway was not running."""

    def __init__(
        self, sweep: Callable[[], Awaitable[None]], clock: Clock, after: Signal[[]] | None = None
    ) -> None:
        self._sweep = sweep
        self._clock = clock
        self._due = asyncio.Event()
        if after is not None:
            after.connect(self._due.set)

    async def run(self) -> None:
        while True:
            self._due.clear()
            try:
                await self._sweep()
            except Exception as error:
                if not isinstance(error, StoreError | Unfinished):
                    log.error("a sweep failed", exc_info=error)
                await self._clock.wait(self._due, RETRY_SECONDS)
                self._due.set()
            await self._clock.sleep(PAUSE_SECONDS)
            await self._due.wait()
