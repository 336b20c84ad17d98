"""Earned trust: after enough approvals in a row, a principal's like calls pass unheld."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Self

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.approvals.decision import ANY_GROUP, Basis, DecisionRecord, TrustTerms
from gateway.audit.log import ITSELF, AuditLog
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.policy.labels import names_of
from gateway.policy.model import Rule
from gateway.protocol.fields import encode
from gateway.store.contract import Conflict, Delete, Put, Store, Write, time_rank
from gateway.store.table import Table

DECIDER = "trust"

MAX_LABEL_SETS = 32
_TABLE = "trust"


class LabelledApprovals(Struct, frozen=True):
    labels: tuple[str, ...]
    approvals: int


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
    owner: str | None = None  # of the principal, if that is an agent
    void: str | None = None  # why its approvals no longer count
    when: str | None = None  # the rule's condition on the calls that it lets pass
    under_labels: tuple[LabelledApprovals, ...] = ()  # those of its approvals whose requester had any
    confirmer: str | None = None  # whose confirmations they were, under a `confirm` rule. They may reset it

    def covers(self, labels: Collection[str]) -> bool:
        return self.earned and self.approvals_under(labels) >= self.after

    def approvals_under(self, labels: Collection[str]) -> int:
        """An approval counts only for calls that have no label which it lacked."""
        alike = (each.approvals for each in self.under_labels if set(each.labels).issuperset(labels))
        return sum(alike) if labels else self.approvals

    def is_for(self, terms: TrustTerms) -> bool:
        return self.void is None and self.basis == terms.basis and self.goes_to(terms.destination)

    def goes_to(self, destination: str | None) -> bool:
        return len({self.destination, destination} - {None}) < 2

    def voided(self, reason: str) -> Self:
        return replace(self, approvals=0, earned=False, void=reason, under_labels=())


class LastApproved(Struct, frozen=True):
    """What it takes to look at the tool again as its requester would."""

    requester: Principal
    basis: Basis | None
    handler_id: str | None
    epoch: str


class TrustRecord(Trust, frozen=True):
    last: LastApproved | None = None  # one from an earlier release has none


def basis_of(
    rule: Rule, requester: Principal, definition: Raw | None, handler_id: str | None, epoch: str
) -> str:
    """It has the store's epoch, since a denial that reset the trust may be among writes that were lost."""
    defined = bytes(definition or b"") + (handler_id or "").encode() + epoch.encode()
    if requester.personal and rule.owner_may_approve:  # the rule's fingerprint does not tell this from unset
        defined += b"by its own person"
    return f"{rule.fingerprint}.{hashlib.sha256(defined).hexdigest()[:32]}"


def terms_of(
    rule: Rule, principal: str, tool: str, action: str | None, basis: str, destination: str
) -> TrustTerms | None:
    if rule.earn_trust is None:
        return None
    return TrustTerms(
        _id_of(principal, rule.name, tool, action),
        basis,
        action,
        rule.earn_trust.after,
        float(rule.earn_trust.expire),
        destination,
    )


def _id_of(principal: str, rule: str, tool: str, action: str | None) -> str:
    return f"trust_{hashlib.sha256(encode((principal, rule, tool, action))).hexdigest()[:32]}"


def _with_one_more(
    counts: tuple[LabelledApprovals, ...], labels: tuple[str, ...]
) -> tuple[LabelledApprovals, ...]:
    if not labels:
        return counts
    alike = sum(each.approvals for each in counts if each.labels == labels)
    others = [each for each in counts if each.labels != labels]
    return LabelledApprovals(labels, alike + 1), *others[: MAX_LABEL_SETS - 1]


class TrustStore:
    def __init__(self, audit: AuditLog, store: Store, clock: Clock) -> None:
        self.records = Table(store, _TABLE, TrustRecord)
        self._audit = audit
        self._store = store
        self._clock = clock

    async def is_earned(self, terms: TrustTerms, labels: Collection[str]) -> bool:
        trust, _ = await self.records.get(terms.id)
        if trust is None:
            return False
        if not trust.is_for(terms):  # and undoing that change must not revive it
            await self.reset(trust, ITSELF, trust.void or "its rule, tool or server has changed")
            return False
        if trust.destination is None:
            await self.amend(trust, replace(trust, destination=terms.destination))
        return trust.covers(labels)

    async def amend(self, seen: TrustRecord, amended: TrustRecord) -> None:
        """Unless it has changed since it was seen."""
        trust, version = await self.records.get(seen.id)
        if trust == seen != amended:
            noted = (
                [self._audited(ITSELF, "trust.voided", amended, reason=amended.void)] if amended.void else []
            )
            with suppress(Conflict):
                await self._store.commit([self._put(amended, version), *noted])

    async def reset(self, trust: Trust, by: str, reason: str) -> None:
        await self._store.commit(self._resetting(trust, by, reason))

    async def resetting(self, trust_id: str, by: str, reason: str) -> list[Write]:
        """For the commit of its cause. It also undoes a count that is begun meanwhile."""
        trust, _ = await self.records.get(trust_id)
        return self._resetting(trust, by, reason) if trust else [Delete(_TABLE, trust_id)]

    async def observe(self, before: DecisionRecord | None, record: DecisionRecord) -> Sequence[Write]:
        if before is None or before.decision.status != "pending_approval":
            return ()
        if (held := record.decision).status in ("denied", "expired"):
            ids = [record.trust.id] if record.trust else []
            ids += [_id_of(held.principal, rule, held.tool, record.action) for rule in set(record.held_by)]
            by, reason = held.decided_by or ITSELF, f"{held.id} was {held.status}"
            return [write for each in ids for write in await self.resetting(each, by, reason)]
        if record.trust is None or held.status != "approved":
            return ()
        return await self._counted(record, replace(record.trust, destination=record.destination))

    async def _counted(self, record: DecisionRecord, terms: TrustTerms) -> Sequence[Write]:
        earlier, version = await self.records.get(terms.id)
        earlier = earlier if earlier and earlier.is_for(terms) else None
        count, decision = 1 + (earlier.approvals if earlier else 0), record.decision
        trust = TrustRecord(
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
            owner=decision.owner,
            under_labels=_with_one_more(earlier.under_labels if earlier else (), names_of(decision.labels)),
            last=LastApproved(record.requester, record.basis, decision.handler_id, record.epoch),
        )
        action = "trust.earned" if count == terms.after else "trust.counted"
        noted = self._audited(decision.votes[-1].by, action, trust, approvals=count, decision_id=decision.id)
        return [self._put(trust, version), noted]

    def _resetting(self, trust: Trust, by: str, reason: str) -> list[Write]:
        return [Delete(_TABLE, trust.id), self._audited(by, "trust.reset", trust, reason=reason)]

    def _audited(self, by: str, action: str, trust: Trust, **details: object) -> Put:
        about = {"principal": trust.principal, "rule": trust.rule, "tool": trust.tool}
        return self._audit.record(by, action, trust.id, **about, **details)

    def _put(self, trust: TrustRecord, version: str) -> Put:
        deciders = (f"approvers:{group}" for group in trust.approvers or [ANY_GROUP])
        names = ("all", *(f"principal:{name}" for name in (trust.principal, trust.owner) if name), *deciders)
        indexes = dict.fromkeys(names, time_rank(trust.updated_at.timestamp()))
        return Put(self.records.name, trust.id, encode(trust), version, trust.expires_at.timestamp(), indexes)
