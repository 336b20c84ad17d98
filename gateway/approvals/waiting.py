"""Keeps a request waiting for a change to its decision."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress

from msgspec import Struct
from msgspec.structs import replace

from gateway.approvals.decision import Decision, DecisionRecord
from gateway.approvals.feed import DecisionFeed
from gateway.approvals.receipts import status_message
from gateway.approvals.store import DecisionStore
from gateway.base.clock import Clock
from gateway.pipeline.progress import ProgressReporter
from gateway.protocol.call import Call
from gateway.protocol.errors import INVALID_PARAMS, Refusal, RpcError
from gateway.settings.model import SHORTEST_TIMEOUT
from gateway.store.contract import Conflict, Delete, Put, Store, StoreError

_TABLE = "decision-waits"  # for each decision: that a long wait is under way, or that one was given up
_UNDER_WAY, _GIVEN_UP = b"under way", b"given up"


def needs_waiting(decision: Decision) -> bool:
    return decision.status in ("pending_approval", "running")


class Wait(Struct, frozen=True):
    """One request's wait for one decision."""

    decision_id: str
    seconds: float
    progress: ProgressReporter | None = None
    version: str | None = None  # of its record, if it is longer than `hold`
    began: float = 0


class Waiting:
    def __init__(self, decisions: DecisionStore, feed: DecisionFeed, store: Store, clock: Clock) -> None:
        self._decisions = decisions
        self._feed = feed
        self._store = store
        self._clock = clock

    @property
    def stopping(self) -> bool:
        return self._feed.stopping

    @asynccontextmanager
    async def begin(
        self, decision: Decision, seconds: float, progress: ProgressReporter
    ) -> AsyncIterator[Wait]:
        """Meanwhile its requester is not reminded of the decision."""
        with self._feed.watching(decision.id):
            wait = await self._noted(decision, Wait(decision.id, seconds, progress, began=self._clock.now()))
            try:
                yield wait
            except Refusal:
                await self._end(wait)
                raise
            await self._end(wait)

    async def as_long_as(
        self,
        goes_on: Callable[[Decision], bool],
        decision_id: str,
        deadline: float,
        progress: ProgressReporter | None,
    ) -> DecisionRecord:
        with self._feed.watching(decision_id) as woken:
            while True:
                woken.clear()
                if (record := await self._decisions.get(decision_id)) is None:
                    raise RpcError(INVALID_PARAMS, "The decision is no longer kept")
                left = deadline - self._clock.now()
                if not goes_on(record.decision) or left <= 0 or self.stopping:
                    return record
                with progress.reporting(status_message(record.decision)) if progress else nullcontext():
                    await self._clock.wait(woken, left)

    async def is_awaited(self, call: Call, wait: Wait) -> bool:
        """False if its client is known to have stopped waiting."""
        noted = await self._store.get(_TABLE, wait.decision_id) if wait.version else None
        return call.is_awaited() and (noted is None or noted.version == wait.version)

    def may_be_unheard(self, call: Call, wait: Wait) -> bool:
        """A modern client hangs up when it gives up, and one that wants progress is taken to be patient."""
        may_leave_silently = call.ask is not None and "progressToken" not in call.meta
        return may_leave_silently and bool(wait.version) and self._clock.now() > wait.began + SHORTEST_TIMEOUT

    async def _noted(self, decision: Decision, wait: Wait) -> Wait:
        """If a long wait is still under way, its client has given up on it, which many do without a word.
        That client's timeout is short, so from then on it gets no more than `hold`."""
        settings, now = self._decisions.settings, self._clock.now()
        if not decision.is_open:
            return wait
        if await self._store.get(_TABLE, decision.id) is not None:
            await self._write(Put(_TABLE, decision.id, _GIVEN_UP, expires=now + settings.expire))
            return replace(wait, seconds=min(wait.seconds, settings.hold))
        if wait.seconds <= settings.hold:
            return wait
        await self._write(put := Put(_TABLE, decision.id, _UNDER_WAY, expires=now + wait.seconds))
        return replace(wait, version=put.version)

    async def _end(self, wait: Wait) -> None:
        if wait.version is not None:
            await self._write(Delete(_TABLE, wait.decision_id, wait.version))

    async def _write(self, write: Put | Delete) -> None:
        with suppress(Conflict, StoreError):  # it only makes waits shorter
            await self._store.commit([write], durable=False)
