"""One of the store's tables, with typed values."""

from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import msgspec

from gateway.store.contract import ABSENT, Store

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
            room -= (read := sum(len(record.value) for record in page.records))
            if (after := page.cursor) is None or len(found) == limit or room <= 0:
                break
            size = min(max(room * len(page.records) // (read + 1), 1), SLICE)
        return found, after

    async def every(self, index: str) -> AsyncIterator[T]:
        """Oldest first."""
        after = None
        while True:
            page = await self._store.scan(self.name, index, limit=SLICE, after=after)
            for record in page.records:
                yield self._decode(record.value)
            if (after := page.cursor) is None:
                return

    async def count(self, index: str) -> int:
        return await self._store.count(self.name, index)


def index(status: str | None, whose: str | None = None) -> str:
    """The name of the index of records with a status, or any, that are someone's, or anyone's."""
    return f"{status or 'any'}:{whose or ''}"
