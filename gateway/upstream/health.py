"""Connects to an upstream, keeps checking it, and tries again with backoff while it is down.

It is down if it cannot be reached, cannot list its tools, or has stopped answering. Calls are still tried.
"""

import asyncio
from typing import Literal

import structlog
from msgspec.structs import replace

from gateway.base.clock import Timer
from gateway.base.signals import Signal
from gateway.protocol.capabilities import Offer
from gateway.protocol.versions import Era
from gateway.upstream.adapters.backoff import RESTART_WAIT_SECONDS, backoff
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.detection import Probe, Undeclared, detect
from gateway.upstream.errors import TimedOut, Unavailable, UpstreamError
from gateway.upstream.sessions.pool import SessionPool

log = structlog.get_logger()

CHECK_SECONDS = 30.0
MIN_CHECK_GAP_SECONDS = 0.25
MAX_HTTP_BACKOFF_SECONDS = 5.0
# How long after start-up a request waits for an upstream that has not answered yet.
HTTP_GRACE_SECONDS = 4.0
PROCESS_GRACE_SECONDS = 8.0
MAX_TIMEOUTS_IN_A_ROW = 3
SILENCE_SECONDS = 60.0  # how long silence counts, unless a call is answered first

State = Literal["connecting", "healthy", "down"]


class Health:
    def __init__(self, context: ConnectionContext, pool: SessionPool, probe_connection: Probe) -> None:
        self.came_up: Signal[[bool]] = Signal()  # with whether any caller has had to do without it
        self.checked: Signal[[]] = Signal()  # it is still there
        self.offers: dict[Era, Offer] = {}  # kept while it is down, so that its tools stay listed
        self.unreachable: UpstreamError | None = None
        self._context = context
        self._pool = pool
        self._probe_connection = probe_connection
        self._undeclared: dict[Era, Undeclared] = {}
        self._unlisted: dict[Era, UpstreamError | None] = {}  # None: its first list is still to come
        self._silence: UpstreamError | None = None
        self._silent_until = 0.0
        self._timeouts = 0
        self._probed_at = context.clock.now()
        self._last_failure: tuple[UpstreamError, float] | None = None
        self._failed_at = 0.0  # for the cause of its being down
        self._logged: str | None = ""
        self._settled = asyncio.Event()
        self._suspected = asyncio.Event()
        context.events.hangs.silent.connect(self._went_silent)
        context.events.hangs.responsive.connect(self.answered)

    @property
    def is_reachable(self) -> bool:
        return bool(self.offers) and self.unreachable is None

    @property
    def state(self) -> State:
        if self._cause is not None:
            return "down"
        return "healthy" if self.offers and not self._unlisted else "connecting"

    @property
    def last_failure(self) -> tuple[UpstreamError, float] | None:
        """With its time. While the upstream is down, it is the cause of that."""
        return (self._cause, self._failed_at) if self._cause else self._last_failure

    @property
    def _cause(self) -> UpstreamError | None:
        silence = self._silence if self._context.clock.now() < self._silent_until else None
        return self.unreachable or next(filter(None, self._unlisted.values()), silence)

    async def settled(self) -> None:
        if not self._settled.is_set():
            await self._settled.wait()

    def suspect(self) -> None:
        self._suspected.set()

    def answered(self) -> None:
        if self._timeouts or self._silence:
            self._timeouts, self._silence = 0, None
            self._report(None)

    def failed(self, error: UpstreamError) -> None:
        self._last_failure = error, self._context.clock.now()
        self._timeouts += isinstance(error, TimedOut)
        if isinstance(error, TimedOut) and self._timeouts >= MAX_TIMEOUTS_IN_A_ROW:
            self._went_silent(Unavailable(f"has let its last {self._timeouts} calls time out").like(error), 0)

    def listed(self, era: Era, failure: UpstreamError | None) -> None:
        """The outcome of fetching the gateway's own list of its tools."""
        if failure is None:
            self._unlisted.pop(era, None)
        elif self._must_list(era):
            if self._unlisted.get(era) is None:
                self.suspect()
            self._unlisted[era] = failure
        else:
            return
        self._report(failure)

    def unavailable(self, listing: str = "tools") -> Unavailable:
        if cause := self._cause:
            return Unavailable(str(cause)).like(cause)
        error = Unavailable(f"has not listed its {listing} yet" if self.offers else "has not answered yet")
        self._context.dialer.explain(error)  # a child may be waiting for a person to sign in
        return error

    def _went_silent(self, error: UpstreamError, seconds: float) -> None:
        self._silence, self._silent_until = error, self._context.clock.now() + seconds + SILENCE_SECONDS
        self._report(error)

    def _report(self, failure: UpstreamError | None) -> None:
        if failure is not None:
            self._context.dialer.explain(failure)
            self._failed_at = self._context.clock.now()
            self._last_failure = failure, self._failed_at
        cause = self._cause
        if self.state != "connecting" and self._logged != (logged := str(cause) if cause else None):
            self._logged = logged
            self._log(cause)

    def _log(self, cause: UpstreamError | None) -> None:
        if cause is None:
            log.info("upstream is up", upstream=self._context.name, eras=tuple(self.offers))
        else:
            log.warning("upstream is down", upstream=self._context.name, reason=cause.explanation)

    def _stop_waiting(self) -> None:
        if not self._settled.is_set():
            self._settled.set()
            self.failed(self.unavailable())
            log.warning("upstream has not answered yet; going on without it", upstream=self._context.name)

    def _start_grace(self) -> Timer:
        seconds = PROCESS_GRACE_SECONDS if self._context.dialer.spawns else HTTP_GRACE_SECONDS
        return self._context.clock.call_later(seconds, self._stop_waiting)

    async def run(self) -> None:
        grace, failures = self._start_grace(), 0
        try:
            while True:
                self._suspected.clear()
                await self._check()
                failures = failures + 1 if self.unreachable or any(self._unlisted.values()) else 0
                self._settled.set()
                self._pool.end_unused()
                await self._pause(failures)
        finally:
            grace.cancel()
            self._settled.set()

    async def _pause(self, failures: int) -> None:
        clock = self._context.clock
        if failures and self._context.dialer.spawns:
            await clock.sleep(max(backoff(failures + 1), self._reopening_due()))
            return
        asked = self._cause.retry_after if self._cause else 0
        await clock.sleep(max(MIN_CHECK_GAP_SECONDS, asked))
        pause = min(backoff(failures), MAX_HTTP_BACKOFF_SECONDS) if failures else CHECK_SECONDS
        await clock.wait(self._suspected, pause)
        if not self._context.dialer.spawns and (due := self._reopening_due()):
            await clock.sleep(due)

    def _reopening_due(self) -> float:
        """Opening a process waits a little by itself."""
        due = max((self._probe_connection(era).retry_in for era in self.offers), default=0)
        return due if due > RESTART_WAIT_SECONDS or not self._context.dialer.spawns else 0

    async def _check(self) -> None:
        was_reachable, is_first = self.is_reachable, not self.offers
        try:
            await (self._confirm() if was_reachable else self._connect())
            found = [
                await each.look_for(self._probe_connection(era)) for era, each in self._undeclared.items()
            ]
        except UpstreamError as error:
            self.unreachable = error
            self._report(error)
            return
        self.unreachable = None
        self.offers = {era: self._offer(era) for era in self._undeclared}
        self._unlisted = {
            era: self._unlisted.get(era)
            for era in self.offers
            if self._must_list(era) and (is_first or era in self._unlisted)
        }
        if was_reachable and not any(found):
            self.checked.send()
        else:
            self._pool.end(lambda each: each.key.era not in self.offers and each.key.principal is None)
            self.came_up.send(self._settled.is_set())
        self._report(None)

    def _must_list(self, era: Era) -> bool:
        """A server that can tell callers apart may list only to people."""
        return era in self.offers and "tools" in self.offers[era].features and not self._context.per_principal

    def _offer(self, era: Era) -> Offer:
        offer = self._probe_connection(era).offer
        return replace(offer, features=offer.features | self._undeclared[era].features)

    async def _connect(self) -> None:
        if not self._context.dialer.spawns:
            for era in self.offers:
                self._probe_connection(era).drop(self.unavailable())
        eras = await detect(self._context, self._probe_connection)
        self._undeclared = {era: Undeclared() for era in eras}

    async def _confirm(self) -> None:
        dialer, now = self._context.dialer, self._context.clock.now()
        if is_due := now - self._probed_at >= CHECK_SECONDS:
            self._probed_at = now
        for connection in map(self._probe_connection, self.offers):
            if dialer.spawns:
                await connection.open()
                if is_due and not connection.is_busy:  # many a process does one thing at a time
                    connection.look_for_hang()
                continue
            try:
                async with asyncio.timeout(dialer.patience):
                    await connection.check()
            except TimeoutError:
                raise Unavailable("does not answer") from None
