"""Fills in what an earlier release did not store: where a call was to go, and who owns a trusted agent."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gateway.approvals.decision import CANCELLABLE, DecisionRecord
from gateway.approvals.store import DecisionStore, Revised
from gateway.approvals.trust import TrustStore
from gateway.auth.identities import Identities
from gateway.store.table import index


async def complete_records(
    decisions: DecisionStore,
    trust: TrustStore,
    identities: Identities,
    destination_of: Callable[[str], str | None],
) -> None:
    """`destination_of` takes a tool's name, and gives None for one that is no upstream's."""
    for status in CANCELLABLE:
        async for record in decisions.records.every(index(status)):
            if record.destination is None and (destination := destination_of(record.decision.tool)):
                await decisions.change(record.decision.id, partial(_bound, destination))
    async for count in trust.records.every("all"):
        if count.last is None:
            known, _ = await identities.records.get(count.principal)
            destination = count.destination or destination_of(count.tool)
            await trust.amend(
                count, replace(count, destination=destination, owner=known.owner if known else None)
            )


def _bound(destination: str, record: DecisionRecord) -> Revised:
    unbound = record.destination is None and record.decision.status in CANCELLABLE
    return replace(record, destination=destination) if unbound else record, ()
