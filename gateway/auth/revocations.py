"""Whether the credential that some work began with has been withdrawn since.

A key or a grant is withdrawn by revoking it, a static token or an issuer by taking it out of the
configuration, and all that a person and their agents have by disabling that person.
Expiry and rotation withdraw nothing: the principal's next credential goes on with the work.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from gateway.auth.authenticator import Authenticator
from gateway.auth.directory import Directory
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import StoreError

POLL_SECONDS = 0.3
WITHDRAWN = "The credential of this request was revoked or removed"

IsWithdrawn = Callable[[Principal], Awaitable[bool]]


class Revocations:
    def __init__(self, authenticator: Authenticator, directory: Directory, clock: Clock) -> None:
        self._authenticator = authenticator
        self._directory = directory
        self._clock = clock

    async def current(self, principal: Principal, *, afresh: bool = False) -> Principal | None:
        """The principal with the rights that its credential now gives, or None if that is withdrawn.
        Another process's revocation shows within POLL_SECONDS, or with `afresh` at once."""
        if principal.credential is None:
            return principal if self._authenticator.admits_anonymous else None
        for verifier in self._authenticator.verifiers:
            if verifier.issued(principal.credential):
                held = await verifier.current(principal, afresh=afresh)
                return held and await self._directory.people.current(held, afresh=afresh)
        return None

    def was_disabled(self, principal: Principal, since: datetime) -> bool:
        """Whether its person has been, even if they are enabled again."""
        return self._directory.disabling.was_disabled(principal.person, since)

    async def is_withdrawn(self, principal: Principal) -> bool:
        return await self.current(principal) is None

    async def poll_forever(self) -> None:
        while True:
            with suppress(StoreError):
                await self._directory.poll()
            await self._clock.sleep(POLL_SECONDS)
