"""Cancels the decisions that a change has made void, as soon as that change is known."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

import structlog

from gateway.approvals.decision import CANCELLABLE, Case, Stale
from gateway.approvals.store import Ledger, Revised
from gateway.store.table import index

log = structlog.get_logger()

# local: with no word from the server. tools: by its list too. fresh: asking it, and the store, anew.
Depth = Literal["local", "tools", "fresh"]
Check = Callable[[Case, Depth], Awaitable[None]]  # raises Stale


class Voiding:
    def __init__(self, ledger: Ledger, check: Check) -> None:
        self._ledger = ledger
        self._check = check

    async def checked(self, case: Case, depth: Depth = "tools") -> Case:
        """The case, cancelled if it is void."""
        try:
            if case.decision.status in CANCELLABLE:
                await self._check(case, depth)
        except Stale as stale:
            return await self.cancel(case, stale)
        return case

    async def cancel(self, case: Case, stale: Stale) -> Case:
        def revise(now: Case) -> Revised:
            return now.voided(stale) if now.decision.status in CANCELLABLE else now, ()

        case = await self._ledger.change(case.decision.id, revise) or case
        log.info("decision is void", decision_id=case.decision.id, reason=str(stale))
        return case

    async def sweep(self, depth: Depth) -> None:
        # In the order in which decisions move, so that none slips from an index ahead to one behind.
        for status in CANCELLABLE:
            async for case in self._ledger.cases.every(index(status)):
                await self.checked(case, depth)
                await asyncio.sleep(0)
