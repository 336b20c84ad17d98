"""Verifies a token with whichever configured issuer it is from."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import jwt
from cachetools import LRUCache, TTLCache
from msgspec.structs import replace

from gateway.auth.access import Access, BadCredential
from gateway.auth.claims import Claims, access_for, claim_at, issued_at, profile_in
from gateway.auth.confirmations import Confirmations, Statement
from gateway.auth.identities import IdentityConflict, Profile
from gateway.auth.provider import Provider
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.signals import Signal
from gateway.outbound.oauth import ProviderError
from gateway.outbound.proxies import Proxies
from gateway.settings.auth import Issuer
from gateway.store.contract import StoreError

# How long an introspection's answer holds, and so how long an opaque token outlives its revocation.
INTROSPECTED_SECONDS = 30.0
INACTIVE_SECONDS = 5.0
MAX_INTROSPECTING = 256
MAX_REMEMBERED = 10_000


class _Noted(NamedTuple):
    stated: tuple[Principal, Profile] | None  # if that is what the store says
    time: float
    changes: int  # after another, the store may say something else


class Issuers:
    def __init__(
        self,
        settings: Sequence[Issuer],
        proxies: Proxies,
        confirmations: Confirmations,
        clock: Clock,
        changes: Signal[[]],
    ) -> None:
        self.providers = [Provider(issuer, proxies, clock, changes.send) for issuer in settings]
        self.note_seconds = 0.0  # between writes that say nothing new of a person
        self._changes = changes
        self._confirmations = confirmations
        self._clock = clock
        self._background = Background()
        self._introspecting: dict[str, asyncio.Task[Access]] = {}
        self._answers: TTLCache[str, Access | str] = TTLCache(MAX_REMEMBERED, INACTIVE_SECONDS, clock.now)
        self._seen: LRUCache[str | None, bool] = LRUCache(MAX_REMEMBERED)  # tokens
        self._noted: LRUCache[str, _Noted] = LRUCache(MAX_REMEMBERED)

    async def close(self) -> None:
        await self._background.close()
        for provider in self.providers:
            await provider.close()

    async def verify(self, token: str, hashed: str) -> Access:
        """Raises BadCredential, or ProviderError if there is no telling."""
        if not token.isascii() or not token:
            raise BadCredential("it is malformed")
        try:
            claims = jwt.decode(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            return await self._introspected(token, hashed)
        access, issuer = await self._signed(token, claims.get("iss"), f"jwt_{hashed[:16]}")
        await self.admit(access.principal, claims, issuer)
        return access

    async def admit(
        self, principal: Principal, claims: Claims, issuer: Issuer, *, is_direct: bool = False
    ) -> None:
        """Notes that the provider vouches for someone. A token states their groups only when first seen,
        or two that disagree would take turns."""
        stated, now = (replace(principal.rights, roles=()), profile_in(claims)), self._clock.now()
        is_seen = principal.credential in self._seen and not is_direct
        last = self._noted.get(principal.id)
        is_known = last is not None and not is_direct and (is_seen or last.stated == stated)
        if last and is_known and last.changes == self._changes.count and now < last.time + self.note_seconds:
            return  # or a client that brings a new token with each call would cost a write each time
        issued = -1 if is_seen else issued_at(claims, now)
        has_groups = claim_at(claims, issuer.groups_claim) is not None
        try:
            said = Statement(*stated, issuer.issuer, issued, has_groups, is_direct)
            is_current = await self._confirmations.note(said)
        except IdentityConflict as error:
            raise BadCredential(str(error)) from None
        except StoreError:
            if not is_known:
                raise
            return
        self._seen[principal.credential] = True
        self._noted[principal.id] = _Noted(stated if is_current else None, now, self._changes.count)

    async def _signed(self, token: str, stated: object, credential: str) -> tuple[Access, Issuer]:
        fault = BadCredential("its issuer is not in auth.jwt")
        found = []
        for provider in self.providers:
            if provider.settings.issuer == stated:
                try:
                    claims = await provider.verify(token)
                    access = access_for(claims, provider.settings, credential, self._clock.now())
                    found.append((access, provider.settings))
                except BadCredential as error:
                    fault = BadCredential(f"{error} (issuer '{provider.settings.name}')")
        if not found:
            raise fault
        return min(found, key=lambda each: each[0].only_for is not None)  # an exact audience first

    async def _introspected(self, token: str, hashed: str) -> Access:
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

    async def _ask(self, token: str, hashed: str) -> Access:
        try:
            outage = None
            for provider in self.providers:
                try:
                    claims = await provider.introspect(token)
                except ProviderError as error:
                    claims, outage = None, error
                if claims is not None:
                    now = self._clock.now()
                    access = access_for(claims, provider.settings, f"opaque_{hashed[:16]}", now)
                    await self.admit(access.principal, claims, provider.settings)
                    expires = min(access.expires, now + INTROSPECTED_SECONDS)
                    access = self._answers[hashed] = replace(access, expires=expires)
                    return access
            raise outage or BadCredential("no issuer knows it")
        except BadCredential as error:
            self._answers[hashed] = str(error)
            raise
        finally:
            del self._introspecting[hashed]
