"""`/v1/decisions` and `/v1/trust`."""

from typing import Annotated

import structlog
from msgspec import Meta, Struct

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import Route
from gateway.approvals.decision import Decision, Status, deciding_groups
from gateway.approvals.store import DecisionStore, for_approvers
from gateway.approvals.trust import Trust, TrustStore
from gateway.approvals.voiding import Voiding
from gateway.approvals.voting import Voting
from gateway.base.errors import not_found
from gateway.base.principal import Principal
from gateway.policy.current import CurrentPolicy
from gateway.store.table import index

log = structlog.get_logger()


class DecisionQuery(PageQuery):
    status: Status | None = None


class Reason(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=2000)] | None = None


def approval_routes(
    decisions: DecisionStore, voiding: Voiding, voting: Voting, trust: TrustStore, policy: CurrentPolicy
) -> list[Route]:
    async def list_decisions(caller: Principal, query: DecisionQuery) -> Listed[Decision]:
        """Held calls: the caller's own, and those that it may decide. An admin sees all."""
        own = [index(query.status, caller.id), *for_approvers(query.status, deciding_groups(caller))]
        records, position = await decisions.records.newest(
            index(query.status) if caller.is_admin else own,
            query.limit,
            query.position(),
            lambda record: record.decision.is_visible_to(caller),
        )
        current = [
            await decisions.get(record.decision.id) or record if decisions.has_lapsed(record) else record
            for record in records
        ]
        return listed(
            [record.decision for record in current if query.status in (None, record.decision.status)],
            position,
        )

    async def get_decision(caller: Principal, id: str) -> Decision:
        """One held call, with its complete arguments."""
        record = await decisions.get(id)
        if record is None or not record.decision.is_visible_to(caller):
            raise not_found("decision")
        return (await voiding.checked(record)).decision

    async def approve(caller: Principal, id: str, body: Reason) -> Decision:
        """Vote to let a held call run."""
        return await voting.vote(caller, id, "approve", body.reason)

    async def deny(caller: Principal, id: str, body: Reason) -> Decision:
        """Deny a held call. Its requester is told the reason."""
        return await voting.vote(caller, id, "deny", body.reason)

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
        own = [f"principal:{caller.id}", *(f"approvers:{group}" for group in deciding_groups(caller))]
        return listed(
            *await trust.records.newest(
                "all" if caller.is_admin else own,
                query.limit,
                query.position(),
                lambda found: may_see(caller, found),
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
