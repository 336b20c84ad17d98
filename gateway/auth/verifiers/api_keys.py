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
        changes.connect(self._ends.clear)

    def accepts(self, secret: str, hashed: str) -> bool:
        return secret.startswith(_SECRET_PREFIXES)

    async def verify(self, secret: str, hashed: str) -> Access:
        key = await self._keys.use(hashed)
        return Access(key.as_principal(), key.expires_at.timestamp() if key.expires_at else math.inf)

    def issued(self, credential: str) -> bool:
        return credential.startswith(ID_PREFIX)

    async def current(self, principal: Principal, *, afresh: bool) -> Principal | None:
        key_id = principal.credential or ""
        if afresh or (end := self._ends.get(key_id)) is None:
            changes, end = self._changes.count, await self._keys.withdrawn_at(key_id)
            if changes == self._changes.count:
                self._ends[key_id] = end
        return principal if self._clock.now() < end else None
