"""Whether the credential that some work began with has been withdrawn since.

A key is withdrawn by revoking it, and a static token or an issuer by taking it out of the configuration.
Expiry and rotation withdraw nothing: the principal's next credential goes on with the work.
"""

from contextlib import suppress

from cachetools import LRUCache

from gateway.auth.authenticator import MAX_CACHED, Authenticator
from gateway.auth.keys import Keys, key_id_of
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import StoreError

POLL_SECONDS = 0.3


class Revocations:
    def __init__(self, authenticator: Authenticator, keys: Keys, clock: Clock) -> None:
        self._authenticator = authenticator
        self._keys = keys
        self._clock = clock
        self._revoked: LRUCache[str, bool] = LRUCache(MAX_CACHED)  # by key, until any credential changes
        authenticator.on_change.append(self._revoked.clear)

    async def current(self, principal: Principal, *, afresh: bool = False) -> Principal | None:
        """The principal with the rights that its credential now gives, or None if that is withdrawn.
        Another process's revocation shows within POLL_SECONDS, or with `afresh` at once."""
        if (key_id := key_id_of(principal)) is None:
            return self._authenticator.as_configured(principal)
        if afresh or (revoked := self._revoked.get(key_id)) is None:
            changes, revoked = self._authenticator.changes, await self._keys.is_revoked(key_id)
            if changes == self._authenticator.changes:
                self._revoked[key_id] = revoked
        return None if revoked else principal

    async def is_withdrawn(self, principal: Principal) -> bool:
        return await self.current(principal) is None

    async def poll_forever(self) -> None:
        """Notices the changes that other processes make to keys, with one read however many there are."""
        seen = None
        while True:
            with suppress(StoreError):
                if seen != (seen := await self._keys.last_change()):
                    self._authenticator.forget()
            await self._clock.sleep(POLL_SECONDS)
