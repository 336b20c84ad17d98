"""Memories in the store, which is the truth. Each change also goes to a log that indexes follow."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Literal
from weakref import WeakValueDictionary

from msgspec import Struct

from gateway.base.clock import Clock
from gateway.protocol.fields import encode
from gateway.store.contract import ABSENT, Append, Delete, Put, Store, StoreError, Write, time_rank
from gateway.store.table import Table

Scope = Literal["private", "shared"]
CHANGES = "memory-changes"  # the log, and the channel that tells of deletions
CHANGES_KEPT_SECONDS = 86400.0
SHARED = "shared"


class Memory(Struct, frozen=True):
    id: str
    memory: str
    scope: Scope
    tags: tuple[str, ...]
    links: tuple[str, ...]
    owner: str
    author: str  # the agent or user that last wrote it
    version: int
    created_at: datetime
    updated_at: datetime
    labels: tuple[str, ...] = ()  # those that its writers had; its readers get them

    @property
    def space(self) -> str:
        """Entries of one space are visible to the same people, and are indexed together."""
        return SHARED if self.scope == "shared" else private_space(self.owner)

    @property
    def searchable(self) -> str:
        return " ".join((self.memory, *self.tags))


class Stored(Struct, frozen=True, omit_defaults=True):
    entry: Memory
    # Kept with the entry, so that it is computed once and erased with it.
    vector: bytes = b""
    model: str | None = None


def private_space(owner: str) -> str:
    return f"private {owner}"


def list_index(owner: str | None, scope: Scope | None, tag: str | None) -> str:
    """The entries that have these; None stands for any. An owner needs a scope."""
    group = f"{scope} {owner}" if owner else scope
    if tag is not None:
        return f"tag:{hashlib.sha256(encode((group, tag))).hexdigest()[:32]}"
    return f"space:{group}" if group else "all"


def text_index(owner: str, scope: Scope, text: str) -> str:
    return f"text:{hashlib.sha256(encode((owner, scope, text.split()))).hexdigest()}"


class MemoryStore:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.records = Table(store, "memories", Stored)
        self._store = store
        self._clock = clock
        self._writers: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, owner: str) -> AsyncIterator[Put]:
        """A write to commit with any of this owner's, which conflicts if another has come between."""
        async with self._writers.setdefault(owner, asyncio.Lock()):
            record = await self._store.get("memory-turns", owner)
            yield Put("memory-turns", owner, b"", record.version if record else ABSENT)

    def put(self, stored: Stored, version: str) -> Put:
        entry = stored.entry
        names = [
            f"owner:{entry.owner}",
            text_index(entry.owner, entry.scope, entry.memory),
            *(
                list_index(owner, scope, tag)
                for owner, scope in ((None, None), (None, entry.scope), (entry.owner, entry.scope))
                for tag in (None, *entry.tags)
            ),
        ]
        return Put(
            self.records.name, entry.id, encode(stored), version, None, dict.fromkeys(names, rank_of(entry))
        )

    def noting(self, entry: Memory) -> Append:
        return Append(CHANGES, self._clock.now(), entry.id.encode(), (entry.space,))

    async def commit(self, writes: Sequence[Write]) -> None:
        await self._store.commit(writes)

    async def delete(self, entry: Memory) -> None:
        await self._store.commit([Delete(self.records.name, entry.id), self.noting(entry)])
        with suppress(StoreError):
            await self._store.publish(CHANGES, entry.space.encode())


def rank_of(entry: Memory) -> str:
    return time_rank(entry.created_at.timestamp())
