"""The keys that the gateway has minted."""

import math

from gateway.auth.access import Access
from gateway.auth.keys import ID_PREFIX, PREFIXES, Keys
from gateway.base.bounded_dict import BoundedDict
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.signals import Signal

MAX_CACHED = 10_000

_SECRET_PREFIXES = tuple(PREFIXES.values())


class ApiKeyVerifier:
    cache_seconds = 0.9  # and so how long a key that another process has revoked can outlive that
    is_stored = True

    def __init__(self, keys: Keys, changes: Signal[[]], clock: Clock) -> None:
        self._keys = keys
        self._changes = changes
        self._clock = clock
        self._ends: BoundedDict[str, float] = BoundedDict(MAX_CACHED)  # by id, until any credential changes
        self._ending: set[tuple[str, float]] = set()  # keys in their overlap, whose successor is revoked
        changes.connect(self._ends.clear)

    def accepts(self, secret: str, hashed: str) -> bool:
        return secret.startswith(_SECRET_PREFIXES)

    async def verify(self, secret: str, hashed: str) -> Access:
        key = await self._keys.use(hashed)
        if key.replaced_by is not None:
            await self._look_up_end(key.id)
        return Access(key.as_principal(), key.expires_at.timestamp() if key.expires_at else math.inf)

    def issued(self, credential: str) -> bool:
        return credential.startswith(ID_PREFIX)

    async def current(self, principal: Principal, *, afresh: bool) -> Principal | None:
        key_id = principal.credential or ""
        if afresh or (end := self._ends.get(key_id)) is None:
            end = await self._look_up_end(key_id)
        return principal if self._clock.now() < end else None

    async def _look_up_end(self, key_id: str) -> float:
        """One that is still to come is a change like any other, once it does."""

        def ended() -> None:
            self._ending.remove((key_id, end))
            self._changes.send()

        changes, end = self._changes.count, await self._keys.withdrawn_at(key_id)
        if changes == self._changes.count:
            self._ends[key_id] = end
        if self._clock.now() < end < math.inf and (key_id, end) not in self._ending:
            self._ending.add((key_id, end))
            self._clock.call_later(end - self._clock.now(), ended)
        return end
