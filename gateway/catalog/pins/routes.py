"""`/v1/tool-changes`."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import ADMINS, OVERSEERS, Route
from gateway.base.errors import WrongState, not_found
from gateway.base.principal import Principal
from gateway.catalog.pins.changes import Status, ToolChange, ToolChanges
from gateway.catalog.pins.store import PinStore
from gateway.store.table import index
from gateway.upstream.registry import UpstreamRegistry

MAX_ACCEPTED = 1000  # in one request


class ChangeQuery(PageQuery):
    status: Status | None = None
    upstream: Annotated[str, Meta(pattern=r"^[a-z0-9_-]{1,200}$")] | None = None


class ChangeIds(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[str], Meta(max_length=MAX_ACCEPTED)]


class Acceptance(Struct):
    accepted: list[str]
    superseded: list[str]  # and so not accepted


def pin_routes(pins: PinStore, changes: ToolChanges, upstreams: UpstreamRegistry) -> list[Route]:
    def shown(change: ToolChange) -> ToolChange:
        upstream = upstreams.by_name.get(change.upstream)
        is_enforced = upstream is not None and upstream.definitions.is_enforced
        return replace(change, withheld=is_enforced and change.status == "pending")

    async def list_tool_changes(caller: Principal, query: ChangeQuery) -> Listed[ToolChange]:
        """Changes to upstreams' tools, prompts and instructions, newest first."""
        found, position = await changes.records.newest(
            index(query.status, query.upstream), query.limit, query.position()
        )
        return listed(list(map(shown, found)), position)

    async def get_tool_change(caller: Principal, id: str) -> ToolChange:
        """One change."""
        change, _ = await changes.records.get(id)
        if change is None:
            raise not_found("change")
        return shown(change)

    async def accept_tool_change(caller: Principal, id: str) -> ToolChange:
        """Pin exactly the version in this change."""
        ((change, _),) = await pins.accept([id], caller.id)
        if change.status == "superseded":
            raise WrongState(
                "superseded", "The server no longer offers this version; see whether it has a newer change"
            )
        return shown(change)

    async def accept_tool_changes(caller: Principal, body: ChangeIds) -> Acceptance:
        """Accept several, and tell clients once."""
        ids = list(dict.fromkeys(body.ids))
        for change_id in ids:  # so that a wrong one leaves all as they are
            await get_tool_change(caller, change_id)
        found = [change for change, _ in await pins.accept(ids, caller.id)]
        return Acceptance(
            *([each.id for each in found if each.status == status] for status in ("accepted", "superseded"))
        )

    return [
        Route("GET", "/v1/tool-changes", list_tool_changes, roles=OVERSEERS),
        Route("POST", "/v1/tool-changes/accept", accept_tool_changes, roles=ADMINS),
        Route("GET", "/v1/tool-changes/{id}", get_tool_change, roles=OVERSEERS),
        Route("POST", "/v1/tool-changes/{id}/accept", accept_tool_change, roles=ADMINS),
    ]
