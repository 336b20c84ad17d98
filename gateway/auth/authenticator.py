"""Finds the principal behind a secret, by asking the verifier of its kind."""

from typing import TYPE_CHECKING, NamedTuple

import structlog

from gateway.auth.access import Access, BadCredential
from gateway.auth.directory import Directory
from gateway.auth.keys import digest
from gateway.auth.verifiers.api_keys import ApiKeyVerifier
from gateway.auth.verifiers.contract import Verifier
from gateway.auth.verifiers.issued_tokens import IssuedTokenVerifier
from gateway.auth.verifiers.oauth_tokens import OAuthTokenVerifier
from gateway.auth.verifiers.static_tokens import StaticTokenVerifier
from gateway.base.background import Background
from gateway.base.bounded_dict import BoundedDict
from gateway.base.clock import Clock
from gateway.base.principal import ANONYMOUS
from gateway.base.sealing import Fingerprints
from gateway.outbound.proxies import Proxies
from gateway.outbound.tls import trusting
from gateway.settings.auth import Auth

if TYPE_CHECKING:
    from gateway.auth.issuers import Issuers

log = structlog.get_logger()

MAX_CACHED = 10_000

_ANONYMOUS = Access(ANONYMOUS)


class _Verified(NamedTuple):
    access: Access
    until: float
    is_stored: bool


class Authenticator:
    def __init__(
        self,
        directory: Directory,
        fingerprints: Fingerprints,
        proxies: Proxies,
        clock: Clock,
        background: Background,
    ) -> None:
        self.changes = changes = directory.changes.signal  # also for the configuration, and for signing keys
        self.settings = Auth()
        self.verifiers: list[Verifier] = []
        self._api_keys = ApiKeyVerifier(directory.keys, changes, clock)
        self._oauth_tokens = OAuthTokenVerifier(
            directory.grants, directory.holders, changes, clock, background
        )
        self._issued_tokens = IssuedTokenVerifier(
            fingerprints, changes, proxies, directory.confirmations, clock
        )
        self._fingerprints = fingerprints
        self._identities = directory.identities
        self._people = directory.people
        self._clock = clock
        self._verified: BoundedDict[str, _Verified] = BoundedDict(MAX_CACHED)
        changes.connect(self._verified.clear)

    @property
    def issuers(self) -> "Issuers | None":
        return self._issued_tokens.issuers

    @property
    def admits_anonymous(self) -> bool:
        return self.settings.anonymous

    async def check(self, auth: Auth) -> None:
        """Raises for settings that `use` cannot take, such as a token that gives a known principal another
        kind or owner."""
        for issuer in auth.jwt:
            if issuer.ca:
                trusting(issuer.ca, "auth.jwt.ca")
        for token in auth.tokens:
            await self._identities.enrol(token.as_principal())

    def use(self, auth: Auth) -> None:
        self._issued_tokens.use(auth.jwt, auth.owner_seen)
        static = StaticTokenVerifier(auth.tokens, self._fingerprints)
        self.verifiers = [static, self._api_keys, self._oauth_tokens, self._issued_tokens]
        self.settings = auth
        self._people.use(auth, static.holders)
        self.changes.send()
        for warning in auth.warnings():
            log.warning("auth.jwt needs attention", reason=warning)

    async def close(self) -> None:
        await self._issued_tokens.close()

    async def verify(self, secret: str | None, *, afresh: bool = False) -> Access:
        """Raises BadCredential, or ProviderError or StoreError if there is no telling."""
        if secret is None:
            if not self.admits_anonymous:
                raise BadCredential("there is none")
            return _ANONYMOUS
        hashed, now, changes = digest(secret), self._clock.now(), self.changes.count
        if (known := self._verified.get(hashed)) and now < known.until and not (afresh and known.is_stored):
            return known.access
        verifier = next((each for each in self.verifiers if each.accepts(secret, hashed)), None)
        if verifier is None:
            raise BadCredential("it is no key, and not in auth.tokens")
        access = await self._people.limited(await verifier.verify(secret, hashed))
        if changes == self.changes.count:  # or it was verified under settings that are gone
            until = min(now + verifier.cache_seconds, access.expires)
            self._verified[hashed] = _Verified(access, until, verifier.is_stored)
        return access
