"""A person's vote on a held call, wherever it is cast."""

from typing import Literal

import structlog

from gateway.approvals.decision import Decision, DecisionRecord, IllegalTransition, Vote
from gateway.approvals.proposals import Proposals
from gateway.approvals.store import DecisionStore, Revised
from gateway.approvals.voiding import Voiding
from gateway.audit.log import AuditLog
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, WrongState, not_found
from gateway.base.principal import Principal

log = structlog.get_logger()

MAX_REASON = 2000


class Voting:
    def __init__(
        self, decisions: DecisionStore, voiding: Voiding, proposals: Proposals, audit: AuditLog, clock: Clock
    ) -> None:
        self._decisions = decisions
        self._voiding = voiding
        self._proposals = proposals
        self._audit = audit
        self._clock = clock

    async def vote(
        self,
        voter: Principal,
        decision_id: str,
        verdict: Literal["approve", "deny"],
        reason: str | None,
        via: str | None = None,
    ) -> Decision:
        """`via` names where it was cast, if not through a route."""

        def count(record: DecisionRecord) -> Revised:
            if objection := record.decision.objection_to(voter):
                raise Forbidden(objection)
            cast = Vote(voter.id, verdict, (reason or "").strip() or None, self._clock.moment())
            voted = record.after_vote(voter, cast, self._clock.moment(self._decisions.settings.expire))
            if verdict == "approve" and any(earlier.by == voter.id for earlier in record.decision.votes):
                raise WrongState("already_voted", "You have approved this; it needs someone else too")
            held = voted.decision
            details = {
                "verdict": verdict,
                "reason": cast.reason,
                "principal": held.principal,
                "tool": held.tool,
            } | ({"via": via} if via else {})
            return voted, [self._audit.record(voter.id, "vote.cast", held.id, **details, status=held.status)]

        if (record := await self._decisions.get(decision_id)) and record.decision.objection_to(voter) is None:
            await self._voiding.checked(record, "fresh" if verdict == "approve" else "local")
        try:
            record = await self._decisions.change(decision_id, count, self._proposals.conclude)
        except IllegalTransition as error:
            raise WrongState("already_settled", str(error)) from None
        if record is None:
            raise not_found("decision")
        log.info(
            "vote cast", decision_id=decision_id, verdict=verdict, by=voter.id, status=record.decision.status
        )
        return record.decision
