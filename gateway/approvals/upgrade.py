"""Binds the decisions and trust that were stored without a destination to their upstreams' present ones."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gateway.approvals.decision import CANCELLABLE, Case
from gateway.approvals.store import Ledger, Revised
from gateway.approvals.trust import TrustBook
from gateway.store.table import index


async def bind_destinations(
    ledger: Ledger, trust: TrustBook, destination_of: Callable[[str], str | None]
) -> None:
    """`destination_of` takes a tool's name, and gives None for one that is no upstream's."""
    for status in CANCELLABLE:
        async for case in ledger.cases.every(index(status)):
            if case.destination is None and (destination := destination_of(case.decision.tool)):
                await ledger.change(case.decision.id, partial(_bound, destination))
    async for record in trust.records.every("all"):
        if record.destination is None and (destination := destination_of(record.tool)):
            await trust.bind(record.id, destination)


def _bound(destination: str, case: Case) -> Revised:
    unbound = case.destination is None and case.decision.status in CANCELLABLE
    return replace(case, destination=destination) if unbound else case, ()
