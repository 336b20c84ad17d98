"""`/v1/activity`."""

import math
import re
from typing import Annotated, get_args

from msgspec import Meta, Struct

from gateway.activity.events import Event, Outcome, decode_event
from gateway.activity.filters import Filter
from gateway.activity.index import ActivityIndex
from gateway.activity.listing import find_event, newest
from gateway.activity.summary import Summary, summarize
from gateway.api.paging import Limit, Listed, bad_cursor, listed, position_in
from gateway.api.routes import Route
from gateway.api.times import moment_in
from gateway.base.clock import Clock
from gateway.base.errors import not_found
from gateway.base.principal import Principal
from gateway.store.contract import Store

Name = Annotated[str, Meta(max_length=1000, pattern=r"^[^\0]*$")]

_NOT_FAILED: frozenset[Outcome] = frozenset({"ok", "input_required", "task", "pending_approval"})


class SummaryQuery(Struct, forbid_unknown_fields=True):
    principal: Name | None = None
    owner: Annotated[Name | None, Meta(description="A user, together with their agents.")] = None
    tool: Annotated[Name | None, Meta(description="`<upstream>__<original name>`, or a glob.")] = None
    upstream: Name | None = None
    rule: Name | None = None
    shadow: Annotated[Name | None, Meta(description="A shadow rule that matched, or `*` for any.")] = None
    guard: Annotated[Name | None, Meta(description="A guard that fired, or `*` for any.")] = None
    outcome: list[Outcome] = []
    failed: bool | None = None
    since: str | None = None
    until: str | None = None


class ActivityQuery(SummaryQuery):
    limit: Limit = 100
    cursor: str | None = None


def activity_routes(store: Store, index: ActivityIndex, clock: Clock) -> list[Route]:
    async def list_activity(caller: Principal, query: ActivityQuery) -> Listed[Event]:
        """Events. Admins and auditors see all, others their own, and with `owner` their agents' too."""
        position = position_in(query.cursor)
        if position is not None and not re.fullmatch(r"[0-9]{1,18}", position):
            raise bad_cursor()
        wanted = _filter(caller, query, query.since or "0", clock.now())
        entries, last = await newest(store, index, wanted, query.limit, int(position) if position else None)
        return listed([decode_event(entry.value) for entry in entries], None if last is None else str(last))

    async def summarize_activity(caller: Principal, query: SummaryQuery) -> Summary:
        """Calls by outcome over time, and latency by tool. `since` is 24h unless it is given."""
        return await summarize(index, _filter(caller, query, query.since or "24h", clock.now()), clock.now())

    async def get_event(caller: Principal, id: str) -> Event:
        """One event, for an admin or auditor, its principal, and that one's owner."""
        event = await find_event(store, index, id)
        if event is None or not (caller.oversees or caller.id in (event.principal, event.owner)):
            raise not_found("event")
        return event

    return [
        Route("GET", "/v1/activity", list_activity),
        Route("GET", "/v1/activity/summary", summarize_activity),
        Route("GET", "/v1/activity/{id}", get_event),
    ]


def _filter(caller: Principal, query: SummaryQuery, since: str, now: float) -> Filter:
    principal, outcomes = query.principal, frozenset(query.outcome or get_args(Outcome))
    if query.failed is not None:
        outcomes = outcomes - _NOT_FAILED if query.failed else outcomes & _NOT_FAILED
    if not caller.oversees and query.owner != caller.id:
        principal, outcomes = caller.id, outcomes if principal in (None, caller.id) else frozenset()
    return Filter(
        outcomes=outcomes,
        principal=principal,
        owner=query.owner,
        tool=query.tool,
        upstream=query.upstream,
        rule=query.rule,
        shadow=query.shadow,
        guard=query.guard,
        since=max(moment_in("since", since, now), 0),
        until=math.inf if query.until is None else max(moment_in("until", query.until, now), 0),
    )
