"""The connections of one process, with their number and every wait bounded."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import asyncpg

from gateway.base.background import Background
from gateway.store.contract import StoreError
from gateway.store.postgres.connecting import Connection, Connector, Direct, as_store_error
from gateway.store.postgres.history import LossDetector
from gateway.store.postgres.schema import prepare

T = TypeVar("T")

MAX_CONNECTIONS = 8
MAX_WRITERS = 5  # they may wait for locks, and must leave room for authentication and for heartbeats
MAX_WRITERS_OF_A_SLOT = 2  # one commits, and the next is ready. More would keep other tables' writers out
WAIT_SECONDS = 5.0  # for a connection, and again for the answer
BYTES_PER_SECOND = 8 << 20  # a large statement is given time at this rate
STANDBY_POLL_SECONDS = 1.0

_WAITING_FOR_STANDBY = "SELECT FROM pg_stat_activity WHERE usename = user AND wait_event = 'SyncRep' LIMIT 1"


class Pool:
    def __init__(self, primary: Connector, history: LossDetector) -> None:
        self._primary = primary
        self._history = history
        self._writers = asyncio.Semaphore(MAX_WRITERS)
        self._slots = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(MAX_WRITERS_OF_A_SLOT))
        self._held_up: set[asyncio.Task[Any]] = set()
        self._background = Background()
        self._closed = False
        self._pool = asyncpg.create_pool(
            min_size=0,
            max_size=MAX_CONNECTIONS,
            max_queries=1 << 62,
            connect=self.connect,
            reset=_keep_settings,
        )
        history.moved.connect(self._expire)

    @property
    def waits_for_standby(self) -> bool:
        return bool(self._held_up)

    async def open(self) -> None:
        await self._pool

    async def connect(self, *_: Any, **__: Any) -> Direct:
        """One that is ready for use. It is no part of the pool, unless that has asked for it."""
        connection = await self._primary.connect()
        try:
            await prepare(connection)
            await self._history.check(connection)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def read(self, query: str, *arguments: Any) -> list[asyncpg.Record]:
        return await self.run(lambda connection: connection.fetch(query, *arguments))

    async def write(self, query: str, *arguments: Any) -> list[asyncpg.Record]:
        return await self.run(lambda connection: connection.fetch(query, *arguments), slots=())

    async def run(
        self, work: Callable[[Connection], Awaitable[T]], *, slots: Sequence[int] | None = None, size: int = 0
    ) -> T:
        """Whatever may wait for a lock names its `slots`, even if it has none.
        Once begun it is finished even if the caller is cancelled, since to stop it costs a connection."""
        if self._closed:
            raise StoreError("the store is closed")
        turns = [] if slots is None else [*map(self._slots.__getitem__, slots), self._writers]
        with as_store_error():
            async with AsyncExitStack() as held, asyncio.timeout(WAIT_SECONDS):
                for turn in turns:
                    await held.enter_async_context(turn)
                connection = await held.enter_async_context(self._pool.acquire())
                running = self._background.spawn(
                    _finish(work, connection, held.pop_all()), expected=(Exception,)
                )
            seconds = WAIT_SECONDS + size / BYTES_PER_SECOND
            timer = asyncio.get_running_loop().call_later(seconds, self._give_up, running, bool(turns))
            running.add_done_callback(lambda _: timer.cancel())
            await asyncio.wait([running], timeout=seconds)
            if not running.done() or running.cancelled():
                raise TimeoutError
            return running.result()

    async def close(self) -> None:
        self._closed = True
        await self._background.close(grace=0 if self.waits_for_standby else WAIT_SECONDS)
        self._pool.terminate()

    def _give_up(self, running: asyncio.Task[Any], may_write: bool) -> None:
        """A server process that waits for its standby does not notice that its connection has closed.
        So such a one is kept, or they would pile up until nobody could connect."""

        async def end() -> None:
            with suppress(StoreError):
                while may_write and not running.done() and await self.read(_WAITING_FOR_STANDBY):
                    self._held_up.add(running)
                    await asyncio.wait([running], timeout=STANDBY_POLL_SECONDS)
            self._held_up.discard(running)
            running.cancel()

        self._background.spawn(end())

    def _expire(self) -> None:
        self._background.spawn(self._pool.expire_connections())


async def _finish(
    work: Callable[[Connection], Awaitable[T]], connection: Connection, held: AsyncExitStack
) -> T:
    async with held:
        try:
            return await work(connection)
        except asyncpg.LockNotAvailableError:
            raise
        except BaseException:  # the next connection goes to the primary, and sets up what is missing
            with suppress(asyncpg.InterfaceError):  # it has closed, and the pool has taken it back
                connection.terminate()
            raise


async def _keep_settings(_: Connection) -> None:
    """The library would reset them, with a round trip after each use."""
