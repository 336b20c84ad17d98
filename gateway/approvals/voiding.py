"""Cancels the decisions that a change has made void, as soon as that change is known."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

import structlog

from gateway.approvals.decision import CANCELLABLE, DecisionRecord, Stale
from gateway.approvals.store import DecisionStore, Revised
from gateway.store.table import index

log = structlog.get_logger()

# local: with no word from the server. tools: by its list too. fresh: asking it, and the store, anew.
Depth = Literal["local", "tools", "fresh"]
Check = Callable[[DecisionRecord, Depth], Awaitable[None]]  # raises Stale


class Voiding:
    def __init__(self, decisions: DecisionStore, check: Check) -> None:
        self._decisions = decisions
        self._check = check

    async def checked(self, record: DecisionRecord, depth: Depth = "tools") -> DecisionRecord:
        """The record, cancelled if it is void."""
        try:
            if record.decision.status in CANCELLABLE:
                await self._check(record, depth)
        except Stale as stale:
            return await self.cancel(record, stale)
        return record

    async def cancel(self, record: DecisionRecord, stale: Stale) -> DecisionRecord:
        """Not if its run has begun since `record` was read: its own cost may be what made it seem void."""

        def revise(now: DecisionRecord) -> Revised:
            has_begun = record.run is None and now.run is not None
            return now.voided(stale) if now.decision.status in CANCELLABLE and not has_begun else now, ()

        record = await self._decisions.change(record.decision.id, revise) or record
        if record.decision.status == "cancelled":
            log.info("decision is void", decision_id=record.decision.id, reason=str(stale))
        return record

    async def sweep(self, depth: Depth) -> None:
        # In the order in which decisions move, so that none slips from an index ahead to one behind.
        for status in CANCELLABLE:
            async for record in self._decisions.records.every(index(status)):
                await self.checked(record, depth)
                await asyncio.sleep(0)
