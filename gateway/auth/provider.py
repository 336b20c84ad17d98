"""One issuer of tokens: its signing keys, its metadata, and its introspection endpoint."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jwt
import structlog
from msgspec import Struct

from gateway.auth.access import BadCredential
from gateway.auth.claims import Claims
from gateway.base.background import Background
from gateway.base.clock import Clock, Timer
from gateway.outbound.oauth import Metadata, ProviderClient, ProviderError
from gateway.outbound.proxies import Proxies
from gateway.outbound.tls import trusting
from gateway.settings.auth import Issuer, Login

log = structlog.get_logger()

KEYS_FRESH_SECONDS = 300.0
RETRY_SECONDS = 30.0
# Anyone can send a token with an unknown `kid`, so those cause at most one fetch in this time.
REFETCH_SECONDS = 5.0
MAX_KEYS = 100
# Times and the audience are checked in `claims`, on our clock and for introspected tokens too.
_SIGNATURE_ONLY: Any = {
    "require": ["iss", "aud", "exp"],
    **{f"verify_{claim}": False for claim in ("exp", "nbf", "iat", "aud", "sub", "jti")},
}


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class _Key(Struct, frozen=True):
    id: str | None
    key: Any
    algorithms: tuple[str, ...]


class Provider:
    def __init__(
        self, settings: Issuer, proxies: Proxies, clock: Clock, on_new_keys: Callable[[], None]
    ) -> None:
        self._on_new_keys = on_new_keys
        self.settings = settings
        self._clock = clock
        self._background = Background()
        self._metadata: Metadata | None = None
        self._keys: list[_Key] = []
        self._fetch: asyncio.Task[None] | None = None
        self._failure = ProviderError("has given no keys yet")
        self._published: _KeySet | None = None
        self._refetch_at = -math.inf
        self._probe: tuple[float, asyncio.Task[Metadata]] | None = None  # with the time until which it holds
        self._refresh: Timer | None = None
        self._static = settings.secret or (settings.public_key and settings.verifying_key())
        self.client = ProviderClient(trusting(settings.ca, "auth.jwt.ca") if settings.ca else None, proxies)
        if not self._static and not settings.introspection:
            self._start_fetch()

    async def close(self) -> None:
        await self._background.close()
        if self._refresh is not None:
            self._refresh.cancel()
        await self.client.close()

    async def metadata(self) -> Metadata:
        self._metadata = self._metadata or await self.client.discover(self.settings.issuer)
        return self._metadata

    async def endpoint(self, name: str) -> str:
        url: str | None = getattr(await self.metadata(), name)
        if url is None:
            self._metadata = None
            raise ProviderError(f"has no {name} in its metadata")
        return url

    async def require_reachable(self) -> None:
        """Before a browser is sent there, which would have no way back. Anyone can ask for that."""
        if self._probe is None or (self._probe[1].done() and self._clock.now() >= self._probe[0]):
            asking = self._background.spawn(
                self.client.discover(self.settings.issuer), expected=(ProviderError,)
            )
            self._probe = self._clock.now() + REFETCH_SECONDS, asking
        self._metadata = await asyncio.shield(self._probe[1])

    async def check(self) -> None:
        """Raises ProviderError if it cannot give what its settings rely on."""
        introspection, login = self.settings.introspection, self.settings.login
        if login:
            await self.endpoint("authorization_endpoint")
            await self._check_client(login)
        if introspection and not introspection.url:
            await self.endpoint("introspection_endpoint")
        if login or not introspection:
            await self._keys_for(None)

    async def _check_client(self, login: Login) -> None:
        """It sends a made-up code, since a token endpoint checks the client before the code."""
        form = {"grant_type": "authorization_code", "code": "none", "redirect_uri": "http://localhost/"}
        url = await self.endpoint("token_endpoint")
        try:
            await self.client.post(url, login, form, dict[str, Any])
        except ProviderError as error:
            if error.code == "invalid_client" or error.status == 401:
                raise ProviderError("refuses the client_id or client_secret of `login`") from None

    async def verify(self, token: str) -> Claims:
        """The claims of a JWT that this issuer has signed."""
        reason = "no key of its issuer fits its `kid` and algorithm"
        try:
            header = jwt.get_unverified_header(token)
        except jwt.InvalidTokenError:
            raise BadCredential("its header is malformed") from None
        for key in await self._keys_for(header.get("kid")):
            # PyJWT raises the latter two for a key of another type than the algorithm's.
            try:
                with suppress(jwt.InvalidAlgorithmError, jwt.InvalidKeyError, TypeError):
                    return jwt.decode(
                        token, key.key, key.algorithms, _SIGNATURE_ONLY, issuer=self.settings.issuer
                    )
            except jwt.InvalidSignatureError:
                reason = "its signature is wrong"
            except jwt.MissingRequiredClaimError as error:
                raise BadCredential(f"it has no '{error.claim}' claim") from None
            except jwt.PyJWTError:
                raise BadCredential("it is malformed") from None
        raise BadCredential(reason)

    async def introspect(self, token: str) -> Claims | None:
        """RFC 7662. None unless it is one of this issuer's active access tokens."""
        if (client := self.settings.introspection) is None:
            return None
        url = client.url or await self.endpoint("introspection_endpoint")
        form = {"token": token, "token_type_hint": "access_token"}
        claims = await self.client.post(url, client, form, dict[str, Any])
        kinds = " ".join(str(claims.get(name)) for name in ("token_type", "token_use", "typ")).lower()
        ours = claims.get("iss", self.settings.issuer) == self.settings.issuer
        return claims if claims.get("active") is True and ours and "refresh" not in kinds else None

    async def _keys_for(self, key_id: str | None) -> list[_Key]:
        if self._static:
            return [_Key(None, self._static, self.settings.allowed_algorithms)]
        now = self._clock.now()
        if not self._named(key_id):
            if self._fetch is None and now >= self._refetch_at:
                self._refetch_at = now + REFETCH_SECONDS
                self._start_fetch()
            if self._fetch is not None:
                await asyncio.wait([self._fetch])
        if not self._keys:
            raise ProviderError(str(self._failure))
        return self._named(key_id)

    def _named(self, key_id: str | None) -> list[_Key]:
        return [key for key in self._keys if key_id is None or key.id in (key_id, None)]

    def _start_fetch(self) -> None:
        if self._fetch is None:
            self._fetch = self._background.spawn(self._fetch_keys())

    async def _fetch_keys(self) -> None:
        """The keys in hand outlast any failure, so the provider's outage locks nobody out."""
        pause = KEYS_FRESH_SECONDS
        try:
            found = await self.client.get(self.settings.jwks_url or await self.endpoint("jwks_uri"), _KeySet)
            keys = [key for entry in found.keys[:MAX_KEYS] if (key := self._usable(entry))]
            if not keys:
                raise ProviderError("publishes no signing key for the allowed algorithms")
            if found != self._published:
                self._keys, self._published = keys, found
                self._on_new_keys()
        except ProviderError as error:
            self._failure, self._metadata = error, None
            pause = RETRY_SECONDS
            log.warning("cannot fetch signing keys", issuer=self.settings.name, reason=f"it {error}")
        finally:
            self._fetch = None
        if self._refresh is not None:
            self._refresh.cancel()
        self._refresh = self._clock.call_later(pause, self._start_fetch)

    def _usable(self, entry: dict[str, Any]) -> _Key | None:
        allowed = tuple(name for name in self.settings.allowed_algorithms if entry.get("alg") in (None, name))
        if not allowed or entry.get("use", "sig") != "sig" or entry.get("kty") == "oct" or "d" in entry:
            return None
        try:
            return _Key(entry.get("kid"), jwt.PyJWK(entry).key, allowed)
        except (jwt.PyJWTError, ValueError, TypeError, KeyError):
            return None
