"""`/v1/activity`."""

import re

import msgspec

from gateway.activity.events import LOG, Event, Outcome, tags
from gateway.api import Listed, PageQuery, Route, bad_cursor, listed, moment_in
from gateway.clock import Clock
from gateway.principal import Principal
from gateway.store.contract import Store

_decode = msgspec.json.Decoder(Event).decode


class ActivityQuery(PageQuery):
    principal: str | None = None
    tool: str | None = None
    outcome: Outcome | None = None
    since: str | None = None


def activity_routes(store: Store, clock: Clock) -> list[Route]:
    async def list_activity(caller: Principal, query: ActivityQuery) -> Listed[Event]:
        """Events. An admin sees everyone's, and others their own."""
        position = query.position()
        if position is not None and not re.fullmatch(r"[0-9]{1,18}", position):
            raise bad_cursor()
        if not caller.is_admin and query.principal not in (None, caller.id):
            return listed([])
        principal = query.principal if caller.is_admin else caller.id
        entries = await store.read(
            LOG,
            limit=query.limit + 1,
            tags=tags(principal=principal, tool=query.tool, outcome=query.outcome),
            since=None if query.since is None else moment_in("since", query.since, clock.now()),
            after=None if position is None else int(position),
            descending=True,
        )
        shown = entries[: query.limit]
        cursor = str(shown[-1].position) if len(entries) > query.limit else None
        return listed([_decode(entry.value) for entry in shown], cursor)

    return [Route("GET", "/v1/activity", list_activity)]
