"""A held call, every way in which its status can change, and who may decide it. There is no I/O here."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.activity.events import Event, Outcome, Shadow
from gateway.approvals.deciders import Deciders
from gateway.base.principal import Principal
from gateway.policy.budgets import Quote
from gateway.policy.labels import Label
from gateway.policy.plan import Subject
from gateway.protocol.call import Result
from gateway.protocol.fields import Fields
from gateway.protocol.messages import ErrorBody
from gateway.protocol.tools import Hints

Status = Literal[
    "pending_approval",
    "approved",
    "running",
    "awaiting_input",
    "completed",
    "failed",
    "outcome_unknown",
    "denied",
    "expired",
    "cancelled",
]
Transition = Literal[
    "approve", "deny", "start", "abort", "ask", "resume", "complete", "fail", "lose", "expire", "cancel"
]

# One that seems to be waiting is lost if the store has lost writes, since it may have gone further.
_WHILE_WAITING: dict[Transition, Status] = {
    "expire": "expired",
    "cancel": "cancelled",
    "lose": "outcome_unknown",
}
# Only "start" sends the call. "abort" leads back to "approved", if the call certainly did not run.
TRANSITIONS: dict[Status, dict[Transition, Status]] = {
    "pending_approval": {"approve": "approved", "deny": "denied", **_WHILE_WAITING},
    "approved": {"start": "running", **_WHILE_WAITING},
    "running": {
        "abort": "approved",
        "ask": "awaiting_input",
        "complete": "completed",
        "fail": "failed",
        "lose": "outcome_unknown",
    },
    "awaiting_input": {"resume": "running", **_WHILE_WAITING},
}
CANCELLABLE = tuple(status for status, transitions in TRANSITIONS.items() if "cancel" in transitions)
RAN: tuple[Status, ...] = ("completed", "failed", "outcome_unknown")  # or may have
NEVER_COLLECTED = "It was approved, but its requester did not collect it in time"
ID_PREFIX = "dec_"
ANY_GROUP = ""  # stands in an index for the groups of a rule that names none


class IllegalTransition(Exception):
    def __init__(self, decision: "Decision") -> None:
        because = f" ({decision.note})" if decision.status == "cancelled" and decision.note else ""
        super().__init__(f"The decision is already {decision.status.replace('_', ' ')}{because}")


class Stale(Exception):
    """Something that the decision rests on has changed, so it is void."""

    def __init__(self, reason: str, *, denied: bool = False) -> None:
        super().__init__(reason)
        self.denied = denied  # it is policy's doing, or looks so


class Vote(Struct, frozen=True):
    by: str
    verdict: Literal["approve", "deny"]
    reason: str | None
    time: datetime


class Decision(Struct, frozen=True, kw_only=True):
    id: str
    status: Status = "pending_approval"
    principal: str
    owner: str | None
    upstream: str
    tool: str  # `<upstream>__<original name>`
    description: str | None = None  # the tool's own
    arguments: Raw
    handler_id: str | None = None  # who would carry out a proposed action
    rule: str
    reason: str | None = None  # the rule's
    unevaluated: str | None = None
    approvers: tuple[str, ...] = ()
    quorum: int = 1
    owner_may_approve: bool = True
    confirmer: str | None = None  # under `confirm`: the agent's person, who alone decides, and needs no role
    each_of: tuple[Deciders, ...] = ()  # if different people have to agree
    labels: tuple[Label, ...] = ()  # its requester's, when it was held
    budgets: tuple[Quote, ...] = ()  # an approval lets it exceed those that it was `over` when it was held
    votes: tuple[Vote, ...] = ()
    decided_by: str | None = None
    note: str | None = None  # why it ended as it did, or why it has not run although it was collected
    trust_id: str | None = None  # the count towards earned trust that it bears on
    trust_after: int | None = None  # the approvals in a row that earn that
    trust_when: str | None = None  # the condition on the calls that it then lets pass
    trust_would_cover: bool | None = None  # whether this call is one of those
    review_url: str
    created_at: datetime
    expires_at: datetime
    # Of the event of its run. A call that is "completed" has an answer, which may be the tool's error.
    event_id: str | None = None
    outcome: Outcome | None = None
    error: str | None = None
    trigger_id: str | None = None  # the delivery of a proposed action

    @property
    def has_failed(self) -> bool:
        return self.status == "failed" or self.outcome == "tool_error"

    @property
    def is_open(self) -> bool:
        return self.status in TRANSITIONS

    @property
    def deciders(self) -> tuple[Deciders, ...]:
        approvals = len({vote.by for vote in self.votes if vote.verdict == "approve"})
        return self.each_of or (
            Deciders(self.approvers, self.quorum, self.owner_may_approve, self.confirmer, approvals),
        )

    @property
    def awaits_confirmation(self) -> bool:
        is_pending = self.status == "pending_approval"
        return is_pending and any(each.confirmer and not each.approvals for each in self.deciders)

    @property
    def is_uncollected(self) -> bool:
        return self.status == "approved" and self.note is None

    @property
    def was_never_collected(self) -> bool:
        return self.status == "expired" and self.note == NEVER_COLLECTED

    @property
    def approvals_missing(self) -> int:
        """At least."""
        return max(0, *(each.quorum - each.approvals for each in self.deciders))

    def objection_to(self, decider: Principal) -> str | None:
        objections = [each.objection_to(decider, self.principal, self.owner) for each in self.deciders]
        return objections[-1] if all(objections) else None

    def is_announced_to(self, viewer: Principal) -> bool:
        return viewer.is_admin or viewer.id == self.principal or self.objection_to(viewer) is None

    def is_visible_to(self, viewer: Principal) -> bool:
        return viewer.oversees or viewer.id == self.owner or self.is_announced_to(viewer)


class TrustTerms(Struct, frozen=True):
    id: str
    basis: str  # changes with the rule and with the tool's definition
    action: str | None
    after: int
    life: float
    destination: str | None = None  # see DecisionRecord


class Basis(Struct, frozen=True):
    """What the call's tool was when it was held."""

    definition: str | None  # a digest of the tool's, if it is listed
    hints: Hints
    # The requester's, since a server may define its tools differently for another caller.
    version: str
    capabilities: Raw
    session: str | None
    own_list: bool  # the tool was listed by the requester's own session or process
    guards: tuple[str, ...] = ()  # fingerprints of those that its arguments have passed


class Run(Struct, frozen=True):
    """Where the call runs, and the caller that it started as. Every later round goes as that one
    too: another might reach another session, which would take the answers for a new call."""

    node: str
    version: str
    capabilities: Raw
    session: str | None
    round: int = 0
    attempt: str = ""  # tells this round from another try at it
    # While it awaits input:
    ticket: str | None = None  # the single-use requestState that the requester has
    state: str | None = None  # the upstream's, which the requester never sees
    questions: Fields = {}
    answers: Fields = {}


class DecisionRecord(Struct, frozen=True):
    """A decision with what only the gateway needs to know of it."""

    decision: Decision
    requester: Principal  # with the credential that asked for it, or that last set it running
    binding: str  # a digest of principal, tool and arguments
    trust: TrustTerms | None = None
    run: Run | None = None
    sent_at: float | None = None  # when its result first went to the requester
    # One from an earlier release lacks these two.
    destination: str | None = None  # a fingerprint of the upstream's settings, or of the handler's address
    basis: Basis | None = None
    denied: bool = False  # see Stale
    epoch: str = ""  # the store's, when it was held
    result_bytes: int = 0
    held_by: tuple[str, ...] = ()  # the names of the rules and budgets, if there were several
    action: str | None = None  # that it proposes
    shadow: tuple[Shadow, ...] = ()  # for its later events
    # In Slack, of the rules that want an approver. None is the default one.
    channels: tuple[str | None, ...] = ()
    may_be_unheard: bool = False  # its result was sent, but perhaps after its client had given up
    ended_at: float | None = None  # of its last round
    mentioned: Status | None = None  # the status in which its requester was last reminded of it

    @property
    def needs_mention(self) -> bool:
        """A proposal is carried out without its requester."""
        held = self.decision
        is_unheard = self.sent_at is None or self.may_be_unheard
        has_news = held.status == "approved" or (
            held.status in RAN and is_unheard and held.handler_id is None
        )
        return has_news and self.mentioned != held.status

    @property
    def subject(self) -> Subject:
        held, basis = self.decision, self.basis
        if basis is None:
            return Subject("tools", held.tool, held.upstream, listed=False)
        return Subject("tools", held.tool, held.upstream, basis.hints, basis.definition is not None)

    def after(self, transition: Transition, **changes: Any) -> "DecisionRecord":
        status = TRANSITIONS.get(self.decision.status, {}).get(transition)
        if status is None:
            raise IllegalTransition(self.decision)
        return replace(self, decision=replace(self.decision, status=status, **changes))

    def expired(self) -> "DecisionRecord":
        return self.after(
            "expire", note=NEVER_COLLECTED if self.decision.is_uncollected else self.decision.note
        )

    def not_run(self, code: str, *, is_told: bool = False) -> "DecisionRecord":
        """After an attempt that was refused with that outcome code."""
        noted = replace(self.decision, note=f"Its requester came for it, but it could not run ({code})")
        revised = replace(self, decision=noted, mentioned="approved" if is_told else self.mentioned)
        return revised if self.decision.status == "approved" and revised != self else self

    def with_event(self, event: Event | None) -> "DecisionRecord":
        assert event is not None
        decision = replace(self.decision, event_id=event.id, outcome=event.outcome, error=event.error)
        return replace(self, decision=decision)

    def voided(self, stale: Stale) -> "DecisionRecord":
        return replace(self.after("cancel", note=str(stale)), denied=stale.denied)

    def after_vote(self, voter: Principal, vote: Vote, expires_at: datetime) -> "DecisionRecord":
        """One denial settles it. `expires_at` is its new end, if this vote approves it."""
        held, votes = self.decision, (*self.decision.votes, vote)
        if vote.verdict == "deny":
            return self.after("deny", votes=votes, decided_by=vote.by, note=vote.reason)
        each_of = tuple(each.with_vote(voter, held.principal, held.owner) for each in held.each_of)
        counted = replace(self, decision=replace(held, votes=votes, each_of=each_of))
        people = ", ".join(dict.fromkeys(each.by for each in votes))
        approved = counted.after(
            "approve", decided_by=people, expires_at=expires_at
        )  # raises if it is settled
        return counted if counted.decision.approvals_missing else approved


class StoredResult(Struct, frozen=True, omit_defaults=True):
    """What the upstream answered. With neither, the call did not reach it."""

    result: Result | None = None
    error: ErrorBody | None = None
    guards: tuple[str, ...] = ()  # fingerprints of those that it has passed


def deciding_groups(viewer: Principal) -> list[str]:
    return [ANY_GROUP, *viewer.groups] if "approver" in viewer.roles else []
