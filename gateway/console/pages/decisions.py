"""The inbox, and one held call."""

from contextlib import suppress
from functools import partial
from typing import Any

from gateway.base.errors import NotFound
from gateway.console.pages.page import Action, ConsolePage, FormResult, Values, counted
from gateway.console.visit import PAGE_SIZE, Visit

# The tabs that are more than one status.
_TABS: dict[str, Values] = {
    "approved": {"status": ["approved", "running", "awaiting_input"]},
    "completed": {"status": "completed", "failed": False},
    "failed": {"failed": True},
    "all": {},
}


async def _inbox(visit: Visit) -> Values:
    tab = visit.query.get("status", "pending_approval")
    return {
        "tab": tab,
        "decisions": await visit.listed("GET /v1/decisions", **_TABS.get(tab, {"status": tab})),
        "uncollected": await _count_uncollected(visit) if tab == "pending_approval" else 0,
    }


async def _count_uncollected(visit: Visit) -> int:
    approved = await visit.call("GET /v1/decisions", status="approved", limit=PAGE_SIZE)
    voters = ([vote.by for vote in each.votes] for each in approved.items if each.is_uncollected)
    return sum(visit.principal.id in each for each in voters)


async def _decision(visit: Visit) -> Values:
    decision = await visit.call("GET /v1/decisions/{id}", visit.id)
    return {
        "decision": decision,
        "trust": await _if_any(visit, "GET /v1/trust/{id}", decision.trust_id),
        "trigger": await _if_any(visit, "GET /v1/triggers/{id}", decision.trigger_id),
        "delivery": await _if_any(
            visit, "GET /v1/decisions/{id}/delivery", decision.handler_id and decision.id
        ),
    }


async def _if_any(visit: Visit, route: str, record_id: str | None) -> Any:
    with suppress(NotFound):
        return await visit.call(route, record_id) if record_id else None
    return None


async def _event(visit: Visit) -> Values:
    return {"event": await visit.call("GET /v1/decisions/{id}/event", visit.id)}


async def _vote(verdict: str, visit: Visit) -> FormResult:
    decision = await visit.act(f"POST /v1/decisions/{{id}}/{verdict}", {"reason": visit.form.get("reason")})
    if decision.status == "pending_approval":
        missing = counted(decision.approvals_missing, "more approval")
        return FormResult(f"Your vote is recorded. The call needs {missing}.")
    if decision.status == "cancelled":
        return FormResult("Your vote is recorded, but the call was cancelled.", "warn")
    return FormResult("Your vote is recorded.")


_VOTES: dict[str, Action] = {verdict: partial(_vote, verdict) for verdict in ("approve", "deny")}
PAGES = (
    ConsolePage("", "inbox", "GET /v1/decisions", _inbox, title="Inbox"),
    ConsolePage("/decisions/{id}", "decision", "GET /v1/decisions", _decision, _VOTES, section="Inbox"),
    ConsolePage("/decisions/{id}/event", "event", "GET /v1/decisions", _event, section="Inbox"),
)
