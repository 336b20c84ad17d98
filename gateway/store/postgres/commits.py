"""Turns a commit into the rows that `apply` in schema.sql takes."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from gateway.store.contract import (
    ORDERED_BYTES,
    Append,
    Delete,
    Put,
    Schedule,
    Serial,
    SetCounter,
    Unschedule,
    Write,
)

# Commits that share a slot take turns. A table, a queue or a counter has one of the first kind, by its name.
# A commit that only appends has one of the second kind, by its writer, so that it waits for no table.
NAMED_SLOTS, WRITER_SLOTS = 64, 16

APPLY = "SELECT apply($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"

Row = tuple[Any, ...]


def indexable(text: str) -> bytes:
    """An entry of an index has at most 2,704 bytes, and may hold two of these."""
    data = text.encode()
    return data if len(data) <= ORDERED_BYTES else data[:ORDERED_BYTES] + hashlib.sha256(data).digest()


def lock_number(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


class Commit:
    def __init__(self, writes: Sequence[Write], serial: Serial | None = None) -> None:
        self._serial = serial
        self._checks: list[Row] = []
        self._entries: list[Row] = []
        # Of several writes to one thing, the last stands.
        self._records: dict[tuple[str, str], Put | Delete] = {}
        self._jobs: dict[tuple[str, str], float | None] = {}
        self._counters: dict[str, SetCounter] = {}
        for write in writes:
            self._add(write)
        names = {name for name, _ in (*self._records, *self._jobs)} | self._counters.keys()
        slots = {lock_number(name) % NAMED_SLOTS for name in names}
        if serial or not slots:
            slots.add(NAMED_SLOTS + lock_number(serial[0] if serial else "") % WRITER_SLOTS)
        self.slots = sorted(slots)
        self.size = sum([len(write.value) for write in writes if isinstance(write, Put | Append)])

    def arguments(self, now: float) -> Row:
        return (
            now,
            self.slots,
            sorted(map(lock_number, {entry[2] for entry in self._entries})),
            (*self._serial, None) if self._serial else None,
            self._checks,
            [_record(write) for write in self._records.values()],
            [rank for write in self._records.values() if isinstance(write, Put) for rank in _ranks(write)],
            [
                (indexable(f"{queue}\0{key}"), indexable(queue), queue.encode(), key.encode(), due)
                for (queue, key), due in self._jobs.items()
            ],
            [(indexable(name), name.encode(), c.value, c.expires) for name, c in self._counters.items()],
            self._entries,
        )

    def _add(self, write: Write) -> None:
        match write:
            case Append():
                tags, indexed = [tag.encode() for tag in write.tags], list(map(indexable, write.tags))
                self._entries.append((write.position, write.time, write.log, tags, indexed, write.value))
            case Put() | Delete():
                self._records[write.table, write.key] = write
                if write.expect is not None:
                    self._checks.append((write.table, indexable(write.key), None, write.expect, *[None] * 3))
            case Schedule():
                self._jobs[write.queue, write.key] = write.due
            case Unschedule():
                self._jobs[write.queue, write.key] = None
            case SetCounter():
                self._counters[write.counter] = write


def _record(write: Put | Delete) -> Row:
    named = write.table, indexable(write.key), write.key.encode()
    if isinstance(write, Delete):
        return *named, None, None, None, None
    return *named, write.version, write.expires, msgspec.json.encode(write.indexes), write.value


def _ranks(put: Put) -> list[Row]:
    return [
        (put.table, indexable(name), indexable(f"{rank}\0{put.key}"), indexable(put.key), rank.encode())
        for name, rank in put.indexes.items()
    ]
