"""Works off one of the store's queues as its jobs fall due."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.store.contract import Store, StoreError

# A process sees to the jobs that it schedules. If it dies, the others notice them within this time.
IDLE_SECONDS = 3.0


class DueJobs:
    """A job falls due again after `lease` seconds, unless its handler moves or removes it."""

    def __init__(
        self,
        store: Store,
        queue: str,
        handle: Callable[[str], Awaitable[None]],
        clock: Clock,
        *,
        lease: float,
        at_once: int,
    ) -> None:
        self._store = store
        self._queue = queue
        self._handle = handle
        self._clock = clock
        self._lease = lease
        self._at_once = at_once
        self._busy: dict[str, bool] = {}  # whether it has fallen due again meanwhile
        self._woken = asyncio.Event()
        self._loop, self._work = Background(), Background()

    def start(self) -> None:
        self._loop.spawn(self._run())

    async def close(self, grace: float = 0) -> None:
        await self._loop.close()
        await self._work.close(grace)

    async def _run(self) -> None:
        stop_watching = self._store.watch_queue(self._queue, lambda _: self._woken.set())
        try:
            while True:
                self._woken.clear()
                try:
                    until = await self._take_due()
                except StoreError:
                    until = math.inf
                await self._clock.wait(self._woken, min(until - self._clock.now(), IDLE_SECONDS))
        finally:
            stop_watching()

    async def _take_due(self) -> float:
        """Returns when to look again."""
        room = self._at_once - len(self._busy)
        if not room or (due := await self._store.next_due(self._queue)) is None:
            return math.inf
        if due > self._clock.now():
            return due + 0.001  # a timer may fire that much early
        for key in await self._store.claim(self._queue, lease=self._lease, limit=room):
            if key not in self._busy:
                self._work.spawn(self._do(key), expected=(StoreError,))
            self._busy[key] = True
        return self._clock.now()

    async def _do(self, key: str) -> None:
        try:
            while self._busy[key]:
                self._busy[key] = False
                await self._handle(key)
        finally:
            del self._busy[key]
            self._woken.set()
