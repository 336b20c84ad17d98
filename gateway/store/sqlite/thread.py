"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk."""

import asyncio
import sqlite3
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from gateway.store.contract import StoreError
from gateway.store.sqlite.schema import connect

T = TypeVar("T")
Job = tuple[Callable[[sqlite3.Connection], Any], asyncio.Future[Any]]
MAX_WAITING = 4096
STREAM_ROWS = 500
PAUSE_SECONDS = 0.005


class SqliteThread:
    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        # Not an executor, whose futures and locks cost more than a small statement does.
        self._thread = threading.Thread(target=self._work, name=f"sqlite-{name}", daemon=True)
        self._db: sqlite3.Connection | None = None
        self._synced: bool | None = None
        self._closed = False

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._closed or self._jobs.qsize() >= MAX_WAITING:
            raise StoreError("the store is closed" if self._closed else "the store is overloaded")
        if self._thread.ident is None:
            self._thread.start()
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, done))
        try:
            return await done
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"SQLite: {error}") from error

    async def rows(self, query: str, values: Sequence[Any] = ()) -> list[Any]:
        return await self.run(lambda db: db.execute(query, values).fetchall())

    async def write(self, query: str, values: Sequence[Any]) -> list[Any]:
        """One statement whose loss in a power cut would be harmless."""

        def write(db: sqlite3.Connection) -> list[Any]:
            self.sync(False)
            return db.execute(query, values).fetchall()

        return await self.run(write)

    async def delete_where(
        self, table: str, condition: str, values: Sequence[Any], at_once: int = 500
    ) -> None:
        chosen = f"SELECT rowid FROM {table} WHERE {condition} LIMIT {at_once}"
        query = f"DELETE FROM {table} WHERE rowid IN ({chosen})"

        def delete(db: sqlite3.Connection) -> bool:
            self.sync(False)
            return db.execute(query, values).rowcount == at_once

        await self.repeat(delete)

    async def repeat(self, one_slice: Callable[[sqlite3.Connection], bool]) -> None:
        """Until it returns False. Between slices, any process's other writes get their turn."""
        while True:
            if not await self.run(one_slice):
                return
            await asyncio.sleep(PAUSE_SECONDS)

    async def stream(self, query: str, values: Sequence[Any] = ()) -> AsyncIterator[Any]:
        cursor = await self.run(lambda db: db.execute(query, values))
        while rows := await self.run(lambda _: cursor.fetchmany(STREAM_ROWS)):
            for row in rows:
                yield row

    def sync(self, wanted: bool) -> None:
        """From within `run`: whether commits wait for the disk."""
        if wanted != self._synced and self._db is not None:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if wanted else 'NORMAL'}")
            self._synced = wanted

    async def close(self) -> None:
        self._closed = True
        if self._thread.is_alive():
            self._jobs.put(None)
            await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job  # which may be large
        if self._db is not None:
            self._db.close()

    def _do(self, work: Callable[[sqlite3.Connection], Any], done: asyncio.Future[Any]) -> None:
        if done.cancelled():
            return
        outcome: tuple[Any, Exception | None]
        try:
            self._db = self._db or connect(self._path)
            outcome = work(self._db), None
        except Exception as error:
            outcome = None, error
        with suppress(RuntimeError):  # the loop has closed
            done.get_loop().call_soon_threadsafe(_settle, done, *outcome)


def _settle(done: asyncio.Future[Any], value: Any, error: Exception | None) -> None:
    if done.cancelled():
        return
    if error is None:
        done.set_result(value)
    else:
        done.set_exception(error)
