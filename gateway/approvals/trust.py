"""Earned trust: after enough approvals in a row, a principal's like calls pass unheld."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gateway.approvals.decision import ANY_GROUP, DecisionRecord, TrustTerms
from gateway.base.clock import Clock
from gateway.policy.model import Rule
from gateway.protocol.fields import encode
from gateway.store.contract import Conflict, Delete, Put, Store, Write, time_rank
from gateway.store.table import Table

DECIDER = "trust"

_TABLE = "trust"


class Trust(Struct, frozen=True):
    id: str
    principal: str
    rule: str
    tool: str
    action: str | None
    approvals: int  # in a row
    after: int
    earned: bool
    approvers: tuple[str, ...]
    basis: str
    updated_at: datetime
    expires_at: datetime
    destination: str | None = None  # where the approved calls went; a count from an earlier release has none

    def is_for(self, terms: TrustTerms) -> bool:
        destinations = {self.destination, terms.destination} - {None}
        return self.basis == terms.basis and len(destinations) < 2


def terms_of(
    rule: Rule, principal: str, tool: str, action: str | None, definition: bytes, destination: str
) -> TrustTerms | None:
    if rule.earn_trust is None:
        return None
    name = hashlib.sha256(encode((principal, rule.name, tool, action))).hexdigest()[:32]
    basis = f"{rule.fingerprint}.{hashlib.sha256(definition).hexdigest()[:32]}"
    return TrustTerms(
        f"trust_{name}", basis, action, rule.earn_trust.after, float(rule.earn_trust.expire), destination
    )


def resetting(trust_id: str) -> Write:
    return Delete(_TABLE, trust_id)


class TrustStore:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.records = Table(store, _TABLE, Trust)
        self._store = store
        self._clock = clock

    async def is_earned(self, terms: TrustTerms) -> bool:
        trust, _ = await self.records.get(terms.id)
        if trust is None:
            return False
        if not trust.is_for(terms):  # and undoing that change must not revive it
            await self.reset(terms.id)
            return False
        if trust.destination is None:
            await self.bind(trust.id, terms.destination)
        return trust.earned

    async def bind(self, trust_id: str, destination: str | None) -> None:
        trust, version = await self.records.get(trust_id)
        if trust is not None and trust.destination is None:
            with suppress(Conflict):
                await self._store.commit([self._put(replace(trust, destination=destination), version)])

    async def reset(self, trust_id: str) -> None:
        await self._store.commit([resetting(trust_id)])

    async def observe(self, before: DecisionRecord | None, record: DecisionRecord) -> Sequence[Write]:
        if record.trust is None or before is None or before.decision.status != "pending_approval":
            return ()
        if record.decision.status in ("denied", "expired"):
            return [resetting(record.trust.id)]
        if record.decision.status != "approved":
            return ()
        return await self._counted(record, replace(record.trust, destination=record.destination))

    async def _counted(self, record: DecisionRecord, terms: TrustTerms) -> Sequence[Write]:
        earlier, version = await self.records.get(terms.id)
        count = 1 + (earlier.approvals if earlier and earlier.is_for(terms) else 0)
        decision = record.decision
        trust = Trust(
            id=terms.id,
            principal=decision.principal,
            rule=decision.rule,
            tool=decision.tool,
            action=terms.action,
            approvals=count,
            after=terms.after,
            earned=count >= terms.after,
            approvers=decision.approvers,
            basis=terms.basis,
            updated_at=self._clock.moment(),
            expires_at=self._clock.moment(terms.life),
            destination=terms.destination,
        )
        return [self._put(trust, version)]

    def _put(self, trust: Trust, version: str) -> Put:
        deciders = (f"approvers:{group}" for group in trust.approvers or [ANY_GROUP])
        names = ("all", f"principal:{trust.principal}", *deciders)
        indexes = dict.fromkeys(names, time_rank(trust.updated_at.timestamp()))
        return Put(self.records.name, trust.id, encode(trust), version, trust.expires_at.timestamp(), indexes)
