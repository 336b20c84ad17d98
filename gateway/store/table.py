"""One of the store's tables, with typed values."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Generic, TypeVar

import msgspec

from gateway.store.contract import ABSENT, Store

T = TypeVar("T")

SLICE = 200
MAX_PAGE_BYTES = 16 << 20
MAX_EXAMINED = 10_000  # records, for one page


class Table(Generic[T]):
    def __init__(self, store: Store, name: str, kind: type[T]) -> None:
        self.name = name
        self._store = store
        self._decode = msgspec.json.Decoder(kind).decode

    async def get(self, key: str) -> tuple[T | None, str]:
        """The value, and the version to expect when writing it back. `key` may be anyone's text."""
        record = await self._store.get(self.name, key) if key.isprintable() else None
        return (self._decode(record.value), record.version) if record else (None, ABSENT)

    async def get_many(self, keys: Sequence[str]) -> list[T]:
        """The values of those that exist."""
        found, rest = list[T](), [key for key in keys if key.isprintable()]
        while rest:
            records = await self._store.get_many(self.name, rest[:SLICE])
            found += [self._decode(record.value) for record in records if record]
            del rest[: len(records)]
        return found

    async def newest(
        self,
        indexes: str | Sequence[str],
        limit: int,
        after: str | None = None,
        keep: Callable[[T], bool] | None = None,
    ) -> tuple[list[T], str | None]:
        """A page of the records in any of the indexes, and where the next starts. `keep` is for what
        no index can tell. The page is short, even empty, if values are large or `keep` passes over many."""
        found: list[T] = []
        unfinished = [indexes] if isinstance(indexes, str) else list(indexes)
        size, count, at_once = 0, 0, min(limit, SLICE)
        while unfinished:
            pages = {
                name: await self._store.scan(self.name, name, limit=at_once, after=after, descending=True)
                for name in unfinished
            }
            values = {
                position: record.value
                for page in pages.values()
                for position, record in zip(page.positions, page.records, strict=True)
            }
            # Only this far back has every index been read.
            reached = max((page.cursor for page in pages.values() if page.cursor), default="")
            for after in sorted((position for position in values if position >= reached), reverse=True):
                value = self._decode(values[after])
                if keep is None or keep(value):
                    found.append(value)
                size, count = size + len(values[after]), count + 1
                if len(found) == limit or size >= MAX_PAGE_BYTES or count == MAX_EXAMINED:
                    return found, after if reached or after != min(values) else None
            at_once = SLICE if keep else at_once
            if not reached:
                break
            unfinished = [
                name for name, page in pages.items() if page.positions and page.positions[-1] <= reached
            ]
        return found, None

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
