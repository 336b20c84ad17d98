"""The tokens of `auth.tokens`."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from gateway.auth.access import Access
from gateway.auth.keys import digest
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints
from gateway.settings.auth import Token


class StaticTokenVerifier:
    cache_seconds = math.inf
    is_stored = False

    def __init__(self, tokens: Sequence[Token], fingerprints: Fingerprints) -> None:
        # Looked up by hash, so the time a comparison takes says nothing about a secret.
        self._by_hash = {
            digest(token.token): replace(
                token.as_principal(),
                credential=f"token_{token.name or number}",
                fingerprint=fingerprints.of((token.principal, token.token)),
            )
            for number, token in enumerate(tokens, start=1)
        }
        self.holders = list(self._by_hash.values())
        self._by_fingerprint = {holder.fingerprint: holder for holder in self.holders}

    def accepts(self, secret: str, hashed: str) -> bool:
        return hashed in self._by_hash

    async def verify(self, secret: str, hashed: str) -> Access:
        return Access(self._by_hash[hashed])

    def issued(self, credential: str) -> bool:
        return credential.startswith("token_")

    async def current(self, principal: Principal, *, afresh: bool) -> Principal | None:
        if principal.fingerprint is None:  # a decision from an earlier release has none, so the id must do
            return principal if any(each.id == principal.id for each in self.holders) else None
        return self._by_fingerprint.get(principal.fingerprint)
