"""`/v1/decisions` and `/v1/trust`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

import structlog
from msgspec import Meta, Struct
from msgspec.structs import replace

from gateway.activity.events import Event
from gateway.activity.listing import FindEvent
from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import Route
from gateway.approvals.decision import Decision, DecisionRecord, Status, deciding_groups
from gateway.approvals.proposals import Delivery, FindDelivery
from gateway.approvals.store import DecisionStore, State, for_approvers, for_owner
from gateway.approvals.trust import Trust, TrustRecord, TrustStore
from gateway.approvals.trust_checks import TrustChecks
from gateway.approvals.voiding import Voiding
from gateway.approvals.voting import MAX_REASON, Voting
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, NotFound, not_found
from gateway.base.principal import Principal
from gateway.policy.budgets import Quote
from gateway.store.table import index

log = structlog.get_logger()


class DecisionQuery(PageQuery):
    status: list[Status] = []
    failed: Annotated[bool | None, Meta(description="Whether it ran, and its answer was an error.")] = None

    def admits(self, decision: Decision) -> bool:
        has_status = not self.status or decision.status in self.status
        return has_status and self.failed in (None, decision.has_failed)

    def indexes(self, caller: Principal) -> list[str]:
        states: set[State | None] = {*self.status} or {None}
        if self.failed:
            states = {"failed", "tool_error"}
        if caller.oversees:
            return [index(state) for state in states]
        groups = deciding_groups(caller)
        return [
            name
            for state in states
            for name in (index(state, caller.id), for_owner(state, caller.id), *for_approvers(state, groups))
        ]


class Reason(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=MAX_REASON)] | None = None


def decision_routes(
    decisions: DecisionStore,
    voiding: Voiding,
    voting: Voting,
    find_event: FindEvent,
    find_delivery: FindDelivery,
    as_of_now: Callable[[Sequence[Quote]], Awaitable[tuple[Quote, ...]]],
) -> list[Route]:
    async def visible(caller: Principal, decision_id: str) -> DecisionRecord:
        record = await decisions.get(decision_id)
        if record is None or not record.decision.is_visible_to(caller):
            raise not_found("decision")
        return record

    async def list_decisions(caller: Principal, query: DecisionQuery) -> Listed[Decision]:
        """Held calls: the caller's, its agents', and those it may decide. Admins and auditors see all."""
        records, position = await decisions.records.newest(
            query.indexes(caller),
            query.limit,
            query.position(),
            lambda record: record.decision.is_visible_to(caller),
        )
        current = [
            await decisions.get(record.decision.id) or record if decisions.has_lapsed(record) else record
            for record in records
        ]
        return listed([record.decision for record in current if query.admits(record.decision)], position)

    async def get_decision(caller: Principal, id: str) -> Decision:
        """One held call, with its complete arguments. Until it runs, its budgets are as they are now."""
        held = (await voiding.checked(await visible(caller, id))).decision
        is_waiting = held.status in ("pending_approval", "approved")
        return replace(held, budgets=await as_of_now(held.budgets)) if is_waiting and held.budgets else held

    async def get_decision_event(caller: Principal, id: str) -> Event:
        """The activity event of its run, for anyone who sees the decision."""
        if (event := await find_event((await visible(caller, id)).decision.event_id or "")) is None:
            raise NotFound("The decision has no event: it has not run, or its event is no longer kept")
        return event

    async def get_decision_delivery(caller: Principal, id: str) -> Delivery:
        """Whether a proposed action can reach its handler, or has."""
        if (decision := (await visible(caller, id)).decision).handler_id is None:
            raise NotFound("The decision is not about a proposed action")
        return await find_delivery(decision)

    async def approve(caller: Principal, id: str, body: Reason) -> Decision:
        """Vote to let a held call run."""
        return await voting.vote(caller, id, "approve", body.reason)

    async def deny(caller: Principal, id: str, body: Reason) -> Decision:
        """Deny a held call. Its requester is told the reason."""
        return await voting.vote(caller, id, "deny", body.reason)

    return [
        Route("GET", "/v1/decisions", list_decisions),
        Route("GET", "/v1/decisions/{id}", get_decision),
        Route("GET", "/v1/decisions/{id}/event", get_decision_event),
        Route("GET", "/v1/decisions/{id}/delivery", get_decision_delivery),
        Route("POST", "/v1/decisions/{id}/approve", approve),
        Route("POST", "/v1/decisions/{id}/deny", deny),
    ]


def trust_routes(trust: TrustStore, checks: TrustChecks, clock: Clock) -> list[Route]:
    def may_see(caller: Principal, record: Trust) -> bool:
        decides = "approver" in caller.roles and (
            not record.approvers or set(record.approvers) & set(caller.groups)
        )
        is_concerned = caller.is_admin or caller.id in (record.principal, record.owner) or bool(decides)
        return is_concerned and checks.rule_of(record) is not None

    async def visible(caller: Principal, trust_id: str) -> TrustRecord:
        record, _ = await trust.records.get(trust_id)
        if record is None or not may_see(caller, record):
            raise not_found("trust")
        return record

    async def list_trust(caller: Principal, query: PageQuery) -> Listed[Trust]:
        """Counts of approvals in a row, and whether they have earned trust."""
        own = [f"principal:{caller.id}", *(f"approvers:{group}" for group in deciding_groups(caller))]
        records, position = await trust.records.newest(
            "all" if caller.is_admin else own,
            query.limit,
            query.position(),
            lambda found: may_see(caller, found),
        )
        now = clock.now()
        return listed(await asyncio.gather(*(checks.checked(record, now) for record in records)), position)

    async def get_trust(caller: Principal, id: str) -> Trust:
        """One such count."""
        return await checks.checked(await visible(caller, id), clock.now())

    async def reset_trust(caller: Principal, id: str) -> None:
        """Return a count to zero. That takes an admin, or the person whose confirmations it counts."""
        found, _ = await trust.records.get(id)
        if not caller.is_admin and (found is None or checks.confirmer_of(found) != caller.id):
            raise Forbidden("This needs the admin role")
        record = await visible(caller, id)
        await trust.reset(record, caller.id, f"{'an admin' if caller.is_admin else 'its person'} reset it")
        log.info("trust reset", principal=record.principal, tool=record.tool, by=caller.id)

    return [
        Route("GET", "/v1/trust", list_trust),
        Route("GET", "/v1/trust/{id}", get_trust),
        Route("DELETE", "/v1/trust/{id}", reset_trust),
    ]
