"""Health under `connect`, where the gateway has no credential of its own to check with."""

import asyncio
import math

import structlog

from gateway.outbound.challenges import Challenge
from gateway.upstream.adapters.connection import backoff
from gateway.upstream.adapters.modern import request_of_our_own
from gateway.upstream.errors import Unavailable, UpstreamError
from gateway.upstream.health import CHECK_SECONDS, MAX_HTTP_BACKOFF_SECONDS, Health, State
from gateway.upstream.transports.stdio import require_command

log = structlog.get_logger()


class Reachability(Health):
    """Whether the server is there for anyone. One that asks for a credential is."""

    _has_answered = False

    @property
    def state(self) -> State:
        return "down" if self.unreachable else "healthy" if self._has_answered else "connecting"

    async def challenge(self) -> Challenge | None:
        """What it asks of a request without a token, if anything. Raises UpstreamError if it is away."""
        dialer = self._context.dialer
        try:
            async with asyncio.timeout(dialer.patience):
                transport = await dialer.dial("legacy")
                try:
                    if not dialer.use_sse:  # there, dialling was the request
                        await request_of_our_own(transport, "tools/list", self._context.gateway_info)
                finally:
                    await transport.close()
        except TimeoutError:
            raise Unavailable("does not answer") from None
        except UpstreamError as error:
            if error.status in (None, 407, 502, 503, 504) and not error.speaks_sse:
                raise
            return error.challenge or (Challenge() if error.status == 401 else None)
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
        if not self._context.dialer.spawns:  # a check would start one more process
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
