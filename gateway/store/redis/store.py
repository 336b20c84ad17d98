"""The store contract on Redis 7 or Valkey, with no modules. operations.lua has the layout."""

import math
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from importlib.resources import files
from typing import Any

import msgspec

from gateway.base.clock import Clock
from gateway.store.contract import (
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
from gateway.store.formats import latest_format, require_readable
from gateway.store.redis.bus import RedisBus
from gateway.store.redis.client import PREFIX, RedisClient, as_store_error
from gateway.store.redis.risks import risks_of
from gateway.store.subscribers import QueueWatchers

DUMP_SLICE = 500
DUMP_ENTRIES = 16  # one may be megabytes
_SCRIPT = files("gateway.store.redis").joinpath("operations.lua").read_text()


class RedisStore:
    def __init__(self, url: str, clock: Clock) -> None:
        self._clock = clock
        self._client: Any = RedisClient(url)  # the library's annotations mix its blocking and async results
        self._script = self._client.register_script(_SCRIPT)
        self._queues = QueueWatchers()
        self._bus = RedisBus(self._client)
        self._closed = False
        # The store's revision, as it last told this process. See `has_lost_writes` in the script.
        self._process, self._seen = secrets.token_hex(8), 0

    @classmethod
    async def open(cls, url: str, clock: Clock) -> "RedisStore":
        store = cls(url, clock)
        try:
            await store._client.locate()
            await store.format()  # which works on a full Redis, so that a gateway can start and make room
        except BaseException:
            await store.close()
            raise
        return store

    async def get(self, table: str, key: str) -> Record | None:
        value, version, expires = await self._do(
            "HMGET", _key("record", table, key), "value", "version", "expires"
        )
        if version is None or (expires and float(expires) <= self._clock.now()):
            return None
        return _record(key, value, version, expires)

    async def get_many(self, table: str, keys: Sequence[str]) -> list[Record | None]:
        rows = await self._run("get_many", table, keys, READ_BYTES)
        return [_record(key, *row) if row else None for key, row in zip(keys, rows, strict=False)]

    async def scan(
        self, table: str, index: str, *, limit: int, after: str | None = None, descending: bool = False
    ) -> Page:
        rows, more = await self._run("scan", table, index, limit, READ_BYTES, after or False, descending)
        positions = [row[0].decode() for row in rows]
        records = [_record(at.partition("\0")[2], *row[1:]) for at, row in zip(positions, rows, strict=True)]
        return Page(records, positions, positions[-1] if more else None)

    async def count(self, table: str, index: str) -> int:
        return int(await self._run("count", table, index))

    async def commit(
        self, writes: Sequence[Write], *, serial: Serial | None = None, durable: bool = True
    ) -> None:
        values = b"".join([write.value for write in writes if isinstance(write, Put | Append)])
        outcome = await self._run_unless_older(
            "commit", [_encoded(write) for write in writes], *(serial or ()), values=values
        )
        if outcome is None:
            raise StoreError("Redis has lost its latest writes")
        if outcome:
            raise Conflict
        self._queues.committed(writes)

    async def claim(self, queue: str, *, lease: float, limit: int) -> list[str]:
        return [
            key.decode() for key in await self._run("claim", queue, _text(self._clock.now() + lease), limit)
        ]

    async def next_due(self, queue: str) -> float | None:
        first = await self._do("ZRANGE", _key("queue", queue), 0, 0, "WITHSCORES")
        return float(first[1]) if first else None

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
        start = False if after is None else after
        rows = await self._run("read", log, limit, READ_BYTES, tag or False, start, descending)
        return [_entry(*row) for row in rows]

    async def read_at(self, log: str, positions: Sequence[int]) -> list[LogEntry | None]:
        return [
            _entry(*row) if row else None for row in await self._run("read_at", log, positions, READ_BYTES)
        ]

    async def trim(self, log: str, *, before: float) -> None:
        await self._run("trim", log, _text(before), READ_BYTES)

    async def increment(self, counter: str, by: int = 1, *, expires: float | None = None) -> int:
        return int(await self._run("increment", counter, by, _text(expires)))

    async def counter(self, counter: str) -> Count | None:
        found = await self._run("counter", counter)
        return Count(int(found[0]), None if found[1] == b"inf" else float(found[1])) if found else None

    async def publish(self, channel: str, message: bytes) -> bool:
        return await self._bus.publish(channel, message)

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        return await self._bus.subscribe(channel, subscriber)

    async def sweep(self) -> None:
        await self._run("sweep")

    async def format(self) -> int:
        return self._format_in(await self._do("GET", _key("format")) or await self._mark_if_new())

    async def _mark_if_new(self) -> Any:
        return await self._do("SET", _key("format"), latest_format(), "NX", "GET", get=True)

    @staticmethod
    def _format_in(found: bytes | None) -> int:
        number = latest_format() if found is None else int(found) if found.isdigit() else 0
        require_readable(number, "Redis")
        return number

    async def raise_format(self, number: int) -> None:
        await self._run("raise_format", number)
        with as_store_error():
            async for log in self._names("times"):  # an index that only format 1 has
                await self._do("UNLINK", _key("times", log))

    async def records(self, table: str) -> AsyncGenerator[Put]:
        with as_store_error():
            async for name in self._names("record", table):
                value, version, expires, indexes = await self._do(
                    "HMGET", _key("record", name), "value", "version", "expires", "indexes"
                )
                if version is not None and (not expires or float(expires) > self._clock.now()):
                    found, key = name.split("\0")
                    ranks = msgspec.json.decode(indexes)
                    yield Put(found, key, value, None, _number(expires), ranks, version.decode())

    async def dump(self) -> AsyncGenerator[Write]:
        """Each record is read whole, but what changes during the dump may or may not be in it."""
        now = self._clock.now()
        with as_store_error():
            async for record in self.records("*"):  # SCAN takes the name as a pattern
                yield record
            async for queue in self._names("queue"):
                async for key, due in self._client.zscan_iter(_key("queue", queue)):
                    yield Schedule(queue, key.decode(), due)
            async for counter, ends in self._client.zscan_iter(_key("counter-expiry")):
                if ends > now and (value := await self._do("HGET", _key("counters"), counter)) is not None:
                    yield SetCounter(counter.decode(), int(value), None if math.isinf(ends) else ends)
            for log in {log async for log in self._names("log")}:
                start = b"-"
                while entries := await self._client.xrange(_key("log", log), start, "+", DUMP_ENTRIES):
                    for entry_id, fields in entries:
                        tags, position = (
                            tuple(msgspec.msgpack.decode(fields[b"tags"])),
                            int(entry_id.split(b"-")[0]),
                        )
                        yield Append(log, float(fields[b"time"]), fields[b"value"], tags, position)
                    start = b"(" + entries[-1][0]

    async def epoch(self) -> str:
        while (epoch := await self._run_unless_older("epoch", *EPOCH)) is None:
            pass
        return epoch.decode()

    async def risks(self) -> list[str]:
        with as_store_error():
            return await risks_of(self._client)

    async def ping(self) -> None:
        """A write, so that a full Redis is not taken for ready."""
        self._format_in(await self._mark_if_new())

    async def close(self) -> None:
        self._closed = True
        await self._bus.close()
        await self._client.disconnect()

    async def _do(self, *command: Any, **options: Any) -> Any:
        if self._closed:
            raise StoreError("the store is closed")
        with as_store_error():
            return await self._client.execute_command(*command, **options)

    async def _run(self, operation: str, *arguments: Any, values: bytes = b"") -> Any:
        if self._closed:
            raise StoreError("the store is closed")
        with as_store_error():
            while True:
                packed = msgspec.msgpack.encode((operation, _text(self._clock.now()), *arguments))
                unfinished, *result = await self._script(args=[packed, values])
                if not unfinished:
                    return result[0]

    async def _run_unless_older(self, operation: str, *arguments: Any, values: bytes = b"") -> bytes | None:
        """None if Redis has lost what this process saw. It has a new epoch by then."""
        if found := await self._run(operation, self._process, self._seen, *arguments, values=values):
            revision, outcome = found
            self._seen = max(self._seen, revision)
            return bytes(outcome)
        await self._run("new_epoch", self._process, self._seen, *EPOCH, secrets.token_hex(8))
        return None

    async def _names(self, kind: str, *within: str) -> AsyncIterator[str]:
        async for key in self._client.scan_iter(match=_key(kind, *within, "*"), count=DUMP_SLICE):
            yield key.decode().partition("\0")[2]


def _key(*parts: str) -> str:
    return PREFIX + "\0".join(parts)


def _text(number: float | None) -> str:
    return "" if number is None else repr(float(number))


def _number(text: bytes) -> float | None:
    return float(text) if text else None


def _record(key: str, value: bytes, version: bytes, expires: bytes) -> Record:
    return Record(key, value, version.decode(), _number(expires))


def _entry(position: bytes, time: bytes, value: bytes) -> LogEntry:
    return LogEntry(int(position), float(time), value)


def _encoded(write: Write) -> tuple[Any, ...]:
    """As the script takes it. False stands for None, which would end a Lua array."""
    match write:
        case Append():
            return (
                "append",
                write.log,
                _text(write.time),
                len(write.value),
                write.tags,
                write.position or False,
            )
        case Put():
            expect, indexes = (
                False if write.expect is None else write.expect,
                msgspec.json.encode(write.indexes).decode(),
            )
            return (
                "put",
                write.table,
                write.key,
                expect,
                len(write.value),
                write.version,
                _text(write.expires),
                indexes,
            )
        case Delete():
            return "delete", write.table, write.key, False if write.expect is None else write.expect
        case Schedule():
            return "schedule", write.queue, write.key, _text(write.due)
        case Unschedule():
            return "unschedule", write.queue, write.key
        case SetCounter():
            return "counter", write.counter, str(write.value), _text(write.expires)
