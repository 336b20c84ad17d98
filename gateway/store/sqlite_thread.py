"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from gateway.store.contract import StoreError
from gateway.store.sqlite_schema import connect

T = TypeVar("T")
MAX_WAITING = 4096
STREAM_ROWS = 500


class SqliteThread:
    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._executor = ThreadPoolExecutor(1, f"sqlite-{name}")
        self._db: sqlite3.Connection | None = None
        self._synced: bool | None = None
        self._waiting = 0
        self._closed = False

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._closed or self._waiting >= MAX_WAITING:
            raise StoreError("the store is closed" if self._closed else "the store is overloaded")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, self._run, work)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"SQLite: {error}") from error
        finally:
            self._waiting -= 1

    async def rows(self, query: str, values: Sequence[Any] = ()) -> list[Any]:
        return await self.run(lambda db: db.execute(query, values).fetchall())

    async def write(self, query: str, values: Sequence[Any]) -> list[Any]:
        """One statement whose loss in a power cut would be harmless."""

        def write(db: sqlite3.Connection) -> list[Any]:
            self.sync(False)
            return db.execute(query, values).fetchall()

        return await self.run(write)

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
        if not self._closed:
            self._closed = True
            await asyncio.get_running_loop().run_in_executor(self._executor, self._disconnect)
            self._executor.shutdown()

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._db is None:
            self._db = connect(self._path)
        return work(self._db)

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
