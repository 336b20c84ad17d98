"""Cancels the decisions that a change has made void, as soon as that change is known."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from gateway.approvals.decision import CANCELLABLE, Case, Stale
from gateway.approvals.ledger import Ledger, Revised
from gateway.store.table import index

log = structlog.get_logger()


class Voiding:
    def __init__(self, ledger: Ledger, check: Callable[[Case, bool], Awaitable[None]]) -> None:
        """`check` raises Stale. It is told whether to ask the store and the server again."""
        self._ledger = ledger
        self._check = check

    async def checked(self, case: Case, *, afresh: bool = False) -> Case:
        """The case, cancelled if it is void."""
        try:
            if case.decision.status in CANCELLABLE:
                await self._check(case, afresh)
        except Stale as stale:
            return await self.cancel(case, stale)
        return case

    async def cancel(self, case: Case, stale: Stale) -> Case:
        def revise(now: Case) -> Revised:
            return now.voided(stale) if now.decision.status in CANCELLABLE else now, ()

        case = await self._ledger.change(case.decision.id, revise) or case
        log.info("decision is void", decision_id=case.decision.id, reason=str(stale))
        return case

    async def sweep(self) -> None:
        # In the order in which decisions move, so that none slips from an index ahead to one behind.
        for status in CANCELLABLE:
            async for case in self._ledger.cases.every(index(status)):
                await self.checked(case)
                await asyncio.sleep(0)
