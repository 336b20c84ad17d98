"""Works off one of the store's queues as its jobs fall due."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from gateway.background import Background
from gateway.clock import Clock
from gateway.store.contract import Store, StoreError

log = structlog.get_logger()

# The longest that a job goes unnoticed if the word that it was scheduled gets lost.
IDLE_SECONDS = 2.0
SHORTEST_PAUSE_SECONDS = 0.005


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
        self._busy: set[str] = set()
        self._stirred = asyncio.Event()
        self._loop, self._work = Background(), Background()

    def start(self) -> None:
        self._loop.spawn(self._run())

    def stir(self) -> None:
        self._stirred.set()

    async def close(self, grace: float = 0) -> None:
        await self._loop.close()
        await self._work.close(grace)

    async def _run(self) -> None:
        while True:
            self._stirred.clear()
            try:
                pause = await self._take_due()
            except StoreError:
                pause = IDLE_SECONDS
            await self._clock.wait(self._stirred, pause)

    async def _take_due(self) -> float:
        """Returns how long to pause."""
        room = self._at_once - len(self._busy)
        if not room or (due := await self._store.next_due(self._queue)) is None:
            return IDLE_SECONDS
        if due > self._clock.now():
            return min(max(due - self._clock.now(), SHORTEST_PAUSE_SECONDS), IDLE_SECONDS)
        for key in set(await self._store.claim(self._queue, lease=self._lease, limit=room)) - self._busy:
            self._busy.add(key)
            self._work.spawn(self._do(key), expected=(StoreError,))
        return 0

    async def _do(self, key: str) -> None:
        try:
            await self._handle(key)
        finally:
            self._busy.discard(key)
            self.stir()
