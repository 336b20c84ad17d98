"""The store contract on one SQLite file in WAL mode, which several processes may share."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gateway.base.clock import Clock
from gateway.store.contract import (
    ABSENT,
    EPOCH,
    READ_BYTES,
    Append,
    Conflict,
    Count,
    Delete,
    LogEntry,
    Page,
    Put,
    Record,
    Schedule,
    Serial,
    SetCounter,
    StoreError,
    Subscriber,
    Unschedule,
    Write,
)
from gateway.store.formats import require_readable
from gateway.store.sqlite.bus import SqliteBus
from gateway.store.sqlite.logs import EVERY_ENTRY, MAX_ROWS_PER_INSERT, append, entries_at, positions_in
from gateway.store.sqlite.schema import prepare, raise_format
from gateway.store.sqlite.thread import SqliteThread
from gateway.store.subscribers import QueueWatchers

RECORD_SLICE = 16  # a record may be megabytes
VACUUM_PAGES = 500
# Free pages are given back to the system beyond this share of the file. New writes soon use the rest.
MAX_FREE_SHARE = 0.05

_LIVE = "(expires IS NULL OR expires > ?)"
_IN_INDEX = f"FROM ranks CROSS JOIN records USING (tbl, key) WHERE ranks.tbl = ? AND name = ? AND {_LIVE}"
_RECORDS = (
    "SELECT *, (SELECT json_group_object(name, rank) FROM ranks WHERE tbl = r.tbl AND key = r.key)"
    f" FROM records r WHERE {_LIVE}"
)
_RECORD = f"SELECT key, value, version, expires FROM records WHERE tbl = ? AND key = ? AND {_LIVE}"
_PUT = """INSERT INTO records VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (tbl, key) DO UPDATE SET
    version = ?3, expires = ?4, value = ?5"""
_OWN_RANKS = "FROM ranks INDEXED BY ranks_by_record WHERE tbl = ? AND key = ?"
_INCREMENT = """INSERT INTO counters VALUES (?1, ?2, ?3) ON CONFLICT (name) DO UPDATE SET
    value = CASE WHEN expires <= ?4 THEN ?2 ELSE value + ?2 END,
    expires = CASE WHEN expires <= ?4 THEN ?3 ELSE expires END"""
# Less those that have expired since the last sweep.
_COUNT = """SELECT coalesce((SELECT size FROM sizes WHERE tbl = ?1 AND name = ?2), 0) - count(*)
    FROM records r INDEXED BY records_by_expiry WHERE expires <= ?3 AND tbl = ?1 AND EXISTS (
        SELECT 1 FROM ranks INDEXED BY ranks_by_record WHERE tbl = ?1 AND key = r.key AND name = ?2)"""


class SqliteStore:
    def __init__(self, path: Path, clock: Clock) -> None:
        self._clock = clock
        self._writer = SqliteThread(path, "write")
        self._reader = SqliteThread(path, "read")
        self._bulk_reader = SqliteThread(path, "bulk")  # a large read must not hold up authentication
        self._path = path
        self._queues = QueueWatchers()
        self._bus = SqliteBus(path, self._writer, self._reader)

    @classmethod
    async def open(cls, path: Path, clock: Clock) -> "SqliteStore":
        try:
            await asyncio.to_thread(prepare, path)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open {path}: {error}") from error
        return cls(path, clock)

    async def get(self, table: str, key: str) -> Record | None:
        rows = await self._reader.rows(_RECORD, (table, key, self._clock.now()))
        return Record(*rows[0]) if rows else None

    async def get_many(self, table: str, keys: Sequence[str]) -> list[Record | None]:
        now = self._clock.now()
        rows = await self._bulk_reader.run(
            lambda db: _up_to_read_bytes(db.execute(_RECORD, (table, key, now)).fetchone() for key in keys)
        )
        return [Record(*row) if row else None for row in rows]

    async def scan(
        self, table: str, index: str, *, limit: int, after: str | None = None, descending: bool = False
    ) -> Page:
        beyond, order = ("<", "DESC") if descending else (">", "ASC")
        query = f"SELECT ranks.key, value, version, expires, rank {_IN_INDEX}"
        values: list[Any] = [table, index, self._clock.now()]
        if after is not None:
            query += f" AND (rank, ranks.key) {beyond} (?, ?)"
            values += after.partition("\0")[::2]
        query += f" ORDER BY rank {order}, ranks.key {order} LIMIT ?"

        def scan(db: sqlite3.Connection) -> Page:
            with closing(db.execute(query, [*values, limit + 1])) as found:
                rows = _up_to_read_bytes(islice(found, limit))
                positions = [f"{row[4]}\0{row[0]}" for row in rows]
                cursor = positions[-1] if found.fetchone() else None
            return Page([Record(*row[:4]) for row in rows], positions, cursor)

        return await self._reader.run(scan)

    async def count(self, table: str, index: str) -> int:
        return int((await self._reader.rows(_COUNT, (table, index, self._clock.now())))[0][0])

    async def commit(
        self, writes: Sequence[Write], *, serial: Serial | None = None, durable: bool = True
    ) -> None:
        # No serial is needed: here, a commit that raises has not been applied.
        await self._writer.run(lambda db: self._commit(db, writes, durable))
        self._queues.committed(writes)

    def _commit(self, db: sqlite3.Connection, writes: Sequence[Write], durable: bool) -> None:
        appends = [write for write in writes if isinstance(write, Append)]
        only_appends = len(appends) == len(writes)
        # Any commit survives the death of the process. One that changes state survives a power
        # cut too, at the price of an fsync that the log, written on every call, cannot afford.
        self._writer.sync(durable and not only_appends)
        if only_appends and len(appends) <= MAX_ROWS_PER_INSERT:
            # One statement is its own transaction, and takes the interpreter's lock back only once.
            append(db, appends)
            return
        with db:
            db.execute("BEGIN IMMEDIATE")
            for write in writes:
                if isinstance(write, Put | Delete) and write.expect is not None:
                    self._check(db, write)
            for write in writes:
                _apply(db, write)
            append(db, appends)

    def _check(self, db: sqlite3.Connection, write: Put | Delete) -> None:
        row = db.execute(
            f"SELECT version FROM records WHERE tbl = ? AND key = ? AND {_LIVE}",
            (write.table, write.key, self._clock.now()),
        ).fetchone()
        if (row[0] if row else ABSENT) != write.expect:
            raise Conflict(write.table)

    async def claim(self, queue: str, *, lease: float, limit: int) -> list[str]:
        def claim(db: sqlite3.Connection) -> list[str]:
            now = self._clock.now()
            with db:
                db.execute("BEGIN IMMEDIATE")
                query = "SELECT key FROM jobs WHERE queue = ? AND due <= ? ORDER BY due, key LIMIT ?"
                keys = [key for (key,) in db.execute(query, (queue, now, limit))]
                for key in keys:
                    _apply(db, Schedule(queue, key, now + lease))
            return keys

        return await self._writer.run(claim)

    async def next_due(self, queue: str) -> float | None:
        rows = await self._reader.rows("SELECT min(due) FROM jobs WHERE queue = ?", (queue,))
        due: float | None = rows[0][0]
        return due

    def watch_queue(self, queue: str, scheduled: Subscriber) -> Callable[[], None]:
        return self._queues.add(queue, scheduled)

    async def read(
        self,
        log: str,
        *,
        limit: int,
        tag: str | None = None,
        after: int | None = None,
        descending: bool = False,
    ) -> list[LogEntry]:
        found = await self._bulk_reader.run(
            lambda db: entries_at(
                db, log, positions_in(db, log, tag or EVERY_ENTRY, after, limit, descending)
            )
        )
        return [entry for entry in found if entry]

    async def read_at(self, log: str, positions: Sequence[int]) -> list[LogEntry | None]:
        return await self._bulk_reader.run(lambda db: entries_at(db, log, positions))

    async def trim(self, log: str, *, before: float) -> None:
        await self._writer.delete_where("entries", "log = ? AND time < ?", (log, before))

    async def increment(self, counter: str, by: int = 1, *, expires: float | None = None) -> int:
        def increment(db: sqlite3.Connection) -> int:
            self._writer.sync(False)
            with db:  # RETURNING would need SQLite 3.35, which is newer than some supported systems have
                db.execute("BEGIN IMMEDIATE")
                db.execute(_INCREMENT, (counter, by, expires, self._clock.now()))
                return int(db.execute("SELECT value FROM counters WHERE name = ?", (counter,)).fetchone()[0])

        return await self._writer.run(increment)

    async def counter(self, counter: str) -> Count | None:
        rows = await self._reader.rows(
            f"SELECT value, expires FROM counters WHERE name = ? AND {_LIVE}", (counter, self._clock.now())
        )
        return Count(*rows[0]) if rows else None

    async def publish(self, channel: str, message: bytes) -> bool:
        return await self._bus.publish(channel, message)

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        return await self._bus.subscribe(channel, subscriber)

    async def sweep(self) -> None:
        now = self._clock.now()
        await self._writer.delete_where("records", "expires <= ?", (now,))
        await self._bus.sweep()
        await self._writer.write("DELETE FROM counters WHERE expires <= ?", (now,))
        await self._writer.repeat(self._shrink)

    def _shrink(self, db: sqlite3.Connection) -> bool:
        """True if there may be more to give back."""
        pages, free = (
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count")
        )
        if free <= pages * MAX_FREE_SHARE:
            return False
        self._writer.sync(False)
        db.executescript(f"PRAGMA incremental_vacuum({VACUUM_PAGES}); PRAGMA wal_checkpoint(PASSIVE)")
        return bool(db.execute("PRAGMA page_count").fetchone()[0] < pages)

    async def format(self) -> int:
        number = int((await self._reader.rows("PRAGMA user_version"))[0][0])
        require_readable(number, str(self._path))
        return number

    async def raise_format(self, number: int) -> None:
        await self._writer.run(lambda _: raise_format(self._path, number))

    async def records(self, table: str) -> AsyncGenerator[Put]:
        """In slices, since one long read would keep the log of writes from being emptied."""
        query, start = f"{_RECORDS} AND tbl = ? AND key >= ? ORDER BY key LIMIT {RECORD_SLICE}", ""
        while rows := await self._reader.rows(query, (self._clock.now(), table, start)):
            for row in rows:
                yield _as_put(*row)
            start = rows[-1][1] + "\1"  # the next possible key, since none has a NUL

    async def dump(self) -> AsyncGenerator[Write]:
        """One read transaction, so it is a true snapshot even while gateways write."""
        thread, now = SqliteThread(self._path, "dump"), self._clock.now()
        try:
            await thread.rows("BEGIN")
            async for row in thread.stream(_RECORDS, (now,)):
                yield _as_put(*row)
            async for job in thread.stream("SELECT * FROM jobs"):
                yield Schedule(*job)
            async for counter in thread.stream(f"SELECT * FROM counters WHERE {_LIVE}", (now,)):
                yield SetCounter(*counter)
            async for position, log, time, tags, value in thread.stream(
                "SELECT * FROM entries ORDER BY position"
            ):
                yield Append(log, time, value, tuple(msgspec.json.decode(tags)[1:]), position)
        finally:
            await thread.close()

    async def epoch(self) -> str:
        """SQLite loses nothing while a process has it open, but its data may have been imported."""
        record = await self.get(*EPOCH)
        return record.value.decode() if record else ""

    async def risks(self) -> list[str]:
        return []

    async def ping(self) -> None:
        await self.format()
        await self._reader.rows("SELECT 1 FROM records LIMIT 1")

    async def close(self) -> None:
        await self._bus.close()
        for thread in (self._bulk_reader, self._reader, self._writer):
            await thread.close()


def _as_put(table: str, key: str, version: str, expires: float | None, value: bytes, ranks: str) -> Put:
    return Put(table, key, value, None, expires, msgspec.json.decode(ranks), version)


def _apply(db: sqlite3.Connection, write: Write) -> None:
    if isinstance(write, Put):
        db.execute(_PUT, (write.table, write.key, write.version, write.expires, write.value))
        if dict(db.execute(f"SELECT name, rank {_OWN_RANKS}", (write.table, write.key))) != write.indexes:
            db.execute(f"DELETE {_OWN_RANKS}", (write.table, write.key))
            ranks = [(write.table, name, rank, write.key) for name, rank in write.indexes.items()]
            db.executemany("INSERT INTO ranks VALUES (?, ?, ?, ?)", ranks)
    elif isinstance(write, Delete):
        db.execute("DELETE FROM records WHERE tbl = ? AND key = ?", (write.table, write.key))
    elif isinstance(write, Schedule):
        db.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?)", (write.queue, write.key, write.due))
    elif isinstance(write, SetCounter):
        db.execute(
            "INSERT OR REPLACE INTO counters VALUES (?, ?, ?)", (write.counter, write.value, write.expires)
        )
    elif isinstance(write, Unschedule):
        db.execute("DELETE FROM jobs WHERE queue = ? AND key = ?", (write.queue, write.key))


def _up_to_read_bytes(rows: Iterable[Any]) -> list[Any]:
    """Each row is None, or has its value second."""
    taken, size = [], 0
    for row in rows:
        taken.append(row)
        if (size := size + (len(row[1]) if row else 0)) >= READ_BYTES:
            break
    return taken
