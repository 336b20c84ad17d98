"""One connected account in use: its token for each request, and what the server's refusals mean for it."""

import asyncio
import json
import math
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.redaction import MASK, MIN_KNOWN_SECRET
from gateway.connections.account import ConnectedAccount
from gateway.connections.refresh import LEASE_SECONDS, RETRY_SECONDS, Refresher
from gateway.connections.step_up import may_ask_again
from gateway.connections.store import AccountStore
from gateway.outbound.challenges import usable_scopes
from gateway.settings.connect import ConnectToken
from gateway.settings.upstream import UpstreamSettings
from gateway.store.contract import StoreError
from gateway.upstream.auth.contract import Credential
from gateway.upstream.errors import (
    CONNECT_AGAIN,
    NEEDS_OPERATOR,
    WOULD_BE_REFUSED,
    Unavailable,
    connection_needed,
)

REFRESH_COOLDOWN_SECONDS = 30.0  # after a fresh token was refused too, no 401 leads to a refresh
_BEARER, _MASK = ConnectToken(), MASK.encode()


class AccountContext(Struct, frozen=True):
    accounts: AccountStore
    refresher: Refresher
    clock: Clock
    background: Background  # given time at shutdown, so that a new refresh token is not lost


class AccountCredentials:
    def __init__(
        self, account: ConnectedAccount, settings: UpstreamSettings, context: AccountContext
    ) -> None:
        assert settings.connect is not None
        self.id, self.holder = account.id, account.holder
        self._settings = settings
        self._context = context
        self._clock = context.clock
        self._place = (account.method == "token" and settings.connect.token) or _BEARER
        self._account = account
        self.has_ended = False
        self._is_stopping = False
        self._credential: Credential | None = None
        self._spellings: tuple[bytes, ...] = ()  # of the last few tokens
        self._was_rejected = False
        self._cooldown_until = self._retry_at = -math.inf
        self._refreshing: asyncio.Task[None] | None = None
        self.use(account)

    def use(self, account: ConnectedAccount | None) -> None:
        """As it has just been read from the store."""
        if account is None:
            self.has_ended = True
            return
        is_new, self._account = self._credential is None or account.sealed != self._account.sealed, account
        if is_new and (secrets := self._context.accounts.secrets_of(account)):
            token, place = secrets.access_token, self._place
            value = place.value(token)
            self._credential = (
                Credential(env={place.env: value}) if place.env else Credential({place.header_name: value})
            )
            self._spellings, self._was_rejected = (*_spellings_of(token), *self._spellings[:4]), False
        self.has_ended |= self._credential is None

    def stop_refreshing(self) -> None:
        self._is_stopping = True

    @property
    def is_void(self) -> bool:
        return self._context.accounts.is_void(self._account)

    @property
    def is_rejected(self) -> bool:
        return self._account.rejected

    async def credential(self) -> Credential:
        if self._was_rejected or (self._account.renew_at and self._clock.now() >= self._account.renew_at):
            await self._renew()
        if self._credential is None or (self.has_ended and self._is_spent):
            raise connection_needed(CONNECT_AGAIN)
        return self._credential

    def rejected(self, credential: Credential) -> bool:
        if self._credential is None or credential | self._credential != credential:
            return True
        self._was_rejected = self._account.refreshable and self._clock.now() >= self._cooldown_until
        return self._was_rejected

    def accepted(self) -> None:
        if self._account.rejected:
            self._account, self._cooldown_until = replace(self._account, rejected=False), -math.inf
            self._context.background.spawn(self._note(lambda stored: replace(stored, rejected=False)))

    async def refused(self, refusal: Unavailable) -> Unavailable:
        """A 401 ends nothing, since a server whose own provider is down may send it to everyone."""
        if refusal.status == 401:
            if self._clock.now() >= self._cooldown_until:
                self._cooldown_until = self._clock.now() + REFRESH_COOLDOWN_SECONDS
            if not self._account.rejected:
                await self._note(lambda stored: replace(stored, rejected=True))
            return connection_needed("does not accept the connected account's token (HTTP 401)", 401)
        if refusal.challenge is None or refusal.challenge.error != "insufficient_scope":
            return refusal
        scopes = refusal.challenge.scopes
        await self._note(lambda stored: replace(stored, wanted=usable_scopes(scopes, stored.wanted or ())))
        named = f" ({' '.join(scopes)[:200]})" if scopes else ""
        cause = f"wants more access than the connected account has given{named}"
        error = connection_needed(cause, 403)
        if not may_ask_again(self._account, scopes, self._clock.now()):
            error = Unavailable(f"{cause}, and connecting again has not helped", 403, advice=WOULD_BE_REFUSED)
        error.challenge = refusal.challenge
        return error

    def masked(self, data: bytearray) -> bytearray:
        for spelling in self._spellings:
            if spelling in data:
                data = data.replace(spelling, _MASK)
        return data

    async def _renew(self) -> None:
        """While the present token lasts, nobody waits for the next."""
        if self.has_ended or self._is_stopping:
            return
        if not self._account.refreshable:
            if self._is_spent:
                await self._note(lambda stored: replace(stored, sealed=None))
            return
        spent = self._account.sealed
        if self._refreshing is None and self._clock.now() >= self._retry_at:
            self._refreshing = self._context.background.spawn(self._refresh())
        if self._is_spent and self._refreshing is not None:
            await asyncio.wait([self._refreshing], timeout=2 * LEASE_SECONDS)
        if not self.has_ended and self._is_spent and self._account.sealed == spent:
            _, why, is_operators = self._account.refresh_failure or (0, "has not given one in time", False)
            raise Unavailable(
                f"needs a new access token, and its authorization server {why}",
                advice=NEEDS_OPERATOR if is_operators else None,
            )

    @property
    def _is_spent(self) -> bool:
        return self._was_rejected or self._clock.now() >= (self._account.expires or math.inf)

    async def _refresh(self) -> None:
        seen = self._account
        try:
            self.use(await self._context.refresher.refresh(seen, self._settings))
        except StoreError:
            pass
        finally:
            self._refreshing = None
            if self._account.sealed == seen.sealed:
                self._retry_at = self._clock.now() + RETRY_SECONDS

    async def _note(self, change: Callable[[ConnectedAccount], ConnectedAccount]) -> None:
        with suppress(StoreError):
            self.use(await self._context.accounts.update(self._account, change))


def _spellings_of(token: str) -> set[bytes]:
    """As it is, in JSON, and in the JSON that a tool may give as its text."""
    once = json.dumps(token)[1:-1]
    spellings = token, once, once.replace("/", "\\/"), json.dumps(once)[1:-1]
    return {each.encode() for each in spellings} if len(token) >= MIN_KNOWN_SECRET else set()
