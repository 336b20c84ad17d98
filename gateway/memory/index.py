"""Keeps this process's search index in step with the store, and ranks entries for a query."""

import asyncio
import itertools
import sqlite3
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct, field

from gateway.api.routes import ApiError
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.memory.entries import CHANGES, CHANGES_KEPT_SECONDS, Entries, Memory, Stored
from gateway.search.bm25 import Postings
from gateway.store.contract import Conflict, Store, StoreError

if TYPE_CHECKING:
    from gateway.search.embeddings import Embedder, Vectors

T = TypeVar("T")
MAX_SPACES = 1000  # indexed at once; the least recently searched gives way
MAX_WAITING = 256
MAX_CHANGES = 1000  # further behind than this, indexing a space afresh is quicker
SLICE_ENTRIES, SLICE_CHARACTERS = 100, 64_000
WAIT_SECONDS = 30.0
CANDIDATES = 100  # from each ranking, when two are fused
KEYWORD_WEIGHT = 0.5


class _Space(Struct):
    name: str
    number: int
    vectors: "Vectors | None"
    position: int | None = None  # in the log of changes; None until it has been indexed
    read_at: float = 0.0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    next_look: asyncio.Task[None] | None = None  # one that has not read the log yet


class Search:
    """A space is indexed when it is first searched, and catches up with the log before each search."""

    def __init__(self, entries: Entries, embedder: "Embedder | None", store: Store, clock: Clock) -> None:
        self._entries = entries
        self._embedder = embedder
        self._store = store
        self._clock = clock
        self._postings = Postings()
        self._spaces: OrderedDict[str, _Space] = OrderedDict()
        self._numbers = itertools.count()
        self._threads = {job: ThreadPoolExecutor(1, f"memory-{job}") for job in ("index", "embed")}
        self._waiting = 0
        self._background = Background()

    async def open(self) -> Callable[[], None]:
        return await self._store.subscribe(CHANGES, self._deleted)

    async def close(self) -> None:
        await self._background.close()
        await asyncio.wrap_future(self._threads["index"].submit(self._postings.close))
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)

    async def embedded(self, entries: Sequence[Memory]) -> list[Stored]:
        if (embedder := self._embedder) is None:
            return [Stored(entry) for entry in entries]
        return [
            Stored(entry, await self._on("embed", embedder.embed, entry.searchable), embedder.name)
            for entry in entries
        ]

    async def ranked(self, names: Sequence[str], query: str, limit: int) -> list[tuple[Memory, float]]:
        spaces = list(map(self._space, names))
        looks, late = await asyncio.wait(map(self._catch_up, spaces), timeout=WAIT_SECONDS)
        if late:
            raise ApiError(503, "indexing", "The search index is still being built; try again shortly")
        await asyncio.gather(*looks)
        vector = await self._on("embed", self._embedder.embed, query) if self._embedder else None

        def find() -> list[tuple[Memory, float]]:
            numbers = [space.number for space in spaces]
            if vector is None:
                hits = self._postings.search(numbers, query, limit)
            else:
                hits = self._fused(spaces, query, vector, limit)
            entries = self._postings.entries(numbers, [name for name, _ in hits])
            return [(entries[name], score) for name, score in hits if name in entries]

        return await self._on("index", find)

    def _fused(
        self, spaces: Sequence[_Space], query: str, vector: bytes, limit: int
    ) -> list[tuple[str, float]]:
        """The sum of both scores, each scaled so that its best candidate has 1 and its last 0."""
        by_words = self._postings.search([space.number for space in spaces], query, CANDIDATES)
        near = [hit for space in spaces if space.vectors for hit in space.vectors.nearest(vector, CANDIDATES)]
        scores = defaultdict[str, float](float)
        for weight, hits in ((KEYWORD_WEIGHT, by_words), (1 - KEYWORD_WEIGHT, _best(near, CANDIDATES))):
            floor = hits[-1][1] if len(hits) == CANDIDATES else 0
            for name, score in hits:
                scores[name] += (
                    weight * (score - floor) / (hits[0][1] - floor) if hits[0][1] > floor else weight
                )
        return _best(list(scores.items()), limit)

    def _space(self, name: str) -> _Space:
        if name not in self._spaces:
            if len(self._spaces) >= MAX_SPACES:
                self._background.spawn(
                    self._evict(self._spaces.popitem(last=False)[1]), expected=(StoreError, ApiError)
                )
            self._spaces[name] = _Space(name, next(self._numbers), None)
        self._spaces.move_to_end(name)
        return self._spaces[name]

    async def _evict(self, space: _Space) -> None:
        async with space.lock:
            await self._on("index", self._postings.drop, space.number)

    def _deleted(self, name: bytes) -> None:
        if space := self._spaces.get(name.decode()):
            self._catch_up(space)

    def _catch_up(self, space: _Space) -> asyncio.Task[None]:
        """It goes on if its searcher gives up, so that a long first indexing is not wasted."""
        if space.next_look is None:
            space.next_look = self._background.spawn(self._look(space), expected=(StoreError, ApiError))
        return space.next_look

    async def _look(self, space: _Space) -> None:
        async with space.lock:
            space.next_look, now = None, self._clock.now()
            if space.position is None or now - space.read_at > CHANGES_KEPT_SECONDS / 2:
                await self._rebuild(space)
            assert space.position is not None
            changes = await self._store.read(
                CHANGES, limit=MAX_CHANGES, tags=[space.name], after=space.position
            )
            if len(changes) == MAX_CHANGES:
                await self._rebuild(space)
            elif changes:
                names = list({change.value.decode() for change in changes})
                found = [(await self._entries.records.get(name))[0] for name in names]
                await self._index(
                    space, names, [stored for stored in found if stored and stored.entry.space == space.name]
                )
                space.position = changes[-1].position
            space.read_at = now

    async def _rebuild(self, space: _Space) -> None:
        space.position = None
        newest = await self._store.read(CHANGES, limit=1, descending=True)
        await self._on("index", self._postings.drop, space.number)
        if self._embedder is not None:
            from gateway.search.embeddings import Vectors

            space.vectors = Vectors()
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
        if self._embedder is not None:
            added = [
                each if each.model == self._embedder.name else await self._embed_anew(each) for each in added
            ]

        def apply() -> None:
            self._postings.replace(space.number, removed, [stored.entry for stored in added])
            if space.vectors is not None:
                for name in removed:
                    space.vectors.remove(name)
                for stored in added:
                    space.vectors.put(stored.entry.id, stored.vector)

        try:
            await self._on("index", apply)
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

    async def _on(self, job: str, work: Callable[..., T], *arguments: object) -> T:
        if self._waiting >= MAX_WAITING:
            raise ApiError(503, "busy", "Memory is busy; try again shortly")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[job], work, *arguments)
        except sqlite3.Error as error:
            raise StoreError(f"the search index: {error}") from error
        finally:
            self._waiting -= 1


def _best(hits: list[tuple[str, float]], limit: int) -> list[tuple[str, float]]:
    return sorted(hits, key=lambda hit: hit[::-1], reverse=True)[:limit]
