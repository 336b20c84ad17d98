"""Which gateway process holds each upstream session that has state. The store decides; this caches."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec
from cachetools import TTLCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.cluster.relay import Relay
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Store, StoreError
from gateway.store.retry import retry_on_conflict
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.errors import Unavailable
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.transports.contract import Resumable

MAX_CACHED = 20_000
CACHE_SECONDS = 30
NOBODY = ""  # the node of a lease that is kept only to show that its session was evicted
_TABLE = "seats"  # as store format 1 has it


class Lease(Struct, frozen=True):
    node: str
    resumable: Resumable | None = None
    diverged: bool = False


class _StoredLease(Struct, frozen=True):
    lease: Lease
    version: str
    expires: float


class SessionLeases:
    def __init__(
        self,
        context: ConnectionContext,
        life: float,
        store: Store,
        relay: Relay,
        on_gained: Callable[[SessionKey, Lease, bool], None],
        on_lost: Callable[[SessionKey], None],
    ) -> None:
        """A lease is kept for `life` seconds after its process has gone, for another to take over.
        `on_gained` is also told whether an earlier session's state has been lost."""
        self._server = context.topic, context.settings.url  # so that a session id never goes elsewhere
        self._life = life
        self._store = store
        self._relay = relay
        self._clock = context.clock
        self._background = context.background
        self._on_gained = on_gained
        self._on_lost = on_lost
        self._mine: dict[SessionKey, _StoredLease] = {}
        self._theirs: TTLCache[SessionKey, _StoredLease | None] = TTLCache(
            MAX_CACHED, CACHE_SECONDS, context.clock.now
        )
        self._outdated = WeakValueDictionary[SessionKey, asyncio.Event]()  # while a look-up is reading
        self._claims: dict[SessionKey, asyncio.Task[str]] = {}
        self._releases: dict[SessionKey, asyncio.Task[None]] = {}
        self._topic = f"seat taken {context.topic}"
        context.on_close.callback(relay.on(self._topic, SessionKey, self._taken))

    def is_mine(self, key: SessionKey) -> bool:
        return key in self._mine

    def known(self, key: SessionKey) -> Lease | None:
        stored = self._mine.get(key) or (self._theirs.get(key) if self._relay.peers else None)
        return stored.lease if stored else None

    async def look_up(self, key: SessionKey) -> Lease | None:
        if key not in self._mine and key not in self._theirs:
            outdated = self._outdated.setdefault(key, asyncio.Event())
            found = await self._read(key)
            self._theirs[key] = await self._read(key) if outdated.is_set() else found
        stored = self._mine.get(key) or self._theirs.get(key)
        return stored.lease if stored else None

    def forget(self, key: SessionKey) -> None:
        self._theirs.pop(key, None)
        if outdated := self._outdated.pop(key, None):
            outdated.set()

    async def holder(self, key: SessionKey) -> str:
        """The process that has the lease: this one, unless another that is alive got there first."""
        if (lease := self.known(key)) and (key in self._mine or lease.node in self._relay.peers):
            return lease.node
        if key not in self._claims:
            self._claims[key] = self._background.spawn(self._claim(key), expected=(StoreError, Unavailable))
        return await asyncio.shield(self._claims[key])

    async def amend(self, key: SessionKey, lease: Lease) -> None:
        """If the store is down, the session goes on working here, and a successor starts afresh."""
        if key in self._mine:
            self._mine[key] = replace(self._mine[key], lease=lease)
        with suppress(StoreError):
            await self._rewrite(key)

    @retry_on_conflict
    async def _rewrite(self, key: SessionKey) -> None:
        if (stored := self._mine.get(key)) is None:
            return
        try:
            written = await self._write(key, stored.lease, stored.version)
        except Conflict:
            await self._check_mine(key)
            raise
        if key in self._mine:
            self._mine[key] = replace(written, lease=self._mine[key].lease)

    def release(self, key: SessionKey, *, lost_state: bool = False) -> None:
        async def write(version: str) -> None:
            try:
                if lost_state:
                    await self._write(key, Lease(NOBODY), version)
                else:
                    await self._store.commit([Delete(_TABLE, self._record_key(key), version)])
                self._relay.tell(self._topic, key)
            finally:
                del self._releases[key]

        if (stored := self._mine.pop(key, None)) is not None:
            self._releases[key] = self._background.spawn(
                write(stored.version), expected=(StoreError, Conflict)
            )

    def release_all(self) -> None:
        for key in list(self._mine):
            self.release(key)

    async def renew_forever(self) -> None:
        while True:
            await self._clock.sleep(self._life / 4)
            for key in list(self._mine):
                if (stored := self._mine.get(key)) and stored.expires < self._clock.now() + self._life / 2:
                    await self.amend(key, stored.lease)

    async def _claim(self, key: SessionKey) -> str:
        try:
            return await self._acquire(key)
        finally:
            del self._claims[key]
            if key in self._mine:
                self.forget(key)

    @retry_on_conflict
    async def _acquire(self, key: SessionKey) -> str:
        if key in self._releases:
            await asyncio.wait([self._releases[key]])
        stored = self._theirs[key] = await self._read(key)
        node = stored.lease.node if stored else self._relay.node
        if node not in (NOBODY, self._relay.node) and await self._relay.is_alive(node):
            return node
        # A session outlives the process that opened it. A child does not, nor do its lists.
        inherited = stored.lease if stored and stored.lease.resumable else Lease(node)
        lease = replace(inherited, node=self._relay.node)
        written = await self._write(key, lease, stored.version if stored else ABSENT)
        self._on_gained(key, lease, node != self._relay.node and lease.resumable is None)
        self._mine[key] = written
        self._relay.tell(self._topic, key)
        return lease.node

    def _taken(self, key: SessionKey) -> None:
        self.forget(key)
        if key in self._mine:  # we were taken for dead, or this is old news
            self._background.spawn(self._check_mine(key), expected=(StoreError,))

    async def _check_mine(self, key: SessionKey) -> None:
        found = await self._read(key)
        if key not in self._mine:
            return
        if found is None or found.lease.node == self._relay.node:
            self._mine[key] = replace(self._mine[key], version=found.version if found else ABSENT)
        else:
            del self._mine[key]
            self._on_lost(key)

    async def _read(self, key: SessionKey) -> _StoredLease | None:
        record = await self._store.get(_TABLE, self._record_key(key))
        if record is None:
            return None
        return _StoredLease(
            msgspec.json.decode(record.value, type=Lease), record.version, record.expires or 0
        )

    async def _write(self, key: SessionKey, lease: Lease, expect: str) -> _StoredLease:
        expires = self._clock.now() + self._life
        write = Put(_TABLE, self._record_key(key), msgspec.json.encode(lease), expect, expires)
        await self._store.commit([write])
        return _StoredLease(lease, write.version, expires)

    def _record_key(self, key: SessionKey) -> str:
        return hashlib.sha256(msgspec.json.encode((self._server, key))).hexdigest()
