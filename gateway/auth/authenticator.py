"""Finds the principal behind a request's headers, or refuses it."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog
from aiohttp import web
from cachetools import LRUCache, TTLCache
from msgspec.structs import replace
from multidict import CIMultiDictProxy

from gateway.api.routes import ApiError
from gateway.auth.grant import BadCredential, Grant
from gateway.auth.identities import enrol
from gateway.auth.keys import PREFIXES, Keys, digest
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import ANONYMOUS, Principal
from gateway.base.sealing import Fingerprints
from gateway.http.resource import ProtectedResource
from gateway.outbound.oauth import ProviderError
from gateway.settings.model import Settings
from gateway.store.contract import Store

if TYPE_CHECKING:
    from gateway.auth.issuers import Issuers

log = structlog.get_logger()

# How long a key is trusted without asking the store, and so how long one revoked by another
# process can outlive its revocation.
KEY_RECHECK_SECONDS = 0.9
# The same for a JWT, whose signing key may have been withdrawn.
TOKEN_RECHECK_SECONDS = 60.0
MAX_CACHED = 10_000
RETIRE_SECONDS = 30.0  # for the checks that replaced issuers have begun
REPORT_SECONDS = 10.0  # between log lines that give the same reason
NOT_VALID = ("invalid_credential", "The credential is not valid")
_KEY_PREFIXES = tuple(PREFIXES.values())
_ANONYMOUS = Grant(ANONYMOUS)


class Authenticator:
    resource: ProtectedResource

    def __init__(self, keys: Keys, fingerprints: Fingerprints, store: Store, clock: Clock) -> None:
        self.issuers: Issuers | None = None
        self.changes = 0  # to keys, to the configuration and to issuers' signing keys
        self.on_change: list[Callable[[], None]] = []
        self._keys = keys
        self._fingerprints = fingerprints
        self._store = store
        self._clock = clock
        self._background = Background()
        self._anonymous = False
        self._tokens: dict[str, Grant] = {}
        self._token_holders: dict[str | None, Principal] = {}  # by fingerprint
        self._issuer_prints: dict[str, str] = {}  # by name
        self._verified: LRUCache[str, tuple[Grant, float]] = LRUCache(MAX_CACHED)
        self._reported: TTLCache[str, bool] = TTLCache(100, REPORT_SECONDS, clock.now)
        keys.on_change = self.forget

    async def configure(self, settings: Settings) -> None:
        """Changes nothing if it raises, as for a token that gives a known principal another kind or owner."""
        auth, replaced = settings.auth, None
        for token in auth.tokens:
            await enrol(self._store, token.as_principal())
        if auth.jwt != tuple(
            provider.settings for provider in (self.issuers.providers if self.issuers else ())
        ):
            from gateway.auth.issuers import Issuers  # its library takes a while to import

            replaced, self.issuers = self.issuers, Issuers(auth.jwt, self._store, self._clock, self.forget)
        for warning in auth.warnings():
            log.warning("auth.jwt needs attention", reason=warning)
        self._anonymous = auth.anonymous
        self.resource = ProtectedResource(settings)
        self._tokens, self._token_holders = {}, {}
        for number, token in enumerate(auth.tokens, start=1):
            holder = replace(
                token.as_principal(),
                credential=f"token_{token.name or number}",
                fingerprint=self._fingerprints.of((token.principal, token.token)),
            )
            # Looked up by hash, so the time a comparison takes says nothing about a secret.
            self._tokens[digest(token.token)] = Grant(holder)
            self._token_holders[holder.fingerprint] = holder
        self._issuer_prints = {each.name: self._fingerprints.of(each.issuer) for each in auth.jwt}
        self.forget()
        if replaced is not None:
            self._background.spawn(self._close_later(replaced))

    async def _close_later(self, issuers: "Issuers") -> None:
        try:
            await self._clock.sleep(RETIRE_SECONDS)
        finally:
            await issuers.close()

    async def close(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before its first step would close nothing
        await self._background.close()
        if self.issuers is not None:
            await self.issuers.close()

    async def authenticate(self, request: web.Request, *, mcp: bool) -> tuple[Grant, str | None]:
        """The grant, and the secret that earned it."""
        try:
            secrets = _presented(request.headers)
            if len(secrets) > 1:
                message = "The request carries two different credentials"
                raise self.resource.unauthorized(request.path, "conflicting_credentials", message)
            if not secrets and not (mcp and self._anonymous):
                message = "Send a key or token as 'Authorization: Bearer ...'"
                raise self.resource.unauthorized(request.path, "missing_credential", message)
            secret = secrets.pop() if secrets else None
            grant = await self.verify(secret)
            if grant.only_for is not None and request.match_info.get("upstream") not in grant.only_for:
                raise BadCredential("its audience is another of the gateway's endpoints")
        except BadCredential as error:
            self._report("credential refused", str(error))
            raise self.resource.unauthorized(request.path, *NOT_VALID) from None
        except ProviderError as error:
            self._report("cannot verify a token", f"its provider {error}")
            message = "The token cannot be checked right now"
            raise ApiError(503, "identity_provider_unavailable", message, {"Retry-After": "5"}) from None
        if grant.missing_scopes:
            raise self.resource.insufficient_scope(request.path, grant.missing_scopes)
        return grant, secret

    async def verify(self, secret: str | None, *, afresh: bool = False) -> Grant:
        """Raises BadCredential, or ProviderError or StoreError if there is no telling."""
        if secret is None:
            if not self._anonymous:
                raise BadCredential("there is none")
            return _ANONYMOUS
        hashed = digest(secret)
        if grant := self._tokens.get(hashed):
            return grant
        now, is_key = self._clock.now(), secret.startswith(_KEY_PREFIXES)
        if (cached := self._verified.get(hashed)) and now < cached[1] and not (afresh and is_key):
            return cached[0]
        changes, issuer_prints = self.changes, self._issuer_prints
        if is_key:
            key = await self._keys.use(hashed)
            grant = Grant(key.as_principal(), key.expires_at.timestamp() if key.expires_at else math.inf)
        elif self.issuers is not None:
            grant = await self.issuers.verify(secret, hashed)
            fingerprint = issuer_prints[_issuer_name(grant.principal)]
            grant = replace(grant, principal=replace(grant.principal, fingerprint=fingerprint))
        else:
            raise BadCredential("it is no key, and not in auth.tokens")
        until = now + (KEY_RECHECK_SECONDS if is_key else TOKEN_RECHECK_SECONDS)
        if changes == self.changes:  # or it was verified under settings that are gone
            self._verified[hashed] = grant, min(until, grant.expires)
        return grant

    def as_configured(self, principal: Principal) -> Principal | None:
        """The bearer of anything but a key, as the configuration now has it; None if it no longer does."""
        if principal.credential is None:
            return principal if self._anonymous else None
        # A decision stored in an earlier release has no fingerprint, so its requester's id must do.
        if not principal.credential.startswith("token_"):
            fingerprint = self._issuer_prints.get(_issuer_name(principal))
            return principal if fingerprint and principal.fingerprint in (None, fingerprint) else None
        if principal.fingerprint is None:
            return (
                principal if any(each.id == principal.id for each in self._token_holders.values()) else None
            )
        return self._token_holders.get(principal.fingerprint)

    def forget(self) -> None:
        """What was verified may no longer hold."""
        self._verified.clear()
        self.changes += 1
        for listener in self.on_change:
            listener()

    def _report(self, event: str, reason: str) -> None:
        if reason not in self._reported:
            self._reported[reason] = True
            log.info(event, reason=reason)


def _issuer_name(principal: Principal) -> str:
    return principal.id.partition(":")[0]


def _presented(headers: CIMultiDictProxy[str]) -> set[str]:
    secrets = {value.strip() for value in headers.getall("x-api-key", ()) if value.strip()}
    for value in headers.getall("Authorization", ()):
        scheme, _, secret = value.partition(" ")
        if scheme.lower() != "bearer":
            raise BadCredential("its Authorization header does not use the Bearer scheme")
        secrets.add(secret.strip())
    return secrets
