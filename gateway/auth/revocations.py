"""Whether the credential that some work began with has been withdrawn since.

A key is withdrawn by revoking it, and a static token or an issuer by taking it out of the configuration.
Expiry and rotation withdraw nothing: the principal's next credential goes on with the work.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.auth.authenticator import Authenticator
from gateway.auth.keys import Keys
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import StoreError

POLL_SECONDS = 0.3
WITHDRAWN = "The credential of this request was revoked or removed"

IsWithdrawn = Callable[[Principal], Awaitable[bool]]


class Revocations:
    def __init__(self, authenticator: Authenticator, keys: Keys, clock: Clock) -> None:
        self._authenticator = authenticator
        self._keys = keys
        self._clock = clock

    async def current(self, principal: Principal, *, afresh: bool = False) -> Principal | None:
        """The principal with the rights that its credential now gives, or None if that is withdrawn.
        Another process's revocation shows within POLL_SECONDS, or with `afresh` at once."""
        if principal.credential is None:
            return principal if self._authenticator.admits_anonymous else None
        for verifier in self._authenticator.verifiers:
            if verifier.issued(principal.credential):
                return await verifier.current(principal, afresh=afresh)
        return None

    async def is_withdrawn(self, principal: Principal) -> bool:
        return await self.current(principal) is None

    async def poll_forever(self) -> None:
        """Notices the changes that other processes make to keys, with one read however many there are."""
        while True:
            with suppress(StoreError):
                await self._keys.poll()
            await self._clock.sleep(POLL_SECONDS)
