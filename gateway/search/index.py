"""A search index of this process's own: keywords and, with an embedder, meaning. Its work runs on threads."""

import asyncio
import itertools
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from msgspec import Raw

from gateway.base.errors import Busy
from gateway.search.bm25 import Bm25Index
from gateway.search.document import Document, Terms
from gateway.search.terms import query_terms
from gateway.store.contract import StoreError

if TYPE_CHECKING:
    from gateway.search.embeddings import Embedder, Vectors

T = TypeVar("T")

MAX_WAITING = 256
CANDIDATES = 100  # from each ranking, when two are fused
KEYWORD_WEIGHT = 0.5


class SearchIndex:
    """Documents are in spaces. A search names its spaces, and no other space affects its ranking."""

    def __init__(self, embedder: "Embedder | None", k1: float = 0.9, b: float = 0.4) -> None:
        self.model = embedder.name if embedder else None  # vectors from another cannot be compared
        self._embedder = embedder
        self._words = Bm25Index(k1, b)
        self._vectors: dict[int, Vectors] = {}
        self._spaces = itertools.count()
        self._threads = {job: ThreadPoolExecutor(1, f"search-{job}") for job in ("index", "embed")}
        self._waiting = 0

    async def close(self) -> None:
        await asyncio.wrap_future(self._threads["index"].submit(self._words.close))
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)

    def new_space(self) -> int:
        return next(self._spaces)

    async def embed(self, text: str) -> bytes:
        """Empty without an embedder."""
        return await self._on("embed", self._embedder.embed, text) if self._embedder else b""

    async def update(self, space: int, removed: Sequence[str], added: Sequence[Document]) -> None:
        await self._on("index", self._update, space, removed, added)

    async def add_vectors(self, space: int, vectors: Mapping[str, bytes]) -> None:
        """By their ids, for documents that were added without."""
        await self._on("index", self._update_vectors, space, (), vectors)

    async def clear(self, space: int) -> None:
        await self._on("index", self._clear, space)

    async def search(self, spaces: Sequence[int], query: str, limit: int) -> list[tuple[Raw, float]]:
        """Payloads and their scores, best first."""
        vector = await self.embed(query)
        return await self._on(
            "index", lambda: self._search(spaces, dict.fromkeys(query_terms(query), 1), vector, limit)
        )

    async def search_by(
        self, spaces: Sequence[int], terms: Terms, vector: bytes, limit: int
    ) -> list[tuple[Raw, float]]:
        """The same, for terms of the caller's own making. With an empty vector, only by those."""
        return await self._on("index", self._search, spaces, terms, vector, limit)

    def _update(self, space: int, removed: Sequence[str], added: Sequence[Document]) -> None:
        self._words.replace(space, removed, added)
        self._update_vectors(space, removed, {each.id: each.vector for each in added if each.vector})

    def _update_vectors(self, space: int, removed: Sequence[str], added: Mapping[str, bytes]) -> None:
        if self._embedder is not None:
            from gateway.search.embeddings import Vectors  # only the `semantic` extra has its libraries

            vectors = self._vectors.setdefault(space, Vectors())
            for name in removed:
                vectors.remove(name)
            for name, vector in added.items():
                vectors.put(name, vector)

    def _clear(self, space: int) -> None:
        self._words.drop(space)
        self._vectors.pop(space, None)

    def _search(
        self, spaces: Sequence[int], query: Terms, vector: bytes, limit: int
    ) -> list[tuple[Raw, float]]:
        hits = (
            self._fused(spaces, query, vector, limit) if vector else self._words.search(spaces, query, limit)
        )
        payloads = self._words.payloads(spaces, [name for name, _ in hits])
        return [(payloads[name], score) for name, score in hits if name in payloads]

    def _fused(
        self, spaces: Sequence[int], query: Terms, vector: bytes, limit: int
    ) -> list[tuple[str, float]]:
        """The sum of both scores, each scaled so that its best candidate has 1 and its last 0."""
        by_words = self._words.search(spaces, query, CANDIDATES)
        searched = [self._vectors[space] for space in spaces if space in self._vectors]
        near = [hit for vectors in searched for hit in vectors.nearest(vector, CANDIDATES)]
        scores = defaultdict[str, float](float)
        for weight, hits in ((KEYWORD_WEIGHT, by_words), (1 - KEYWORD_WEIGHT, _best(near, CANDIDATES))):
            floor = hits[-1][1] if len(hits) == CANDIDATES else 0
            for name, score in hits:
                scores[name] += (
                    weight * (score - floor) / (hits[0][1] - floor) if hits[0][1] > floor else weight
                )
        return _best(list(scores.items()), limit)

    async def _on(self, job: str, work: Callable[..., T], *arguments: object) -> T:
        if self._waiting >= MAX_WAITING:
            raise Busy("busy", "Search is busy; try again shortly")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[job], work, *arguments)
        except sqlite3.Error as error:
            raise StoreError(f"the search index: {error}") from error
        finally:
            self._waiting -= 1


def _best(hits: list[tuple[str, float]], limit: int) -> list[tuple[str, float]]:
    return sorted(hits, key=lambda hit: hit[::-1], reverse=True)[:limit]
