"""Recorded calls, and one event."""

from datetime import UTC, datetime
from itertools import islice
from typing import Any

from gateway.activity.events import Event
from gateway.api.times import moment_in
from gateway.auth.identities import KnownPrincipal
from gateway.base.errors import InvalidRequest
from gateway.console.chart import chart_of
from gateway.console.names import id_for, known_principals
from gateway.console.pages.page import ConsolePage, Export, Values
from gateway.console.visit import Visit

FILTERS = ("principal", "owner", "tool", "upstream", "rule", "shadow", "guard", "outcome", "failed")
DEFAULT_PERIOD = "24h"
MAX_SUGGESTIONS = 1000


async def _export_query(visit: Visit) -> Values:
    """The page's filters for the routes, as the page applies them."""
    return _query(visit, await _upstreams(visit), await known_principals(visit))


def _query(visit: Visit, upstreams: list[Any], known: list[KnownPrincipal]) -> Values:
    """The period counts back from `until`, so a link that has one always means the same calls."""
    until = moment_in("until", visit.query.get("until") or _as_text(visit.now), visit.now)
    since = moment_in("since", visit.query.get("since", DEFAULT_PERIOD), until)
    query: Values = {**visit.given(*FILTERS), "since": _as_text(since), "until": _as_text(until)}
    query |= {name: [id_for(each, known) for each in query.get(name, ())] for name in ("principal", "owner")}
    if not visit.principal.oversees:
        query["owner"] = visit.principal.id
    renamed = {exposed: name for each in upstreams for exposed, name in each.policy_names.items()}
    renamed |= {
        _all_like(exposed): _all_like(name)
        for exposed, name in renamed.items()
        if exposed.partition("__")[2] == name.partition("__")[2]  # they differ only in their prefix
    }
    return query | {"tool": [renamed.get(tool, tool) for tool in query.get("tool", ())]}


def _all_like(tool: str) -> str:
    return tool.partition("__")[0] + "__*"


def _as_text(time: float) -> str:
    moment = datetime.fromtimestamp(min(max(time, 0), 2**37), UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


async def _upstreams(visit: Visit) -> list[Any]:
    return list((await visit.call("GET /v1/upstreams", limit=MAX_SUGGESTIONS)).items)


async def _activity(visit: Visit) -> Values:
    upstreams, known = await _upstreams(visit), await known_principals(visit)
    tools = ((name, each.policy_names.get(name)) for each in upstreams for name in each.tools)
    values: Values = {
        "period": visit.query.get("since", DEFAULT_PERIOD),
        "is_filtered": bool(visit.given(*FILTERS)),
        "principals": known,
        "upstreams": [each.name for each in upstreams],
        "tools": dict(islice(tools, MAX_SUGGESTIONS)),
    }
    try:
        query = _query(visit, upstreams, known)
        summary = await visit.call("GET /v1/activity/summary", **query)
        events = await visit.listed("GET /v1/activity", **query)
    except InvalidRequest as error:
        return values | {"refusal": error, "events": None}
    own = None if visit.principal.oversees else visit.principal.id
    any_exist = bool(events.items or (await visit.call("GET /v1/activity", owner=own, limit=1)).items)
    values["tools"] = dict.fromkeys(each.tool for each in summary.latency) | values["tools"]
    found = {"events": events, "summary": summary, "chart": chart_of(summary), "any_exist": any_exist}
    return values | found | {"until": query["until"], "end": datetime.fromisoformat(query["until"])}


async def _event(visit: Visit) -> Values:
    return {"event": await visit.call("GET /v1/activity/{id}", visit.id)}


_EXPORT = Export(_export_query, tuple(name for name in Event.__struct_fields__ if name != "facts"))
PAGES = (
    ConsolePage("/activity", "activity", "GET /v1/activity", _activity, title="Activity", export=_EXPORT),
    ConsolePage("/events/{id}", "event", "GET /v1/activity", _event, section="Activity"),
)
