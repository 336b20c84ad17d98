"""`/v1/decisions` and `/v1/trust`."""

from typing import Annotated, Literal

import structlog
from msgspec import Meta, Struct

from gateway.api.routes import ApiError, Listed, PageQuery, Route, listed, not_found
from gateway.approvals.decision import Case, Decision, IllegalStep, Status, Vote
from gateway.approvals.store import Ledger, Revised
from gateway.approvals.trust import Trust, TrustBook
from gateway.approvals.voiding import Voiding
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.policy.rulebook import InForce
from gateway.store.table import index

log = structlog.get_logger()


class DecisionQuery(PageQuery):
    status: Status | None = None


class Reason(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=2000)] | None = None


def approval_routes(
    ledger: Ledger, voiding: Voiding, trust: TrustBook, policy: InForce, clock: Clock
) -> list[Route]:
    async def list_decisions(caller: Principal, query: DecisionQuery) -> Listed[Decision]:
        """Held calls: the caller's own, and those that it may decide. An admin sees all."""
        name = index(query.status, None if caller.roles else caller.id)
        cases, position = await ledger.cases.newest(
            name, query.limit, query.position(), lambda case: case.decision.is_visible_to(caller)
        )
        current = [
            await ledger.get(case.decision.id) or case if ledger.has_lapsed(case) else case for case in cases
        ]
        return listed(
            [case.decision for case in current if query.status in (None, case.decision.status)], position
        )

    async def get_decision(caller: Principal, id: str) -> Decision:
        """One held call, with its complete arguments."""
        case = await ledger.get(id)
        if case is None or not case.decision.is_visible_to(caller):
            raise not_found("decision")
        return (await voiding.checked(case)).decision

    async def decide(
        caller: Principal, decision_id: str, verdict: Literal["approve", "deny"], body: Reason
    ) -> Decision:
        def vote(case: Case) -> Revised:
            if objection := case.decision.objection_to(caller):
                raise ApiError(403, "forbidden", objection)
            cast = Vote(caller.id, verdict, (body.reason or "").strip() or None, clock.moment())
            voted = case.after_vote(cast, clock.moment(ledger.settings.expire))
            if verdict == "approve" and any(earlier.by == caller.id for earlier in case.decision.votes):
                raise ApiError(409, "already_voted", "You have approved this; it needs someone else too")
            return voted, ()

        if (case := await ledger.get(decision_id)) and case.decision.objection_to(caller) is None:
            await voiding.checked(case, "fresh" if verdict == "approve" else "local")
        try:
            case = await ledger.change(decision_id, vote)
        except IllegalStep as error:
            raise ApiError(409, "already_settled", str(error)) from None
        if case is None:
            raise not_found("decision")
        log.info(
            "vote cast", decision_id=decision_id, verdict=verdict, by=caller.id, status=case.decision.status
        )
        return case.decision

    async def approve(caller: Principal, id: str, body: Reason) -> Decision:
        """Vote to let a held call run."""
        return await decide(caller, id, "approve", body)

    async def deny(caller: Principal, id: str, body: Reason) -> Decision:
        """Deny a held call. Its requester is told the reason."""
        return await decide(caller, id, "deny", body)

    def may_see(caller: Principal, record: Trust) -> bool:
        decides = "approver" in caller.roles and (
            not record.approvers or set(record.approvers) & set(caller.groups)
        )
        current = any(
            rule.name == record.rule and record.basis.startswith(rule.fingerprint)
            for rule in policy.rulebook.rules
        )
        return current and (caller.is_admin or caller.id == record.principal or bool(decides))

    async def list_trust(caller: Principal, query: PageQuery) -> Listed[Trust]:
        """Counts of approvals in a row, and whether they have earned trust."""
        name = "all" if caller.roles else f"principal:{caller.id}"
        return listed(
            *await trust.records.newest(
                name, query.limit, query.position(), lambda found: may_see(caller, found)
            )
        )

    async def get_trust(caller: Principal, id: str) -> Trust:
        """One such count."""
        record, _ = await trust.records.get(id)
        if record is None or not may_see(caller, record):
            raise not_found("trust")
        return record

    async def reset_trust(caller: Principal, id: str) -> None:
        """Return a count to zero."""
        record = await get_trust(caller, id)
        await trust.reset(id)
        log.info("trust reset", principal=record.principal, tool=record.tool, by=caller.id)

    return [
        Route("GET", "/v1/decisions", list_decisions),
        Route("GET", "/v1/decisions/{id}", get_decision),
        Route("POST", "/v1/decisions/{id}/approve", approve),
        Route("POST", "/v1/decisions/{id}/deny", deny),
        Route("GET", "/v1/trust", list_trust),
        Route("GET", "/v1/trust/{id}", get_trust),
        Route("DELETE", "/v1/trust/{id}", reset_trust, admin_only=True),
    ]
