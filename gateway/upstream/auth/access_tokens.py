"""What the gateway shows an upstream: its own access token, and a signed statement of who is calling."""

import asyncio
import base64
import hashlib
import math
import secrets
import ssl
from typing import Annotated

import msgspec
from cachetools import TTLCache
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import Meta, Struct
from yarl import URL

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.sealing import derive_key
from gateway.outbound.oauth import ProviderClient, ProviderError
from gateway.settings.upstream import UpstreamOAuth
from gateway.upstream.errors import Unavailable

IDENTITY_HEADER = "X-Gateway-Identity"
IDENTITY_SECONDS = 120
MAX_CACHED_IDENTITIES = 10_000
RETRY_SECONDS = 1.0


class _Token(Struct):
    access_token: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
    expires_in: float = 3600


class AccessTokens:
    """OAuth client credentials. A token is renewed in the background once most of its life has passed."""

    def __init__(
        self,
        settings: UpstreamOAuth,
        url: str,
        tls: ssl.SSLContext | None,
        clock: Clock,
        background: Background,
    ) -> None:
        self._settings = settings
        self._client = ProviderClient(tls)
        self._clock = clock
        self._background = background
        form = {
            "grant_type": "client_credentials",
            "scope": " ".join(settings.scopes),
            "resource": bare_url(url) if settings.resource is None else settings.resource,
            "audience": settings.audience,
        }
        self._form = {name: value for name, value in form.items() if value}
        self._header = self._failure = ""
        self._expires = self._renew_at = self._rejected_at = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def header(self) -> str:
        now = self._clock.now()
        if now >= self._renew_at and self._fetch is None:
            self._fetch = self._background.spawn(self._renew())
        if now >= self._expires and self._fetch is not None:
            await asyncio.wait([self._fetch])
        if now >= self._expires:
            raise Unavailable(f"needs an access token, and the token endpoint {self._failure}")
        return self._header

    def rejected(self, header: str) -> bool:
        """The server has refused this one. True if another is worth trying."""
        if header != self._header or self._fetch is not None:
            return True
        if self._clock.now() < self._rejected_at + RETRY_SECONDS:
            return False
        self._rejected_at, self._expires, self._renew_at = self._clock.now(), -math.inf, -math.inf
        return True

    async def close(self) -> None:
        await self._client.close()

    async def _renew(self) -> None:
        asked = self._clock.now()
        try:
            token = await self._client.post(self._settings.token_url, self._settings, self._form, _Token)
        except ProviderError as error:
            self._failure, self._renew_at = str(error), self._clock.now() + RETRY_SECONDS
        else:
            life = max(token.expires_in, 1)
            self._header = f"Bearer {token.access_token}"
            self._renew_at, self._expires = asked + 0.75 * life, asked + 0.95 * life
        finally:
            self._fetch = None


class IdentitySigner:
    """Its key is derived from the gateway's secret, so every replica has the same one and none is stored."""

    def __init__(self, secret: bytes, issuer: str, clock: Clock) -> None:
        self._issuer = issuer
        self._clock = clock
        # 255 bits are always below the order of P-256.
        number = (int.from_bytes(derive_key(secret, "forwarded identity")) >> 1) + 1
        self._key = ec.derive_private_key(number, ec.SECP256R1())
        point = self._key.public_key().public_numbers()
        public = {
            "crv": "P-256",
            "kty": "EC",
            "x": _text(point.x.to_bytes(32)),
            "y": _text(point.y.to_bytes(32)),
        }
        self._key_id = _text(hashlib.sha256(msgspec.json.encode(public)).digest())  # RFC 7638
        self.jwks = {"keys": [public | {"kid": self._key_id, "use": "sig", "alg": "ES256"}]}
        self._signed: TTLCache[tuple[Principal, str], dict[str, str]] = TTLCache(
            MAX_CACHED_IDENTITIES, IDENTITY_SECONDS / 2, clock.now
        )

    def headers(self, principal: Principal, audience: str) -> dict[str, str]:
        if (headers := self._signed.get((principal, audience))) is None:
            import jwt  # it takes a while to import

            now = int(self._clock.now())
            claims = {
                "iss": self._issuer,
                "aud": audience,
                "iat": now,
                "exp": now + IDENTITY_SECONDS,
                "jti": secrets.token_hex(12),
                # The gateway's own requests, such as health checks, name the gateway.
                "sub": principal.id or self._issuer,
                "kind": principal.kind if principal.id else "gateway",
                "owner": principal.owner,
                "groups": principal.groups,
                "roles": principal.roles,
            }
            token = jwt.encode(claims, self._key, "ES256", {"kid": self._key_id})
            headers = self._signed[principal, audience] = {IDENTITY_HEADER: token}
        return headers


def bare_url(url: str) -> str:
    """Without the parts that may be secret."""
    return str(URL(url).with_user(None).with_query(None).with_fragment(None))


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
