"""The store contract on PostgreSQL 14 or later, with no extensions. schema.sql has the layout."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial

import asyncpg

from gateway.base.clock import Clock
from gateway.store.contract import (
    ABSENT,
    EPOCH,
    Conflict,
    Count,
    Delete,
    LogEntry,
    Page,
    Put,
    Record,
    Serial,
    StoreError,
    Subscriber,
    Write,
)
from gateway.store.formats import require_readable
from gateway.store.postgres import queries
from gateway.store.postgres.bus import PostgresBus
from gateway.store.postgres.commits import APPLY, Commit, indexable, lock_number
from gateway.store.postgres.connecting import Connection, Connector, as_store_error
from gateway.store.postgres.dump import everything, records_of
from gateway.store.postgres.history import LossDetector, is_behind
from gateway.store.postgres.pool import Pool
from gateway.store.postgres.server_checks import require_sessions, risks_of
from gateway.store.subscribers import QueueWatchers

PATIENT_SECONDS = 30.0  # at the start, and for each slice of a dump


class PostgresStore:
    def __init__(self, url: str, clock: Clock) -> None:
        self._clock = clock
        self._primary, self._history = Connector(url), LossDetector()
        self._pool = Pool(self._primary, self._history)
        self._bus = PostgresBus(self._pool)
        self._queues = QueueWatchers()
        self._history.moved.connect(self._bus.reconnect)

    @classmethod
    async def open(cls, url: str, clock: Clock) -> "PostgresStore":
        store = cls(url, clock)
        await store._pool.open()
        try:
            with as_store_error():
                async with asyncio.timeout(PATIENT_SECONDS):
                    await require_sessions(store._primary)
            await store.format()
        except BaseException:
            await store.close()
            raise
        return store

    async def get(self, table: str, key: str) -> Record | None:
        rows = await self._pool.read(queries.GET, self._clock.now(), table, indexable(key))
        return _record(rows[0]) if rows else None

    async def get_many(self, table: str, keys: Sequence[str]) -> list[Record | None]:
        rows = await self._pool.read(queries.GET_MANY, self._clock.now(), table, list(map(indexable, keys)))
        return [None if row["key"] is None else _record(row) for row in rows]

    async def scan(
        self, table: str, index: str, *, limit: int, after: str | None = None, descending: bool = False
    ) -> Page:
        start = indexable(after) if after is not None else b"\xff" if descending else b""
        found = await self._pool.read(
            queries.SCAN[descending], self._clock.now(), table, indexable(index), start, limit + 1
        )
        records = [_record(row) for row in found[:limit]]
        positions = [
            f"{row['rank'].decode()}\0{record.key}" for row, record in zip(found, records, strict=False)
        ]
        return Page(records, positions, positions[-1] if found and found[0]["found"] > len(records) else None)

    async def count(self, table: str, index: str) -> int:
        return int((await self._pool.read(queries.COUNT, self._clock.now(), table, indexable(index)))[0][0])

    async def commit(
        self, writes: Sequence[Write], *, serial: Serial | None = None, durable: bool = True
    ) -> None:
        """All are durable. One that was not would be lost by a mere crash, and would then end the epoch."""
        commit = Commit(writes, serial)

        async def apply(connection: Connection) -> bool:
            query = f"{APPLY}, pg_postmaster_start_time()"
            ((raised, run),) = await connection.fetch(query, *commit.arguments(self._clock.now()))
            if raised is None:
                return False
            self._history.note(run, zip(commit.slots, raised, strict=True))
            self._queues.committed(writes)
            return True

        if not await self._pool.run(apply, slots=commit.slots, size=commit.size):
            raise Conflict

    async def claim(self, queue: str, *, lease: float, limit: int) -> list[str]:
        now = self._clock.now()
        return [
            key.decode()
            for (key,) in await self._pool.write(queries.CLAIM, now, indexable(queue), limit, now + lease)
        ]

    async def next_due(self, queue: str) -> float | None:
        rows = await self._pool.read("SELECT min(due) FROM jobs WHERE queue = $1", indexable(queue))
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
        async def read(connection: Connection) -> list[asyncpg.Record]:
            low, high = 0, await connection.fetchval("SELECT settled_position($1)", lock_number(log))
            if after is not None:
                low, high = (0, min(high, after - 1)) if descending else (min(high, after), high)
            if tag:
                return await connection.fetch(
                    queries.READ_TAG[descending], log, low, high, limit, indexable(tag)
                )
            return await connection.fetch(queries.READ[descending], log, low, high, limit)

        return [LogEntry(row[0], row[1], row[2]) for row in await self._pool.run(read, slots=())]

    async def read_at(self, log: str, positions: Sequence[int]) -> list[LogEntry | None]:
        rows = await self._pool.read(queries.READ_AT, log, positions)
        return [None if row[0] is None else LogEntry(row[0], row[1], row[2]) for row in rows]

    async def trim(self, log: str, *, before: float) -> None:
        """A slice at a time, and under no lock that a reader or an append needs."""
        has_more, last = True, 0
        while has_more:
            ((has_more, last),) = await self._pool.write(queries.TRIM, log, before, last)

    async def increment(self, counter: str, by: int = 1, *, expires: float | None = None) -> int:
        now = self._clock.now()
        return int(
            (
                await self._pool.write(
                    queries.INCREMENT, now, indexable(counter), counter.encode(), by, expires
                )
            )[0][0]
        )

    async def counter(self, counter: str) -> Count | None:
        rows = await self._pool.read(queries.COUNTER, self._clock.now(), indexable(counter))
        return Count(*rows[0]) if rows else None

    async def publish(self, channel: str, message: bytes) -> bool:
        return await self._bus.publish(channel, message)

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        return await self._bus.subscribe(channel, subscriber)

    async def sweep(self) -> None:
        now = self._clock.now()
        with suppress(Conflict):  # one has been written again. The next sweep finds the rest.
            while expired := await self._pool.read(queries.EXPIRED, now):
                await self.commit([Delete(table, key.decode(), ABSENT) for table, key in expired])
        while len(await self._pool.write(queries.SWEEP_COUNTERS, now)) == queries.SLICE:
            pass
        await self._pool.write(queries.SWEEP_SERIALS)

    async def format(self) -> int:
        number = int((await self._pool.read("SELECT format FROM state"))[0][0])
        require_readable(number, "PostgreSQL")
        return number

    async def raise_format(self, number: int) -> None:
        await self._pool.write("UPDATE state SET format = $1 WHERE format < $1", number)

    def records(self, table: str) -> AsyncGenerator[Put]:
        return records_of(self._pool.read, table, self._clock.now())

    async def dump(self) -> AsyncGenerator[Write]:
        """One transaction, so it is a true snapshot even while gateways write."""
        with as_store_error():
            async with asyncio.timeout(PATIENT_SECONDS):
                connection = await self._pool.connect()
            try:
                await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ", timeout=PATIENT_SECONDS)
                async for write in everything(
                    partial(connection.fetch, timeout=PATIENT_SECONDS), self._clock.now()
                ):
                    yield write
            finally:
                connection.terminate()

    async def epoch(self) -> str:
        async def epoch(connection: Connection) -> str:
            while True:
                seen = self._history.seen
                ((run, revisions, found),) = await connection.fetch(
                    queries.REVISIONS_AND_RECORD, EPOCH[0], indexable(EPOCH[1])
                )
                if not is_behind(revisions, seen):
                    self._history.note(run, enumerate(revisions))
                    return bytes(found or b"").decode()
                await self._history.check(connection)  # a backup has been restored under it

        return await self._pool.run(epoch)

    async def risks(self) -> list[str]:
        return await risks_of(self._primary, self._pool)

    async def ping(self) -> None:
        """With a write that changes nothing, so that a read-only database is not taken for ready."""
        if self._pool.waits_for_standby:
            raise StoreError("PostgreSQL is waiting for its synchronous standby")
        await self.format()
        await self._pool.read("UPDATE state SET format = format WHERE false")

    async def close(self) -> None:
        await self._bus.close()
        await self._pool.close()


def _record(row: asyncpg.Record) -> Record:
    return Record(row[0].decode(), row[1], row[2], row[3])
