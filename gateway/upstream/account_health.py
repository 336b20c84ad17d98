"""Health under `connect`, where the gateway has no credential of its own to check with."""

import asyncio
import math
from collections.abc import Awaitable

import structlog

from gateway.outbound.challenges import Challenge
from gateway.upstream.adapters.backoff import backoff
from gateway.upstream.adapters.modern import request_of_our_own
from gateway.upstream.detection import IS_URL_RIGHT
from gateway.upstream.errors import (
    CONNECT_AGAIN,
    NEEDS_OPERATOR,
    Declined,
    Unavailable,
    UpstreamError,
    connection_needed,
)
from gateway.upstream.health import CHECK_SECONDS, MAX_HTTP_BACKOFF_SECONDS, Health, State
from gateway.upstream.transports.stdio import require_command

log = structlog.get_logger()


class Reachability(Health):
    """Whether the server is there for anyone. One that asks for a credential is."""

    _has_answered = False
    _expiry: Unavailable | None = None

    @property
    def state(self) -> State:
        return "down" if self._cause else "healthy" if self._has_answered else "connecting"

    @property
    def _cause(self) -> UpstreamError | None:
        return self.unreachable or self._expiry

    def shared_account_expired(self, has_expired: bool) -> None:
        if has_expired != (self._expiry is not None):
            self._expiry = connection_needed(CONNECT_AGAIN) if has_expired else None
            self._report(self._expiry)

    async def challenge(self) -> Challenge | None:
        """What it asks of a request without a token, if anything. Raises UpstreamError if it is not there."""
        dialer = self._context.dialer
        try:
            async with asyncio.timeout(dialer.patience):
                refusal = None if dialer.use_sse else await self._refusal(self._post())
                if dialer.use_sse or (refusal and refusal.status in (404, 405) and not refusal.said):
                    refusal = await self._refusal(self._get())
                    if refusal and refusal.status == 404:
                        raise Declined(f"answered HTTP 404; {IS_URL_RIGHT}", 404, advice=NEEDS_OPERATOR)
        except TimeoutError:
            raise Unavailable("does not answer") from None
        if refusal is None:
            return None
        return refusal.challenge or (Challenge() if refusal.status == 401 else None)

    async def _post(self) -> None:
        transport = await self._context.dialer.dial("modern")
        await request_of_our_own(transport, "tools/list", self._context.gateway_info)

    async def _get(self) -> None:
        await (await self._context.dialer.dial_sse()).close()

    @staticmethod
    async def _refusal(request: Awaitable[None]) -> UpstreamError | None:
        try:
            await request
        except UpstreamError as error:
            if error.status in (407, 502, 503, 504) or (
                error.status is None and isinstance(error, Unavailable)
            ):
                raise
            return error
        return None

    async def _check(self) -> None:
        try:
            if self._context.dialer.spawns:
                await asyncio.to_thread(require_command, self._context.settings)
            else:
                await self.challenge()
        except UpstreamError as error:
            self.unreachable = error
        else:
            self.unreachable, self._has_answered = None, True
        self._report(self.unreachable)


class OnDemandHealth(Health):
    """Of one holder's account. While all is well it sends nothing, and keeps no session or process."""

    _retry_at = math.inf

    async def settled(self) -> None:
        if self.unreachable and self._context.clock.now() >= self._retry_at:
            self._settled.clear()
            self._suspected.set()
        await super().settled()

    def suspect(self) -> None:
        """Not a process, which would have to be started for it, nor a server that has only said no."""
        status = self._last_failure[0].status if self._last_failure and not self.unreachable else None
        if not self._context.dialer.spawns and status not in (403, 429):
            super().suspect()

    async def run(self) -> None:
        clock, spawns, failures = self._context.clock, self._context.dialer.spawns, 0
        try:
            while True:
                self._retry_at, grace = math.inf, self._start_grace()
                try:
                    self._probe_connection("modern")  # makes room, if others have all of `max_sessions`
                    await self._check()
                finally:
                    grace.cancel()
                self._pool.end_probes()
                self._suspected.clear()
                self._settled.set()
                failures = failures + 1 if self.unreachable else 0
                pause = min(backoff(failures + 2), math.inf if spawns else MAX_HTTP_BACKOFF_SECONDS)
                self._retry_at = clock.now() + max(pause, self._cause.retry_after if self._cause else 0)
                await self._until_wanted()
        finally:
            self._retry_at = math.inf
            self._settled.set()

    async def _until_wanted(self) -> None:
        clock = self._context.clock
        while not self._suspected.is_set():
            await clock.wait(self._suspected, CHECK_SECONDS)
            self._pool.end_unused()
            if self.unreachable and not self.unreachable.needs_connection:
                self.suspect()  # so that its holder's clients hear when it is back
        if self._settled.is_set():  # nobody is waiting for it
            await clock.sleep(self._retry_at - clock.now())

    def _log(self, cause: UpstreamError | None) -> None:
        if cause is not None:
            log.info("a connection does not work", upstream=self._context.name, reason=cause.explanation)
