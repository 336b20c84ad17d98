"""`/v1/activity`."""

import asyncio
import re

import msgspec
from msgspec import Struct

from gateway.activity.events import LOG, Event, Outcome, tags
from gateway.activity.summary import MAX_EVENTS, Summary, Tally
from gateway.api.paging import Listed, PageQuery, bad_cursor, listed
from gateway.api.routes import Route
from gateway.api.times import moment_in
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import LogEntry, Store

SLICE = 500
_decode = msgspec.json.Decoder(Event).decode


class ActivityQuery(PageQuery):
    principal: str | None = None
    tool: str | None = None
    outcome: Outcome | None = None
    since: str | None = None


class SummaryQuery(Struct, forbid_unknown_fields=True):
    principal: str | None = None
    tool: str | None = None
    outcome: Outcome | None = None
    since: str = "24h"


def activity_routes(store: Store, clock: Clock) -> list[Route]:
    async def read(
        caller: Principal,
        query: ActivityQuery | SummaryQuery,
        since: float | None,
        after: int | None,
        limit: int,
    ) -> list[LogEntry]:
        if not caller.is_admin and query.principal not in (None, caller.id):
            return []
        principal = query.principal if caller.is_admin else caller.id
        wanted = tags(principal=principal, tool=query.tool, outcome=query.outcome)
        return await store.read(LOG, limit=limit, tags=wanted, since=since, after=after, descending=True)

    async def list_activity(caller: Principal, query: ActivityQuery) -> Listed[Event]:
        """Events. An admin sees everyone's, and others their own."""
        position = query.position()
        if position is not None and not re.fullmatch(r"[0-9]{1,18}", position):
            raise bad_cursor()
        since = None if query.since is None else moment_in("since", query.since, clock.now())
        entries = await read(caller, query, since, int(position) if position else None, query.limit + 1)
        shown = entries[: query.limit]
        cursor = str(shown[-1].position) if len(entries) > query.limit else None
        return listed([_decode(entry.value) for entry in shown], cursor)

    async def summarize_activity(caller: Principal, query: SummaryQuery) -> Summary:
        """Calls by outcome over time, and latency by tool, for the newest 50,000 events that match."""
        since = max(moment_in("since", query.since, clock.now()), 0)
        tally, after = Tally(), None
        while (entries := await read(caller, query, since, after, SLICE)) and len(tally.times) < MAX_EVENTS:
            tally.add(entries)
            after = entries[-1].position
        return await asyncio.to_thread(tally.summary, since, clock.now(), complete=not entries)

    return [
        Route("GET", "/v1/activity", list_activity),
        Route("GET", "/v1/activity/summary", summarize_activity),
    ]
