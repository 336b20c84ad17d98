"""Writes events to the store in groups, and keeps them while the store is down."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

import structlog
from msgspec import Struct

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.store.contract import Append, Put, Store, StoreError, Write
from gateway.store.probe import MAX_REFUSALS, SAFE_BYTES, takes_small_writes

log = structlog.get_logger()

MAX_BACKLOG = 10_000
MAX_BACKLOG_BYTES = 64 << 20
MAX_GROUP, MAX_GROUP_BYTES = 1000, SAFE_BYTES  # a larger event is committed alone
RETRY_SECONDS = (0.02, 0.5)  # with a call waiting, and without
GATHER_TURNS = 3  # of the event loop, for calls that are just ending, if the last commit was shared

Shorten = Callable[[Sequence[Write]], Sequence[Write]]  # to write instead, if the store will not take these


class _Entry(Struct, gc=False):
    writes: Sequence[Write]  # an event, and those that it causes
    size: int
    shorten: Shorten | None = None


class Journal:
    """Large events have a queue of their own, so that no other waits behind one."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._small, self._large = _Queue(store, clock), _Queue(store, clock)

    @property
    def failing(self) -> bool:
        return self._small.failing

    def is_full(self, size: int) -> bool:
        return self._small.full or (size > MAX_GROUP_BYTES and self._large.full)

    def is_stuck(self, size: int) -> bool:
        """Whether an event of this size would find the store down and the backlog full."""
        return self._small.stuck or (size > MAX_GROUP_BYTES and self._large.stuck)

    def add(self, writes: Sequence[Write], shorten: Shorten) -> asyncio.Future[None]:
        """The future is done once the event is stored, or an attempt that began after this has failed."""
        if (size := _size(writes)) > MAX_GROUP_BYTES:
            return self._large.add(_Entry(writes, size, shorten))
        return self._small.add(_Entry(writes, size))

    async def close(self) -> None:
        await asyncio.gather(self._small.close(), self._large.close())


class _Queue:
    """Whatever arrives while one commit is under way forms the next, so the cost of a commit is
    shared under load and nobody waits for a timer when it is quiet."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.failing = False
        self._store = store
        self._clock = clock
        self._backlog: deque[_Entry] = deque()
        self._backlog_bytes = 0
        self._group = 0  # how many entries the last commit had
        self._name, self._commits, self._refusals = secrets.token_hex(8), 0, 0
        self._waiting: deque[asyncio.Future[None]] = deque()  # for the last entries of the backlog
        self._writer: asyncio.Task[None] | None = None
        self._background = Background()
        self._hurry = asyncio.Event()
        self._closing = False

    @property
    def full(self) -> bool:
        return len(self._backlog) >= MAX_BACKLOG or self._backlog_bytes >= MAX_BACKLOG_BYTES

    @property
    def stuck(self) -> bool:
        return self.failing and self.full

    def add(self, entry: _Entry) -> asyncio.Future[None]:
        self._backlog.append(entry)
        self._backlog_bytes += entry.size
        if self._writer is None:
            self._writer = self._background.spawn(self._write())
        if self.failing:  # the store may be back
            self._hurry.set()
        self._waiting.append(stored := asyncio.get_running_loop().create_future())
        return stored

    async def close(self) -> None:
        self._closing = True
        self._hurry.set()
        if self._writer is not None:
            await self._writer
        if self._backlog:
            log.error("activity events lost: the store is down at shutdown", count=len(self._backlog))

    async def _write(self) -> None:
        try:
            while self._backlog:
                for _ in range(GATHER_TURNS if self._group > 1 else 0):
                    await asyncio.sleep(0)
                last_try, waiting = self._closing, len(self._waiting)
                self._hurry.clear()
                if not self.failing:  # otherwise the same group again, since it may have been stored
                    self._group = self._next_group()
                if await self._commit():
                    self._release(len(self._waiting) - len(self._backlog))
                elif last_try:
                    return
                elif not await self._is_refused():
                    self._release(waiting)
                    await asyncio.sleep(RETRY_SECONDS[0])
                    await self._clock.wait(self._hurry, RETRY_SECONDS[1])
        finally:
            self._writer = None
            self._release(len(self._waiting))

    def _next_group(self) -> int:
        count = size = 0
        for entry in islice(self._backlog, MAX_GROUP):
            if (size := size + entry.size) > MAX_GROUP_BYTES:
                break
            count += 1
        return count or 1

    async def _commit(self) -> bool:
        writes = [write for entry in islice(self._backlog, self._group) for write in entry.writes]
        try:
            await self._store.commit(writes, serial=(self._name, self._commits))
        except StoreError as error:
            if not self.failing:
                log.error("cannot store activity; keeping events in memory", error=str(error))
            self.failing = True
            return False
        if self.failing:
            log.info("storing activity again", backlog=len(self._backlog))
        self.failing, self._commits, self._refusals = False, self._commits + 1, 0
        for _ in range(self._group):
            self._backlog_bytes -= self._backlog.popleft().size
        return True

    async def _is_refused(self) -> bool:
        """Whether it is the size of this one event that the store fails on. In the end it is shortened."""
        if (whole := self._backlog[0]).shorten is None:
            return False
        if not await takes_small_writes(self._store):
            self._refusals = 0
            return False
        self._refusals += 1
        if self._refusals == MAX_REFUSALS:
            log.error("the store does not take an event; storing it without its arguments", bytes=whole.size)
            shortened = whole.shorten(whole.writes)
            self._backlog[0] = _Entry(shortened, _size(shortened))
            self._backlog_bytes += self._backlog[0].size - whole.size
        return True

    def _release(self, count: int) -> None:
        for _ in range(count):
            if not (stored := self._waiting.popleft()).done():
                stored.set_result(None)


def _size(writes: Sequence[Write]) -> int:
    return sum([len(write.value) for write in writes if isinstance(write, (Append, Put))])
