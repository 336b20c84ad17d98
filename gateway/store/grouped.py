"""Changes to records that many calls make at once. Those that wait together share one read and one commit."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from gateway.base.background import Background
from gateway.store.contract import ABSENT, Conflict, Put, Store, StoreError
from gateway.store.retry import retry_on_conflict

T = TypeVar("T")
R = TypeVar("R")

MAX_GROUP, MAX_WAITING = 200, 10_000
GATHER_TURNS = 6  # of the event loop, for calls that are about to join, if the last commit was shared

# It replaces values in the mapping, in which None is no record. After a conflict it is called again.
Change = Callable[[dict[str, T | None]], R]


class _Stored(NamedTuple, Generic[T]):
    value: T | None
    version: str


class GroupedChanges(Generic[T]):
    """Each change is atomic, also across processes, and sees those before it."""

    def __init__(
        self,
        store: Store,
        table: str,
        kind: type[T],
        put: Callable[[str, T, str], Put],
        background: Background,
    ) -> None:
        """`put` takes a key, a value and the version to expect."""
        self._store = store
        self._table = table
        self._decode = msgspec.json.Decoder(kind).decode
        self._put = put
        self._background = background
        self._waiting: list[tuple[Sequence[str], Change[T, Any], asyncio.Future[Any]]] = []
        self._is_working = self._was_shared = False
        self._written: dict[str, _Stored[T]] = {}  # by the last commit

    def apply(self, keys: Sequence[str], change: Change[T, R]) -> asyncio.Future[R]:
        """It is made even if nobody waits for it. After a StoreError, it may have been made."""
        if len(self._waiting) >= MAX_WAITING:
            raise StoreError(f"{MAX_WAITING} changes are waiting for the store")
        done: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((keys, change, done))
        if not self._is_working:
            self._is_working = True
            self._background.spawn(self._work())
        return done

    async def _work(self) -> None:
        try:
            while self._waiting:
                for _ in range(GATHER_TURNS if self._was_shared else 0):
                    await asyncio.sleep(0)
                group, self._was_shared = self._waiting[:MAX_GROUP], len(self._waiting) > 1
                del self._waiting[:MAX_GROUP]
                keys, changes, futures = zip(*group, strict=True)
                try:
                    results = await self._commit(list(dict.fromkeys(chain(*keys))), changes)
                except Exception as error:
                    for future in (each for each in futures if not each.done()):
                        future.set_exception(error)
                        future.exception()  # or asyncio would complain, if nobody waits for it
                    continue
                for future, result in zip(futures, results, strict=True):
                    if not future.done():
                        future.set_result(result)
        finally:
            self._is_working = False

    @retry_on_conflict
    async def _commit(self, keys: list[str], changes: Sequence[Change[T, Any]]) -> list[Any]:
        """What the last commit wrote is not read again, if this one will check its version anyway."""
        known, self._written = self._written, {}
        is_known = all(key in known for key in keys)
        before = {key: known[key] for key in keys} if is_known else await self._read(keys)
        values = {key: stored.value for key, stored in before.items()}
        results = [change(values) for change in changes]
        writes = [
            self._put(key, value, before[key].version)
            for key, value in values.items()
            if value is not None and value is not before[key].value
        ]
        if is_known and len(writes) < len(keys):
            raise Conflict  # so they are read
        if writes:
            await self._store.commit(writes)
        self._written = {write.key: _Stored(values[write.key], write.version) for write in writes}
        return results

    async def _read(self, keys: list[str]) -> dict[str, _Stored[T]]:
        records = await self._store.get_many(self._table, keys)
        while len(records) < len(keys):
            records += await self._store.get_many(self._table, keys[len(records) :])
        return {
            key: _Stored(self._decode(record.value), record.version) if record else _Stored(None, ABSENT)
            for key, record in zip(keys, records, strict=True)
        }
