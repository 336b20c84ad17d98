"""`/v1/activity`."""

import re
from datetime import UTC, datetime

from aiohttp import web
from msgspec import Raw

from gateway.activity.events import LOG, Outcome, tags
from gateway.api import ApiError, PageQuery, Route, bad_cursor, page_response, parse_query
from gateway.principal import Principal
from gateway.store.contract import Store


class ActivityQuery(PageQuery):
    principal: str | None = None
    tool: str | None = None
    outcome: Outcome | None = None
    since: str | None = None


def activity_routes(store: Store) -> list[Route]:
    async def events(request: web.Request, caller: Principal) -> web.Response:
        query = parse_query(request, ActivityQuery)
        position = query.position()
        if position is not None and not re.fullmatch(r"[0-9]{1,18}", position):
            raise bad_cursor()
        if not caller.is_admin and query.principal not in (None, caller.id):
            return page_response([])
        principal = query.principal if caller.is_admin else caller.id
        entries = await store.read(
            LOG,
            limit=query.limit + 1,
            tags=tags(principal=principal, tool=query.tool, outcome=query.outcome),
            since=None if query.since is None else _moment(query.since),
            after=None if position is None else int(position),
            descending=True,
        )
        shown = entries[: query.limit]
        cursor = str(shown[-1].position) if len(entries) > query.limit else None
        return page_response([Raw(entry.value) for entry in shown], cursor)

    return [Route("GET", "/v1/activity", events)]


def _moment(text: str) -> float:
    if re.fullmatch(r"[0-9]{1,11}(\.[0-9]+)?", text):
        return float(text)
    try:
        # An unescaped "+" before the offset arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d$)", r"\1+", text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        message = "since: expected a time such as 2026-01-31T09:00:00Z, or Unix seconds"
        raise ApiError(400, "invalid_request", message) from None
