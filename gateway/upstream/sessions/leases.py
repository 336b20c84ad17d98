"""Which gateway process holds each seat that has state. The store decides; this caches."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress

import msgspec
from cachetools import TTLCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.cluster.relay import Relay
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Store, StoreError
from gateway.upstream.adapters.connection import Resumable
from gateway.upstream.session_keys import Seat

MAX_CACHED = 20_000
CACHE_SECONDS = 30
_TABLE = "seats"


class Holding(Struct, frozen=True):
    node: str
    resumable: Resumable | None = None
    diverged: bool = False


class _Stored(Struct, frozen=True):
    holding: Holding
    version: str
    expires: float


class Owners:
    def __init__(
        self,
        upstream: str,
        address: str | None,
        life: float,
        store: Store,
        relay: Relay,
        clock: Clock,
        background: Background,
        on_gained: Callable[[Seat, Holding], None],
        on_lost: Callable[[Seat], None],
    ) -> None:
        """A holding is kept for `life` seconds after its process has gone, for another to take over."""
        self._server = upstream, address  # so that a session id never goes to another address
        self._life = life
        self._store = store
        self._relay = relay
        self._clock = clock
        self._background = background
        self._on_gained = on_gained
        self._on_lost = on_lost
        self._mine: dict[Seat, _Stored] = {}
        self._theirs: TTLCache[Seat, _Stored | None] = TTLCache(MAX_CACHED, CACHE_SECONDS)
        self._claims: dict[Seat, asyncio.Task[str]] = {}
        self._topic = f"seat taken {upstream}"
        relay.on(self._topic, Seat, self._taken)

    def is_mine(self, seat: Seat) -> bool:
        return seat in self._mine

    def known(self, seat: Seat) -> Holding | None:
        stored = self._mine.get(seat) or (self._theirs.get(seat) if self._relay.peers else None)
        return stored.holding if stored else None

    async def look_up(self, seat: Seat) -> Holding | None:
        if seat not in self._mine and seat not in self._theirs:
            self._theirs[seat] = await self._read(seat)
        stored = self._mine.get(seat) or self._theirs.get(seat)
        return stored.holding if stored else None

    def forget(self, seat: Seat) -> None:
        self._theirs.pop(seat, None)

    async def holder(self, seat: Seat) -> str:
        """The process that has the seat: this one, unless another that is alive got there first."""
        if (holding := self.known(seat)) and (seat in self._mine or holding.node in self._relay.peers):
            return holding.node
        if seat not in self._claims:
            self._claims[seat] = self._background.spawn(self._claim(seat), expected=(StoreError,))
        return await asyncio.shield(self._claims[seat])

    async def amend(self, seat: Seat, holding: Holding) -> None:
        """If the store is down, the seat goes on working here, and a successor starts afresh."""
        with suppress(StoreError):
            if seat in self._mine:
                self._mine[seat] = replace(self._mine[seat], holding=holding)
            while (stored := self._mine.get(seat)) is not None:
                with suppress(Conflict):
                    written = await self._write(seat, stored.holding, stored.version)
                    if seat in self._mine:
                        self._mine[seat] = replace(written, holding=self._mine[seat].holding)
                    return
                await self._check_mine(seat)

    def release(self, seat: Seat) -> None:
        if (stored := self._mine.pop(seat, None)) is not None:
            gone = self._store.commit([Delete(_TABLE, self._key(seat), stored.version)])
            self._background.spawn(gone, expected=(StoreError, Conflict))

    def release_all(self) -> None:
        for seat in list(self._mine):
            self.release(seat)

    async def renew_forever(self) -> None:
        while True:
            await self._clock.sleep(self._life / 4)
            for seat in list(self._mine):
                if (stored := self._mine.get(seat)) and stored.expires < self._clock.now() + self._life / 2:
                    await self.amend(seat, stored.holding)

    async def _claim(self, seat: Seat) -> str:
        try:
            while True:
                stored = self._theirs[seat] = await self._read(seat)
                node = stored.holding.node if stored else self._relay.node
                if node != self._relay.node and await self._relay.is_alive(node):
                    return node
                # A session outlives the process that opened it. A child does not, nor do its lists.
                inherited = stored.holding if stored and stored.holding.resumable else Holding(node)
                holding = replace(inherited, node=self._relay.node)
                with suppress(Conflict):
                    written = await self._write(seat, holding, stored.version if stored else ABSENT)
                    self._on_gained(seat, holding)
                    self._mine[seat] = written
                    self._relay.tell(self._topic, seat)
                    return holding.node
        finally:
            del self._claims[seat]
            if seat in self._mine:
                self.forget(seat)

    def _taken(self, seat: Seat) -> None:
        self.forget(seat)
        if seat in self._mine:  # we were taken for dead, or this is old news
            self._background.spawn(self._check_mine(seat), expected=(StoreError,))

    async def _check_mine(self, seat: Seat) -> None:
        found = await self._read(seat)
        if seat not in self._mine:
            return
        if found is None or found.holding.node == self._relay.node:
            self._mine[seat] = replace(self._mine[seat], version=found.version if found else ABSENT)
        else:
            del self._mine[seat]
            self._on_lost(seat)

    async def _read(self, seat: Seat) -> _Stored | None:
        record = await self._store.get(_TABLE, self._key(seat))
        if record is None:
            return None
        return _Stored(msgspec.json.decode(record.value, type=Holding), record.version, record.expires or 0)

    async def _write(self, seat: Seat, holding: Holding, expect: str) -> _Stored:
        expires = self._clock.now() + self._life
        write = Put(_TABLE, self._key(seat), msgspec.json.encode(holding), expect, expires)
        await self._store.commit([write])
        return _Stored(holding, write.version, expires)

    def _key(self, seat: Seat) -> str:
        return hashlib.sha256(msgspec.json.encode((self._server, seat))).hexdigest()
