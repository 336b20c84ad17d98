"""Verifies a token with whichever configured issuer it is from."""

import asyncio
from collections.abc import Callable, Sequence

import jwt
from cachetools import LRUCache, TTLCache
from msgspec.structs import replace

from gateway.auth.claims import Claims, grant_for, profile_in
from gateway.auth.grant import BadCredential, Grant
from gateway.auth.identities import Identities, IdentityConflict, Profile
from gateway.auth.provider import Provider
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.outbound.oauth import ProviderError
from gateway.outbound.proxies import Proxies
from gateway.settings.auth import Issuer

# How long an introspection's answer holds, and so how long an opaque token outlives its revocation.
INTROSPECTED_SECONDS = 30.0
INACTIVE_SECONDS = 5.0
MAX_INTROSPECTING = 256
MAX_REMEMBERED = 10_000


class Issuers:
    def __init__(
        self,
        settings: Sequence[Issuer],
        proxies: Proxies,
        identities: Identities,
        clock: Clock,
        on_new_keys: Callable[[], None],
    ) -> None:
        self.providers = [Provider(issuer, proxies, clock, on_new_keys) for issuer in settings]
        self._identities = identities
        self._clock = clock
        self._background = Background()
        self._introspecting: dict[str, asyncio.Task[Grant]] = {}
        self._answers: TTLCache[str, Grant | str] = TTLCache(MAX_REMEMBERED, INACTIVE_SECONDS, clock.now)
        self._enrolled: LRUCache[str, Profile] = LRUCache(MAX_REMEMBERED)

    async def close(self) -> None:
        await self._background.close()
        for provider in self.providers:
            await provider.close()

    async def verify(self, token: str, hashed: str) -> Grant:
        """Raises BadCredential, or ProviderError if there is no telling."""
        if not token.isascii() or not token:
            raise BadCredential("it is malformed")
        try:
            claims = jwt.decode(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            return await self._introspected(token, hashed)
        grant = await self._signed(token, claims.get("iss"), f"jwt_{hashed[:16]}")
        await self.admit(grant.principal, claims)
        return grant

    async def admit(self, principal: Principal, claims: Claims) -> None:
        if self._enrolled.get(principal.id) != (profile := profile_in(claims)):
            try:
                await self._identities.enrol(principal, profile)
            except IdentityConflict as error:
                raise BadCredential(str(error)) from None
            self._enrolled[principal.id] = profile

    async def _signed(self, token: str, stated: object, credential: str) -> Grant:
        fault = BadCredential("its issuer is not in auth.jwt")
        grants = []
        for provider in self.providers:
            if provider.settings.issuer == stated:
                try:
                    claims = await provider.verify(token)
                    grants.append(grant_for(claims, provider.settings, credential, self._clock.now()))
                except BadCredential as error:
                    fault = BadCredential(f"{error} (issuer '{provider.settings.name}')")
        if not grants:
            raise fault
        return min(grants, key=lambda grant: grant.only_for is not None)  # an exact audience first

    async def _introspected(self, token: str, hashed: str) -> Grant:
        if isinstance(answer := self._answers.get(hashed), str):
            raise BadCredential(answer)
        if answer is not None and self._clock.now() < answer.expires:
            return answer
        if (asking := self._introspecting.get(hashed)) is None:
            if len(self._introspecting) >= MAX_INTROSPECTING:
                raise ProviderError(f"is already being asked about {MAX_INTROSPECTING} tokens")
            asking = self._introspecting[hashed] = self._background.spawn(
                self._ask(token, hashed), expected=(BadCredential, ProviderError)
            )
        return await asyncio.shield(asking)

    async def _ask(self, token: str, hashed: str) -> Grant:
        try:
            outage = None
            for provider in self.providers:
                try:
                    claims = await provider.introspect(token)
                except ProviderError as error:
                    claims, outage = None, error
                if claims is not None:
                    now = self._clock.now()
                    grant = grant_for(claims, provider.settings, f"opaque_{hashed[:16]}", now)
                    await self.admit(grant.principal, claims)
                    expires = min(grant.expires, now + INTROSPECTED_SECONDS)
                    grant = self._answers[hashed] = replace(grant, expires=expires)
                    return grant
            raise outage or BadCredential("no issuer knows it")
        except BadCredential as error:
            self._answers[hashed] = str(error)
            raise
        finally:
            del self._introspecting[hashed]
