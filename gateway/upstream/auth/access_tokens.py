"""`oauth`: an access token of the gateway's own, the same for all callers."""

import asyncio
import math
from typing import Annotated

from msgspec import Meta, Struct

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.outbound.oauth import ProviderClient, ProviderError
from gateway.settings.upstream import UpstreamOAuth
from gateway.upstream.auth.contract import Credential
from gateway.upstream.errors import NEEDS_OPERATOR, Unavailable

RETRY_SECONDS = 1.0


class _Token(Struct):
    access_token: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
    expires_in: float = 3600


class AccessTokens:
    """OAuth client credentials. A token is renewed in the background once most of its life has passed."""

    per_principal = False

    def __init__(
        self,
        settings: UpstreamOAuth,
        resource: str,
        client: ProviderClient,
        clock: Clock,
        background: Background,
    ) -> None:
        self._settings = settings
        self._client = client
        self._clock = clock
        self._background = background
        form = {
            "grant_type": "client_credentials",
            "scope": " ".join(settings.scopes),
            "resource": resource if settings.resource is None else settings.resource,
            "audience": settings.audience,
        }
        self._form = {name: value for name, value in form.items() if value}
        self._header = ""
        self._failure = ProviderError("has not answered")
        self._expires = self._renew_at = self._rejected_at = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def get(self, principal: Principal) -> Credential:
        now = self._clock.now()
        if now >= self._renew_at and self._fetch is None:
            self._fetch = self._background.spawn(self._renew())
        if now >= self._expires and self._fetch is not None:
            await asyncio.wait([self._fetch])
        if now >= self._expires:
            advice = NEEDS_OPERATOR if self._failure.status in (400, 401, 403, 404) else None
            raise Unavailable(f"needs an access token, and the token endpoint {self._failure}", advice=advice)
        return Credential({"Authorization": self._header})

    def rejected(self, credential: Credential) -> bool:
        if credential.headers["Authorization"] != self._header or self._fetch is not None:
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
            self._failure, self._renew_at = error, self._clock.now() + RETRY_SECONDS
        else:
            life = max(token.expires_in, 1)
            self._header = f"Bearer {token.access_token}"
            self._renew_at, self._expires = asked + 0.75 * life, asked + 0.95 * life
        finally:
            self._fetch = None
