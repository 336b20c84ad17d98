"""One of the store's tables, with typed values."""

from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import msgspec

from gateway.store.contract import ABSENT, Page, Store

T = TypeVar("T")
FIRST_SLICE, SLICE = 16, 200
MAX_PAGE_BYTES = 16 << 20
MAX_SCANS = 50


class Table(Generic[T]):
    def __init__(self, store: Store, name: str, kind: type[T]) -> None:
        self.name = name
        self._store = store
        self._decode = msgspec.json.Decoder(kind).decode

    async def get(self, key: str) -> tuple[T | None, str]:
        """The value, and the version to expect when writing it back. `key` may be anyone's text."""
        record = await self._store.get(self.name, key) if key.isprintable() else None
        return (self._decode(record.value), record.version) if record else (None, ABSENT)

    async def newest(
        self, index: str, limit: int, after: str | None = None, keep: Callable[[T], bool] = lambda _: True
    ) -> tuple[list[T], str | None]:
        """A page, and where the next starts. It is short if values are large, or `keep` passes over many."""
        found: list[T] = []
        size, room = FIRST_SLICE, MAX_PAGE_BYTES
        for _ in range(MAX_SCANS):
            page = await self._store.scan(
                self.name, index, limit=min(limit - len(found), size), after=after, descending=True
            )
            found += filter(keep, (self._decode(record.value) for record in page.records))
            room -= _bytes_in(page)
            if (after := page.cursor) is None or len(found) == limit or room <= 0:
                break
            size = _slice_for(room, page)
        return found, after

    async def every(self, index: str) -> AsyncIterator[T]:
        """Oldest first. Large values are read a few at a time."""
        after, size = None, FIRST_SLICE
        while True:
            page = await self._store.scan(self.name, index, limit=size, after=after)
            for record in page.records:
                yield self._decode(record.value)
            if (after := page.cursor) is None:
                return
            size = _slice_for(MAX_PAGE_BYTES, page)

    async def count(self, index: str) -> int:
        return await self._store.count(self.name, index)


def _bytes_in(page: Page) -> int:
    return sum(len(record.value) for record in page.records)


def _slice_for(room: int, last: Page) -> int:
    """How many records like those of the last page fit into `room` bytes."""
    return min(max(room * len(last.records) // (_bytes_in(last) + 1), 1), SLICE)


def index(status: str | None, whose: str | None = None) -> str:
    """The name of the index of records with a status, or any, that are someone's, or anyone's."""
    return f"{status or 'any'}:{whose or ''}"
