"""Indexes groups of tools. A search is over whole groups, and no other tool affects its ranking.

A group is all that a caller may use of one upstream, so callers with the same rights there share it.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import msgspec
from cachetools import LRUCache
from msgspec import Raw, Struct

from gateway.base.background import Background
from gateway.base.errors import Busy
from gateway.catalog.search.terms import ToolText, terms_wanted
from gateway.protocol.fields import encode, opened, raw
from gateway.search.document import Document
from gateway.search.index import SearchIndex
from gateway.store.contract import StoreError

MAX_BYTES = 128 << 20  # of the groups that are kept, unless one search needs more
BYTES_PER_TOOL = 4096  # on top of its own size
MAX_VECTORS = 50_000
BATCH = 200
MAX_BUILDING = 4
# For the embeddings of new tools. Until those are there, their searches go by words alone.
EMBEDDING_WAIT_SECONDS = 3.0
_SHOWN = ("name", "title", "description", "inputSchema", "annotations")


class IndexedTool(Struct, frozen=True):
    name: str  # without its prefix
    definition: Raw


class Group(Struct, eq=False):
    key: bytes
    space: int
    size: int
    indexing: asyncio.Task[None] | None = None  # None once it is done
    embedding: asyncio.Task[None] | None = None
    wait_until: float = 0
    is_dropped: bool = False


class _Payload(Struct):
    hit: str  # JSON as text, which the index then leaves as it is


class ToolIndex:
    def __init__(self, index: SearchIndex) -> None:
        self._index = index
        self._groups: OrderedDict[bytes, Group] = OrderedDict()  # the least recently used first
        self._size = 0
        self._vectors: LRUCache[bytes, bytes] = LRUCache(MAX_VECTORS)
        self._background = Background()
        self._building, self._embedding = asyncio.Semaphore(MAX_BUILDING), asyncio.Lock()

    async def close(self) -> None:
        await self._background.close()
        await self._index.close()

    def groups(self, servers: Mapping[str, Sequence[IndexedTool]]) -> dict[str, Group]:
        """New ones are indexed in the background. Only other groups make room for them."""
        groups = {server: self._group(server, tools) for server, tools in servers.items()}
        while self._size > MAX_BYTES and len(self._groups) > len(groups):
            self._drop(next(iter(self._groups.values())))
        return groups

    def _group(self, server: str, tools: Sequence[IndexedTool]) -> Group:
        content = encode((server, tools))
        if (group := self._groups.get(key := hashlib.sha256(content).digest())) is None:
            size = len(content) + BYTES_PER_TOOL * len(tools)
            group = self._groups[key] = Group(key, self._index.new_space(), size)
            group.indexing = self._background.spawn(
                self._build(group, server, tools), expected=(Busy, StoreError)
            )
            self._size += size
        self._groups.move_to_end(key)
        return group

    async def search(self, groups: Sequence[Group], query: str, limit: int) -> list[Raw]:
        if indexing := [group.indexing for group in groups if group.indexing]:
            await asyncio.wait(indexing)
        if embedding := [group.embedding for group in groups if group.embedding]:
            patience = max(group.wait_until for group in groups) - asyncio.get_running_loop().time()
            await asyncio.wait(embedding, timeout=max(patience, 0))
        for group in groups:
            if group.is_dropped:
                raise Busy("busy", "Search is busy; try again shortly")
            self._groups.move_to_end(group.key)
        vector = b"" if any(group.embedding for group in groups) else await self._index.embed(query)
        found = await self._index.search_by(
            [group.space for group in groups], terms_wanted(query), vector, limit
        )
        return [Raw(msgspec.json.decode(payload, type=_Payload).hit) for payload, _ in found]

    async def _build(self, group: Group, server: str, tools: Sequence[IndexedTool]) -> None:
        sentences: dict[str, str] = {}
        try:
            async with self._building:
                for start in range(0, len(tools), BATCH):
                    documents = await asyncio.to_thread(_documents, server, tools[start : start + BATCH])
                    await self._index.update(group.space, (), documents)
                    sentences |= {document.id: document.text for document in documents}
        except Exception:
            self._drop(group)
            raise
        group.indexing = None
        if self._index.model is not None:
            group.wait_until = asyncio.get_running_loop().time() + EMBEDDING_WAIT_SECONDS
            group.embedding = self._background.spawn(
                self._embed(group, sentences), expected=(Busy, StoreError)
            )

    async def _embed(self, group: Group, sentences: dict[str, str]) -> None:
        """One at a time, so that a query's own embedding waits for no more than one."""
        vectors = {}
        try:
            for name, sentence in sentences.items():
                async with self._embedding:
                    if (key := hashlib.sha256(sentence.encode()).digest()) not in self._vectors:
                        self._vectors[key] = await self._index.embed(sentence)
                    vectors[name] = self._vectors[key]
            await self._index.add_vectors(group.space, vectors)
        except Exception:
            self._drop(group)
            raise
        group.embedding = None

    def _drop(self, group: Group) -> None:
        if not group.is_dropped:
            group.is_dropped, self._size = True, self._size - self._groups.pop(group.key).size
            for task in filter(None, (group.indexing, group.embedding)):
                task.cancel()
            self._background.spawn(self._clear(group), expected=(Busy, StoreError))

    async def _clear(self, group: Group) -> None:
        async with self._building:
            await self._index.clear(group.space)


def _documents(server: str, tools: Sequence[IndexedTool]) -> list[Document]:
    documents = []
    for tool in tools:
        fields = opened(tool.definition)
        text = ToolText.of(server, tool.name, msgspec.json.decode(tool.definition))
        hit = {"description": raw("")} | fields
        payload = _Payload(encode({key: hit[key] for key in _SHOWN if key in hit}).decode())
        documents.append(
            Document(bytes(fields["name"]).decode(), text.sentence(), payload, terms=text.terms())
        )
    return documents
