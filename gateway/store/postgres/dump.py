"""Reads whole tables, in slices of bounded size."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import asyncpg
import msgspec

from gateway.store.contract import Append, Put, Schedule, SetCounter, Write
from gateway.store.postgres.queries import SLICE, up_to_read_bytes

Fetch = Callable[..., Awaitable[list[asyncpg.Record]]]


async def records_of(fetch: Fetch, table: str, now: float) -> AsyncGenerator[Put]:
    query = f"SELECT * FROM records WHERE tbl = $1 AND id >= $2 ORDER BY id LIMIT {SLICE}"
    start = b""
    while rows := await fetch(up_to_read_bytes(query, "id"), table, start):
        for row in rows:
            if _is_live(row, now):
                indexes = msgspec.json.decode(row["indexes"])
                yield Put(
                    table, row["key"].decode(), row["value"], None, row["expires"], indexes, row["version"]
                )
        start = rows[-1]["id"] + b"\0"


async def everything(fetch: Fetch, now: float) -> AsyncGenerator[Write]:
    async for table in _distinct(fetch, "tbl", "records"):
        async for record in records_of(fetch, table, now):
            yield record
    async for row in _rows_of(fetch, "jobs"):
        yield Schedule(row["whole_queue"].decode(), row["key"].decode(), row["due"])
    async for row in _rows_of(fetch, "counters"):
        if _is_live(row, now):
            yield SetCounter(row["name"].decode(), row["value"], row["expires"])
    query = f"SELECT * FROM entries WHERE log = $1 AND position > $2 ORDER BY position LIMIT {SLICE}"
    async for log in _distinct(fetch, "log", "entries"):
        position = 0
        while rows := await fetch(up_to_read_bytes(query, "position"), log, position):
            for row in rows:
                tags, position = tuple(tag.decode() for tag in row["tags"]), row["position"]
                yield Append(log, row["time"], row["value"], tags, position)


async def _rows_of(fetch: Fetch, table: str) -> AsyncGenerator[asyncpg.Record]:
    last = b""
    while rows := await fetch(f"SELECT * FROM {table} WHERE id > $1 ORDER BY id LIMIT {SLICE}", last):
        for row in rows:
            yield row
        last = rows[-1]["id"]


async def _distinct(fetch: Fetch, column: str, table: str) -> AsyncGenerator[Any]:
    last = ""
    while last := (await fetch(f"SELECT min({column}) FROM {table} WHERE {column} > $1", last))[0][0]:
        yield last


def _is_live(row: asyncpg.Record, now: float) -> bool:
    return row["expires"] is None or bool(row["expires"] > now)
