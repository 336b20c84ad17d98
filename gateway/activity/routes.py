"""`/v1/activity`."""

import re
from datetime import UTC, datetime

import msgspec

from gateway.activity.events import LOG, Event, Outcome, tags
from gateway.api import Listed, PageQuery, Route, bad_cursor, invalid, listed
from gateway.clock import Clock
from gateway.principal import Principal
from gateway.settings.document import parse_duration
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
            since=None if query.since is None else _moment(query.since, clock.now()),
            after=None if position is None else int(position),
            descending=True,
        )
        shown = entries[: query.limit]
        cursor = str(shown[-1].position) if len(entries) > query.limit else None
        return listed([_decode(entry.value) for entry in shown], cursor)

    return [Route("GET", "/v1/activity", list_activity)]


def _moment(text: str, now: float) -> float:
    if re.fullmatch(r"[0-9]{1,11}(\.[0-9]+)?", text):
        return float(text)
    if (ago := parse_duration(text)) is not None:
        return now - ago
    try:
        # An unescaped "+" before the offset arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d$)", r"\1+", text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        message = (
            "since: expected a time such as 2026-01-31T09:00:00Z, Unix seconds, or a duration such as 24h"
        )
        raise invalid(message) from None
