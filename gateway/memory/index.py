"""Keeps this process's search index in step with the store, and ranks entries for a query."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import Busy, RequestError
from gateway.memory.entries import CHANGES, CHANGES_KEPT_SECONDS, Memory, MemoryStore, Stored
from gateway.search.document import Document
from gateway.search.index import SearchIndex
from gateway.store.contract import Conflict, Store, StoreError

MAX_SPACES = 1000  # indexed at once; the least recently searched gives way
MAX_CHANGES = 1000  # further behind than this, indexing a space afresh is quicker
SLICE_ENTRIES, SLICE_CHARACTERS = 100, 64_000
WAIT_SECONDS = 30.0


class _Space(Struct):
    name: str
    number: int
    position: int | None = None  # in the log of changes; None until it has been indexed
    read_at: float = 0.0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    next_look: asyncio.Task[None] | None = None  # one that has not read the log yet


class MemoryIndex:
    """A space is indexed when it is first searched, and catches up with the log before each search."""

    def __init__(self, entries: MemoryStore, search: SearchIndex, store: Store, clock: Clock) -> None:
        self._entries = entries
        self._search = search
        self._store = store
        self._clock = clock
        self._spaces: OrderedDict[str, _Space] = OrderedDict()
        self._background = Background()

    async def open(self) -> Callable[[], None]:
        return await self._store.subscribe(CHANGES, self._deleted)

    def forget(self) -> None:
        """For when the store has gone back: its log then uses positions again."""
        while self._spaces:
            self._background.spawn(
                self._evict(self._spaces.popitem()[1]), expected=(StoreError, RequestError)
            )

    async def close(self) -> None:
        await self._background.close()
        await self._search.close()

    async def embedded(self, entries: Sequence[Memory]) -> list[Stored]:
        return [
            Stored(entry, await self._search.embed(entry.searchable), self._search.model) for entry in entries
        ]

    async def ranked(self, names: Sequence[str], query: str, limit: int) -> list[tuple[Memory, float]]:
        spaces = list(map(self._space, names))
        looks, late = await asyncio.wait(map(self._catch_up, spaces), timeout=WAIT_SECONDS)
        if late:
            raise Busy("indexing", "The search index is still being built; try again shortly")
        await asyncio.gather(*looks)
        hits = await self._search.search([space.number for space in spaces], query, limit)
        return [(msgspec.json.decode(payload, type=Memory), score) for payload, score in hits]

    def _space(self, name: str) -> _Space:
        if name not in self._spaces:
            if len(self._spaces) >= MAX_SPACES:
                self._background.spawn(
                    self._evict(self._spaces.popitem(last=False)[1]), expected=(StoreError, RequestError)
                )
            self._spaces[name] = _Space(name, self._search.new_space())
        self._spaces.move_to_end(name)
        return self._spaces[name]

    async def _evict(self, space: _Space) -> None:
        async with space.lock:
            await self._search.clear(space.number)

    def _deleted(self, name: bytes) -> None:
        if space := self._spaces.get(name.decode()):
            self._catch_up(space)

    def _catch_up(self, space: _Space) -> asyncio.Task[None]:
        """It goes on if its searcher gives up, so that a long first indexing is not wasted."""
        if space.next_look is None:
            space.next_look = self._background.spawn(self._look(space), expected=(StoreError, RequestError))
        return space.next_look

    async def _look(self, space: _Space) -> None:
        async with space.lock:
            space.next_look, now = None, self._clock.now()
            if space.position is None or now - space.read_at > CHANGES_KEPT_SECONDS / 2:
                await self._rebuild(space)
            assert space.position is not None
            changes = await self._store.read(CHANGES, limit=MAX_CHANGES, tag=space.name, after=space.position)
            if len(changes) == MAX_CHANGES:
                await self._rebuild(space)
            elif changes:
                names = list({change.value.decode() for change in changes})
                found = await self._entries.records.get_many(names)
                await self._index(
                    space, names, [stored for stored in found if stored.entry.space == space.name]
                )
                space.position = changes[-1].position
            space.read_at = now

    async def _rebuild(self, space: _Space) -> None:
        space.position = None
        newest = await self._store.read(CHANGES, limit=1, descending=True)
        await self._search.clear(space.number)
        batch: list[Stored] = []
        size = 0
        async for stored in self._entries.records.every(f"space:{space.name}"):
            batch.append(stored)
            if len(batch) == SLICE_ENTRIES or (size := size + len(stored.entry.memory)) > SLICE_CHARACTERS:
                await self._index(space, (), batch)
                batch, size = [], 0
        await self._index(space, (), batch)
        space.position = newest[0].position if newest else 0

    async def _index(self, space: _Space, removed: Sequence[str], added: list[Stored]) -> None:
        if (model := self._search.model) is not None:
            added = [each if each.model == model else await self._embed_anew(each) for each in added]
        documents = [
            Document(each.entry.id, each.entry.searchable, each.entry, each.vector) for each in added
        ]
        try:
            await self._search.update(space.number, removed, documents)
        except StoreError:
            space.position = None
            raise

    async def _embed_anew(self, stale: Stored) -> Stored:
        (fresh,) = await self.embedded([stale.entry])
        current, version = await self._entries.records.get(stale.entry.id)
        if current == stale:
            with suppress(Conflict):
                await self._entries.commit([self._entries.put(fresh, version)])
        return fresh
