"""Every page: what it loads, and what its forms do. Both are calls of REST routes, as the visitor."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct
from yarl import URL

from gateway.api.routes import Api
from gateway.base.errors import RequestError
from gateway.base.principal import Principal
from gateway.console.chart import chart_of

PAGE_SIZE = 50
ACTIVITY_FILTERS = ("principal", "tool", "outcome")
Values = dict[str, Any]


class Visit(Struct, frozen=True):
    api: Api
    principal: Principal
    id: str | None  # from the path
    query: dict[str, str]
    form: dict[str, str]  # kept, if it has to be shown again with an error

    async def call(self, route: str, record_id: str | None = None, body: Any = None, **query: Any) -> Any:
        return await self.api.call(self.principal, route, record_id, body, **query)

    async def listed(self, route: str, *filters: str, **fixed: Any) -> Any:
        given = {name: self.query.get(name) for name in (*filters, "cursor")}
        return await self.call(route, **{"limit": PAGE_SIZE, **given, **fixed})

    def may(self, route: str) -> bool:
        return self.principal.is_admin or not self.api.routes[route].admin_only

    def link(self, **changes: str | None) -> str:
        """This page's query with some changes, from its first page unless they have a cursor."""
        query = {**self.query, "cursor": None, **changes}
        return (
            "?" + URL().with_query({name: value for name, value in query.items() if value}).raw_query_string
        )

    @property
    def since(self) -> str:
        return self.query.get("since") or "24h"


class Action(Struct, frozen=True):
    route: str
    notice: str | None  # without one, the page shows the route's answer, once
    body: Callable[[Mapping[str, str]], Any] = lambda _: None


class ConsolePage(Struct, frozen=True):
    path: str
    template: str
    needs: str  # the route without which it is not offered
    load: Callable[[Visit], Awaitable[Values]]
    actions: dict[str, Action] = {}
    title: str | None = None  # in the navigation
    section: str | None = None  # the title that it falls under, if it has none


async def _inbox(visit: Visit) -> Values:
    status = visit.query.get("status") or "pending_approval"
    found = await visit.listed("GET /v1/decisions", status=None if status == "all" else status)
    return {"status": status, "decisions": found}


async def _decision(visit: Visit) -> Values:
    decision, trust = await visit.call("GET /v1/decisions/{id}", visit.id), None
    if decision.trust_id:
        with suppress(RequestError):  # the count is at zero
            trust = await visit.call("GET /v1/trust/{id}", decision.trust_id)
    return {"decision": decision, "trust": trust}


async def _activity(visit: Visit) -> Values:
    filters = {name: visit.query.get(name) for name in ACTIVITY_FILTERS}
    summary = await visit.call("GET /v1/activity/summary", **filters, since=visit.since)
    events = await visit.listed("GET /v1/activity", *ACTIVITY_FILTERS, since=visit.since)
    return {"events": events, "summary": summary, "chart": chart_of(summary)}


async def _upstreams(visit: Visit) -> Values:
    return {"upstreams": await visit.listed("GET /v1/upstreams")}


async def _upstream(visit: Visit) -> Values:
    return {"upstream": await visit.call("GET /v1/upstreams/{id}", visit.id)}


async def _keys(visit: Visit) -> Values:
    return {"keys": await visit.listed("GET /v1/keys")}


async def _webhooks(visit: Visit) -> Values:
    handlers = await visit.call("GET /v1/handlers", limit=1000)
    return {"handlers": handlers.items, "triggers": await visit.listed("GET /v1/triggers", "status")}


async def _trigger(visit: Visit) -> Values:
    return {"trigger": await visit.call("GET /v1/triggers/{id}", visit.id)}


async def _trust(visit: Visit) -> Values:
    return {"counts": await visit.listed("GET /v1/trust")}


async def _memories(visit: Visit) -> Values:
    return {"memories": await visit.listed("GET /v1/memories", "owner", "scope", "tag")}


def _reason(form: Mapping[str, str]) -> Values:
    return {"reason": form.get("reason")}


def _new_key(form: Mapping[str, str]) -> Values:
    given = {name: form.get(name, "").strip() for name in ("principal", "kind", "owner", "expires_in")}
    return {name: value for name, value in given.items() if value or name == "principal"} | {
        "groups": [group.strip() for group in form.get("groups", "").split(",") if group.strip()],
        "roles": [role for role in ("admin", "approver") if role in form],
    }


_VOTES = {
    verdict: Action(f"POST /v1/decisions/{{id}}/{verdict}", "Your vote is recorded.", _reason)
    for verdict in ("approve", "deny")
}
_KEYS = {
    "create": Action("POST /v1/keys", None, _new_key),
    "revoke": Action("DELETE /v1/keys/{id}", "The key is revoked."),
}
_WEBHOOKS = {
    "replay": Action("POST /v1/triggers/{id}/replay", "It is being delivered again."),
    "replay-all": Action("POST /v1/triggers/replay", None, lambda _: {"since": "0"}),
    "enable": Action("POST /v1/handlers/{id}/enable", "The handler is enabled."),
}
_RESET = {"reset": Action("DELETE /v1/trust/{id}", "The count is back at zero.")}
_ERASE = {"delete": Action("DELETE /v1/memories/{id}", "The memory is erased.")}

PAGES = (
    ConsolePage("", "inbox", "GET /v1/decisions", _inbox, title="Inbox"),
    ConsolePage("/decisions/{id}", "decision", "GET /v1/decisions", _decision, _VOTES, section="Inbox"),
    ConsolePage("/activity", "activity", "GET /v1/activity", _activity, title="Activity"),
    ConsolePage("/upstreams", "upstreams", "GET /v1/upstreams", _upstreams, title="Upstreams"),
    ConsolePage("/upstreams/{id}", "upstream", "GET /v1/upstreams", _upstream, section="Upstreams"),
    ConsolePage("/keys", "keys", "GET /v1/keys", _keys, _KEYS, "Keys"),
    ConsolePage("/webhooks", "webhooks", "GET /v1/triggers", _webhooks, _WEBHOOKS, "Webhooks"),
    ConsolePage("/triggers/{id}", "trigger", "GET /v1/triggers", _trigger, _WEBHOOKS, section="Webhooks"),
    ConsolePage("/trust", "trust", "GET /v1/trust", _trust, _RESET, "Trust"),
    ConsolePage("/memories", "memories", "GET /v1/memories", _memories, _ERASE, "Memories"),
)
