"""Finds the principal behind a secret, by asking the verifier of its kind."""

from typing import TYPE_CHECKING, NamedTuple

import structlog
from cachetools import LRUCache

from gateway.auth.grant import BadCredential, Grant
from gateway.auth.keys import Keys, digest
from gateway.auth.verifiers.api_keys import ApiKeyVerifier
from gateway.auth.verifiers.contract import Verifier
from gateway.auth.verifiers.issued_tokens import IssuedTokenVerifier
from gateway.auth.verifiers.static_tokens import StaticTokenVerifier
from gateway.base.clock import Clock
from gateway.base.principal import ANONYMOUS
from gateway.base.sealing import Fingerprints
from gateway.outbound.proxies import Proxies
from gateway.settings.auth import Auth

if TYPE_CHECKING:
    from gateway.auth.issuers import Issuers

log = structlog.get_logger()

MAX_CACHED = 10_000

_ANONYMOUS = Grant(ANONYMOUS)


class _Verified(NamedTuple):
    grant: Grant
    until: float
    is_stored: bool


class Authenticator:
    def __init__(self, keys: Keys, fingerprints: Fingerprints, proxies: Proxies, clock: Clock) -> None:
        self.changes = keys.changes  # also sent for the configuration, and for issuers' signing keys
        self.admits_anonymous = False
        self.verifiers: list[Verifier] = []
        self._api_keys = ApiKeyVerifier(keys, self.changes)
        self._issued_tokens = IssuedTokenVerifier(fingerprints, self.changes, proxies, keys.identities, clock)
        self._fingerprints = fingerprints
        self._identities = keys.identities
        self._clock = clock
        self._verified: LRUCache[str, _Verified] = LRUCache(MAX_CACHED)
        self.changes.connect(self._verified.clear)

    @property
    def issuers(self) -> "Issuers | None":
        return self._issued_tokens.issuers

    async def configure(self, auth: Auth) -> None:
        """Changes nothing if it raises, as for a token that gives a known principal another kind or owner."""
        for token in auth.tokens:
            await self._identities.enrol(token.as_principal())
        self._issued_tokens.use(auth.jwt)
        self.verifiers = [
            StaticTokenVerifier(auth.tokens, self._fingerprints),
            self._api_keys,
            self._issued_tokens,
        ]
        self.admits_anonymous = auth.anonymous
        self.changes.send()
        for warning in auth.warnings():
            log.warning("auth.jwt needs attention", reason=warning)

    async def close(self) -> None:
        await self._issued_tokens.close()

    async def verify(self, secret: str | None, *, afresh: bool = False) -> Grant:
        """Raises BadCredential, or ProviderError or StoreError if there is no telling."""
        if secret is None:
            if not self.admits_anonymous:
                raise BadCredential("there is none")
            return _ANONYMOUS
        hashed, now, changes = digest(secret), self._clock.now(), self.changes.count
        if (known := self._verified.get(hashed)) and now < known.until and not (afresh and known.is_stored):
            return known.grant
        verifier = next((each for each in self.verifiers if each.accepts(secret, hashed)), None)
        if verifier is None:
            raise BadCredential("it is no key, and not in auth.tokens")
        grant = await verifier.verify(secret, hashed)
        if changes == self.changes.count:  # or it was verified under settings that are gone
            until = min(now + verifier.cache_seconds, grant.expires)
            self._verified[hashed] = _Verified(grant, until, verifier.is_stored)
        return grant
