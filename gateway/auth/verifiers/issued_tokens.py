"""The JWTs and opaque tokens of the issuers in `auth.jwt`."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gateway.auth.access import Access, BadCredential
from gateway.auth.confirmations import Confirmations
from gateway.auth.people import ISSUED_PREFIXES
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints
from gateway.base.signals import Signal
from gateway.outbound.proxies import Proxies
from gateway.settings.auth import Issuer

if TYPE_CHECKING:
    from gateway.auth.issuers import Issuers

CACHE_SECONDS = 60.0  # a signing key may have been withdrawn
RETIRE_SECONDS = 30.0  # for the checks that replaced issuers have begun


class IssuedTokenVerifier:
    cache_seconds = CACHE_SECONDS
    is_stored = False

    def __init__(
        self,
        fingerprints: Fingerprints,
        changes: Signal[[]],
        proxies: Proxies,
        confirmations: Confirmations,
        clock: Clock,
    ) -> None:
        self.issuers: Issuers | None = None
        self._settings: Sequence[Issuer] = ()
        self._by_name: dict[str, str] = {}  # each issuer's fingerprint
        self._fingerprints = fingerprints
        self._changes = changes
        self._proxies = proxies
        self._confirmations = confirmations
        self._clock = clock
        self._background = Background()

    def use(self, settings: Sequence[Issuer], owner_seen: float) -> None:
        """Settings that are the same keep their signing keys."""
        if settings != self._settings:
            self._replace_issuers(settings)
        # A token in steady use must confirm its person again well before they count as unseen.
        self.cache_seconds = min(CACHE_SECONDS, owner_seen / 4)
        if self.issuers is not None:
            self.issuers.note_seconds = self.cache_seconds

    def _replace_issuers(self, settings: Sequence[Issuer]) -> None:
        from gateway.auth.issuers import Issuers  # its library takes a while to import

        issuers = Issuers(settings, self._proxies, self._confirmations, self._clock, self._changes)
        replaced, self.issuers = self.issuers, issuers
        self._settings = settings
        self._by_name = {each.name: self._fingerprints.of(each.issuer) for each in settings}
        if replaced is not None:
            self._background.spawn(self._close_later(replaced))

    async def close(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before its first step would close nothing
        await self._background.close()
        if self.issuers is not None:
            await self.issuers.close()

    def accepts(self, secret: str, hashed: str) -> bool:
        """An opaque token can look like anything, so this verifier is the last in the list."""
        return self.issuers is not None

    async def verify(self, secret: str, hashed: str) -> Access:
        if self.issuers is None:
            raise BadCredential("there is no issuer in auth.jwt")
        by_name = self._by_name  # a reload may replace it meanwhile
        access = await self.issuers.verify(secret, hashed)
        return replace(
            access, principal=replace(access.principal, fingerprint=by_name[_issuer(access.principal)])
        )

    def issued(self, credential: str) -> bool:
        return credential.startswith(ISSUED_PREFIXES)

    async def current(self, principal: Principal, *, afresh: bool) -> Principal | None:
        fingerprint = self._by_name.get(_issuer(principal))
        # A decision from an earlier release has no fingerprint, so the issuer's name must do.
        return principal if fingerprint and principal.fingerprint in (None, fingerprint) else None

    async def _close_later(self, issuers: "Issuers") -> None:
        try:
            await self._clock.sleep(RETIRE_SECONDS)
        finally:
            await issuers.close()


def _issuer(principal: Principal) -> str:
    return principal.id.partition(":")[0]
