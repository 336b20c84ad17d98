"""Writes events to the store in groups, and keeps them while the store is down."""

import asyncio
import secrets
from collections.abc import Sequence

import structlog

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.store.contract import Append, Put, Store, StoreError, Write

log = structlog.get_logger()

MAX_BACKLOG = 10_000
MAX_BACKLOG_BYTES = 128 << 20
MAX_GROUP = 1000
RETRY_SECONDS = 1.0
GATHER_TURNS = 3  # of the event loop, for calls that are just ending, if the last commit was shared


class Journal:
    """Whatever arrives while one commit is under way forms the next, so the cost of a commit is
    shared under load and nobody waits for a timer when it is quiet."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._backlog: list[Sequence[Write]] = []  # each an event, and the writes that it causes
        self._backlog_bytes = 0
        self._group: list[Sequence[Write]] = []
        self._name, self._commits = secrets.token_hex(8), 0
        self._waiting: list[asyncio.Future[None]] = []  # for the last entries of the backlog
        self._writer: asyncio.Task[None] | None = None
        self._background = Background()
        self._closing = asyncio.Event()
        self.failing = False

    @property
    def full(self) -> bool:
        return len(self._backlog) >= MAX_BACKLOG or self._backlog_bytes >= MAX_BACKLOG_BYTES

    def add(self, writes: Sequence[Write]) -> asyncio.Future[None]:
        """The future is done once the entry is stored, or is known to have to wait for the store."""
        self._backlog.append(writes)
        self._backlog_bytes += _size(writes)
        if self._writer is None:
            self._writer = self._background.spawn(self._write())
        stored = asyncio.get_running_loop().create_future()
        if self.failing:
            stored.set_result(None)
        else:
            self._waiting.append(stored)
        return stored

    async def close(self) -> None:
        self._closing.set()
        if self._writer is not None:
            await self._writer
        if self._backlog:
            log.error("activity events lost: the store is down at shutdown", count=len(self._backlog))

    async def _write(self) -> None:
        try:
            while self._backlog:
                for _ in range(GATHER_TURNS if len(self._group) > 1 else 0):
                    await asyncio.sleep(0)
                last_try = self._closing.is_set()
                if not self.failing:  # otherwise the same group again, since it may have been stored
                    self._group = self._backlog[:MAX_GROUP]
                if not await self._commit(self._group):
                    if last_try:
                        return
                    await self._clock.wait(self._closing, RETRY_SECONDS)
        finally:
            self._writer = None
            self._release(keep=0)

    async def _commit(self, group: list[Sequence[Write]]) -> bool:
        try:
            await self._store.commit(
                [write for writes in group for write in writes], serial=(self._name, self._commits)
            )
        except StoreError as error:
            if not self.failing:
                log.error("cannot store activity; keeping events in memory", error=str(error))
            self.failing = True
            self._release(keep=0)
            return False
        if self.failing:
            log.info("storing activity again", backlog=len(self._backlog))
        self.failing = False
        self._commits += 1
        del self._backlog[: len(group)]
        self._backlog_bytes -= sum(map(_size, group))
        self._release(keep=len(self._backlog))
        return True

    def _release(self, keep: int) -> None:
        done = max(len(self._waiting) - keep, 0)
        for stored in self._waiting[:done]:
            if not stored.done():
                stored.set_result(None)
        del self._waiting[:done]


def _size(writes: Sequence[Write]) -> int:
    return sum([len(write.value) for write in writes if isinstance(write, Append | Put)])
