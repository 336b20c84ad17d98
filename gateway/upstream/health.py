"""Connects to an upstream, keeps checking it, and tries again with backoff while it is down."""

import asyncio
from typing import Literal

import structlog

from gateway.base.signals import Signal
from gateway.protocol.capabilities import Offer
from gateway.protocol.versions import Era
from gateway.upstream.adapters.connection import RESTART_WAIT_SECONDS, ConnectionContext, backoff
from gateway.upstream.detection import Probe, detect
from gateway.upstream.errors import Unavailable, UpstreamError
from gateway.upstream.sessions.pool import Pool

log = structlog.get_logger()

CHECK_SECONDS = 30.0
MIN_CHECK_GAP_SECONDS = 0.25
MAX_HTTP_BACKOFF_SECONDS = 5.0
# How long after start-up a request waits for an upstream that has not answered yet.
HTTP_GRACE_SECONDS = 4.0
PROCESS_GRACE_SECONDS = 8.0

State = Literal["connecting", "healthy", "down"]


class Health:
    def __init__(self, context: ConnectionContext, pool: Pool, probe_connection: Probe) -> None:
        self.came_up: Signal[[bool]] = Signal()  # with whether any caller has had to do without it
        self.state: State = "connecting"
        self.last_error: str | None = None
        self.last_error_at: float | None = None
        self._down_because: str | None = None
        self.offers: dict[Era, Offer] = {}  # kept while it is down, so that its tools stay listed
        self._context = context
        self._pool = pool
        self._probe_connection = probe_connection
        self._settled = asyncio.Event()
        self._suspected = asyncio.Event()

    async def settled(self) -> None:
        if not self._settled.is_set():
            await self._settled.wait()

    def suspect(self) -> None:
        self._suspected.set()

    def failed(self, error: UpstreamError) -> None:
        self.last_error, self.last_error_at = str(error), self._context.clock.now()

    def unavailable(self, otherwise: str = "has not answered yet") -> Unavailable:
        return Unavailable(self._down_because or otherwise)

    def _stop_waiting(self) -> None:
        if not self._settled.is_set():
            self._settled.set()
            self.failed(self.unavailable())
            log.warning("upstream has not answered yet; going on without it", upstream=self._context.name)

    async def run(self) -> None:
        clock, spawns = self._context.clock, self._context.dialer.spawns
        grace = clock.call_later(PROCESS_GRACE_SECONDS if spawns else HTTP_GRACE_SECONDS, self._stop_waiting)
        failures = 0
        try:
            while True:
                self._suspected.clear()
                failures = 0 if await self._check() else failures + 1
                self._settled.set()
                self._pool.end_unused()
                if failures and spawns:
                    await clock.sleep(max(backoff(failures + 1), self._restart_due()))
                    continue
                await clock.sleep(MIN_CHECK_GAP_SECONDS)
                pause = min(backoff(failures), MAX_HTTP_BACKOFF_SECONDS) if failures else CHECK_SECONDS
                await clock.wait(self._suspected, pause)
        finally:
            grace.cancel()
            self._settled.set()

    def _restart_due(self) -> float:
        due = max((self._probe_connection(era).retry_in for era in self.offers), default=0)
        return due if due > RESTART_WAIT_SECONDS else 0

    async def _check(self) -> bool:
        was = self.state
        try:
            eras = await (self._confirm() if was == "healthy" else self._connect())
        except UpstreamError as error:
            if str(error) != self._down_because:
                log.warning("upstream is down", upstream=self._context.name, reason=f"the server {error}")
            self.state, self._down_because = "down", str(error)
            self.failed(error)
            return False
        self.offers = {era: self._probe_connection(era).offer for era in eras}
        if was != "healthy":
            self.state, self._down_because = "healthy", None
            self._pool.end(
                lambda connection: connection.key.era not in eras and connection.key.principal is None
            )
            log.info("upstream is up", upstream=self._context.name, eras=eras)
            self.came_up.send(self._settled.is_set())
        return True

    async def _connect(self) -> tuple[Era, ...]:
        if not self._context.dialer.spawns:
            for era in self.offers:
                self._probe_connection(era).reset()
        return await detect(self._context, self._probe_connection)

    async def _confirm(self) -> tuple[Era, ...]:
        for era in self.offers:
            if self._context.dialer.spawns:  # a process that is busy may not answer, and is not down
                await self._probe_connection(era).open()
                continue
            try:
                async with asyncio.timeout(self._context.dialer.patience):
                    await self._probe_connection(era).check()
            except TimeoutError:
                raise Unavailable("does not answer") from None
        return tuple(self.offers)
