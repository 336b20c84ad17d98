"""Keeps a request waiting for a change to its decision."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from msgspec import Struct

from gateway.approvals.decision import Decision, DecisionRecord
from gateway.approvals.feed import DecisionFeed
from gateway.approvals.receipts import status_message
from gateway.approvals.store import DecisionStore
from gateway.base.clock import Clock
from gateway.pipeline.progress import Progress
from gateway.protocol.call import Call
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.store.contract import Put, Store, StoreError

_TABLE = "decision-waits"  # when the last `action__wait` for each was to end; infinite once one was given up
SKEW_SECONDS = 1.0  # between two processes' clocks


def needs_waiting(decision: Decision) -> bool:
    return decision.status in ("pending_approval", "running")


class Wait(Struct, frozen=True):
    """One request's wait for one decision."""

    decision_id: str
    seconds: float
    progress: Progress | None = None
    is_long: bool = False  # so its client may give up on it without a word


class Waiting:
    def __init__(self, decisions: DecisionStore, feed: DecisionFeed, store: Store, clock: Clock) -> None:
        self._decisions = decisions
        self._feed = feed
        self._store = store
        self._clock = clock

    @property
    def stopping(self) -> bool:
        return self._feed.stopping

    def collecting(self, decision_id: str) -> AbstractContextManager[object]:
        """Meanwhile its requester is not reminded of it."""
        return self._feed.watching(decision_id)

    async def as_long_as(
        self,
        goes_on: Callable[[Decision], bool],
        decision_id: str,
        deadline: float,
        progress: Progress | None,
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

    async def begin_wait(self, decision: Decision) -> float:
        """How long an `action__wait` may take. If the last one is not over yet, its client has given up
        on it, which many do without a word. That client's timeout is below `wait`, so it gets `hold`."""
        hold, now = self._decisions.settings.hold, self._clock.now()
        wait = self._decisions.settings.wait or hold
        if wait <= hold or not decision.is_open:
            return min(wait, hold)
        earlier = await self._store.get(_TABLE, decision.id)
        has_given_up = earlier is not None and now < float(earlier.value) - SKEW_SECONDS
        end, expires = math.inf if has_given_up else now + wait, now + self._decisions.settings.expire
        with suppress(StoreError):
            await self._store.commit([Put(_TABLE, decision.id, b"%f" % end, expires=expires)], durable=False)
        return hold if has_given_up else wait

    async def is_awaited(self, call: Call, wait: Wait) -> bool:
        """False if its client is known to have stopped waiting."""
        if wait.is_long:
            with suppress(StoreError):
                noted = await self._store.get(_TABLE, wait.decision_id)
                if noted is not None and math.isinf(float(noted.value)):
                    return False
        return call.is_awaited()
