"""Ends the open requests of a credential that has stopped being valid."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from gateway.auth.authenticator import Authenticator
from gateway.auth.grant import BadCredential, Grant
from gateway.auth.keys import Keys
from gateway.background import Background
from gateway.clock import Clock
from gateway.oauth import ProviderError
from gateway.store.contract import StoreError

T = TypeVar("T")
CHECK_SECONDS = 0.3
MAX_CHECKS_PER_ROUND = 2000


class Withdrawn(Exception):
    """The request's credential is no longer valid."""


class Bearer(Struct, eq=False):
    """One request's hold on its credential."""

    grant: Grant
    secret: str | None
    # It has no end of its own. Only such a stream ends when a token expires: a call may finish.
    standing: bool = False
    checked: tuple[str, int] | None = None  # as of which change to keys and to the configuration
    withdrawn: bool = False


class OpenRequests:
    """However many streams are open, a check is one read of the store, until a key is changed."""

    def __init__(
        self, authenticator: Authenticator, keys: Keys, clock: Clock, background: Background
    ) -> None:
        self._authenticator = authenticator
        self._keys = keys
        self._clock = clock
        self._background = background
        self._open: dict[Bearer, asyncio.Task[Any]] = {}
        self._checking: set[str | None] = set()
        self._watching = False

    async def run(self, bearer: Bearer, work: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._open[bearer] = task
        if not self._watching:
            self._watching = True
            self._background.spawn(self._watch())
        try:
            return await work
        except asyncio.CancelledError:
            if bearer.withdrawn and not task.uncancel():
                raise Withdrawn from None
            raise
        finally:
            del self._open[bearer]

    async def _watch(self) -> None:
        try:
            while self._open:
                earlier = list(self._open)
                await self._clock.sleep(CHECK_SECONDS)
                if lasting := [bearer for bearer in earlier if bearer in self._open]:
                    with suppress(StoreError):
                        await self._check(lasting)
        finally:
            self._watching = False

    async def _check(self, bearers: list[Bearer]) -> None:
        current, now = (await self._keys.last_change(), self._authenticator.changes), self._clock.now()
        due: dict[str | None, list[Bearer]] = {}
        for bearer in bearers:
            if bearer.checked != current or (bearer.standing and bearer.grant.expires <= now):
                due.setdefault(bearer.secret, []).append(bearer)
        # Each by itself, so that a slow identity provider delays no revocation.
        for secret in list(due.keys() - self._checking)[:MAX_CHECKS_PER_ROUND]:
            self._checking.add(secret)
            self._background.spawn(self._recheck(secret, due[secret], current), expected=(StoreError,))

    async def _recheck(self, secret: str | None, bearers: list[Bearer], current: tuple[str, int]) -> None:
        earlier = bearers[0].grant
        try:
            try:
                grant = await self._authenticator.verify(secret, afresh=True)
            except (BadCredential, ProviderError):
                grant = None
            lapsed = grant is None and earlier.expires <= self._clock.now()
            lapsed = lapsed and not await self._keys.is_withdrawn(earlier.principal, or_expired=False)
        finally:
            self._checking.discard(secret)
        for bearer in bearers:
            bearer.checked = current
            if grant is not None and grant.principal == bearer.grant.principal:
                bearer.grant = grant
            elif (bearer.standing or not lapsed) and not bearer.withdrawn and bearer in self._open:
                bearer.withdrawn = True
                self._open[bearer].cancel()
