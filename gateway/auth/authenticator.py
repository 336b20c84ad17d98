"""Finds the principal behind a request's headers, or refuses it."""

import math
from collections.abc import Sequence
from contextlib import suppress

from cachetools import LRUCache
from msgspec import Struct
from multidict import CIMultiDictProxy

from gateway.api import ApiError
from gateway.auth.identities import register
from gateway.auth.keys import PREFIXES, Keys, digest
from gateway.clock import Clock
from gateway.principal import ANONYMOUS, Principal
from gateway.settings.model import Auth, Token
from gateway.store.contract import Conflict, Store

# How long a key is trusted without asking the store, and so how long one revoked by another
# process can outlive its revocation.
RECHECK_SECONDS = 0.9
MAX_CACHED = 10_000
_KEY_PREFIXES = tuple(PREFIXES.values())


class _Verified(Struct, frozen=True):
    principal: Principal
    until: float


def _unauthorized(code: str, message: str) -> ApiError:
    challenge = "Bearer" if code == "missing_credential" else 'Bearer error="invalid_token"'
    return ApiError(401, code, message, {"WWW-Authenticate": challenge})


async def register_tokens(store: Store, tokens: Sequence[Token]) -> None:
    """Raises IdentityConflict if a token gives a known principal another kind or owner."""
    for token in tokens:
        while writes := await register(store, token.as_principal(None)):
            with suppress(Conflict):
                await store.commit(writes)


class Authenticator:
    def __init__(self, settings: Auth, keys: Keys, clock: Clock) -> None:
        self._anonymous = settings.anonymous
        self._keys = keys
        self._clock = clock
        # Looked up by hash, so the time a comparison takes says nothing about a secret.
        self._tokens = {
            digest(token.token): token.as_principal(f"token_{number}")
            for number, token in enumerate(settings.tokens, start=1)
        }
        self._verified: LRUCache[str, _Verified] = LRUCache(MAX_CACHED)

    async def authenticate(self, headers: CIMultiDictProxy[str], *, allow_anonymous: bool) -> Principal:
        secret = _presented(headers)
        if secret is None:
            if allow_anonymous and self._anonymous:
                return ANONYMOUS
            raise _unauthorized("missing_credential", "Send a key or token as 'Authorization: Bearer ...'")
        hashed = digest(secret)
        if principal := self._tokens.get(hashed):
            return principal
        now = self._clock.now()
        verified = self._verified.get(hashed)
        if verified is None or verified.until <= now:
            key = await self._keys.find(hashed) if secret.startswith(_KEY_PREFIXES) else None
            expires = key.expires_at.timestamp() if key and key.expires_at else math.inf
            if key is None or expires <= now:
                raise _unauthorized("invalid_credential", "The credential is not valid")
            verified = _Verified(key.as_principal(), min(now + RECHECK_SECONDS, expires))
            self._verified[hashed] = verified
        return verified.principal

    def forget_verified(self) -> None:
        self._verified.clear()


def _presented(headers: CIMultiDictProxy[str]) -> str | None:
    secrets = {value.strip() for value in headers.getall("x-api-key", ())}
    for value in headers.getall("Authorization", ()):
        scheme, _, secret = value.partition(" ")
        if scheme.lower() != "bearer":
            raise _unauthorized("invalid_credential", "The Authorization header must use the Bearer scheme")
        secrets.add(secret.strip())
    if len(secrets) > 1:
        raise _unauthorized("conflicting_credentials", "The request carries two different credentials")
    return secrets.pop() if secrets else None
