"""`/v1/handlers`. The MCP tools call these too."""

from itertools import dropwhile
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from gateway.api.paging import Listed, PageQuery, bad_cursor, listed
from gateway.api.routes import Route
from gateway.api.times import Seconds, seconds_in
from gateway.auth.identities import Identities
from gateway.base.errors import Forbidden, InvalidRequest
from gateway.base.principal import Principal
from gateway.outbound.addresses import Networks, Resolve, check_url
from gateway.settings.webhooks import ACTION_PATTERN, EventName
from gateway.webhooks.backlog import Backlog
from gateway.webhooks.handlers import Handler, HandlerRecord, Handlers, HandlerWithSecret, without_path
from gateway.webhooks.replays import Replays
from gateway.webhooks.triggers import Triggers, index_of

Action = Annotated[str, Meta(pattern=ACTION_PATTERN)]


class NewHandler(Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(description="HTTPS, on a public address.")]
    actions: Annotated[list[Action], Meta(max_length=100)] = []
    events: Annotated[list[EventName], Meta(max_length=100)] = []


class Overlap(Struct, forbid_unknown_fields=True):
    overlap: Seconds = "24h"


class Enabling(Struct, forbid_unknown_fields=True):
    replay: Annotated[bool, Meta(description="Also send its dead letters, in the background.")] = False


class HandlerStatus(Handler, frozen=True, kw_only=True):
    dead_letters: int  # that the caller sees
    dropped: int  # events that found its backlog full, while it is disabled
    stopped: bool  # because its owner has; see /v1/people
    objection: str | None  # why the caller may not change it
    replay_objection: str | None  # why the caller cannot replay its triggers


def handler_routes(
    handlers: Handlers,
    triggers: Triggers,
    backlog: Backlog,
    replays: Replays,
    identities: Identities,
    allowed: Networks,
    resolve: Resolve,
) -> list[Route]:
    async def status_of(caller: Principal, entry: HandlerRecord) -> HandlerStatus:
        handler, objection = entry.handler, entry.objection_to(caller)
        dead = index_of("dead", None if caller.is_admin else caller.id, handler.id)
        return HandlerStatus(
            **asdict(replace(handler, url=without_path(handler.url)) if objection else handler),
            dead_letters=await triggers.records.count(dead),
            dropped=await backlog.dropped(handler),
            objection=objection,
            stopped=handler.id in handlers.stopped,
            replay_objection=replays.objection(caller, handler.id, handler.owner),
        )

    async def register_handler(caller: Principal, body: NewHandler) -> HandlerWithSecret:
        """Register a handler. Its secret is shown only in this answer."""
        if not handlers.may_register(caller):
            raise Forbidden("You may not register handlers (webhooks.register)")
        if not body.actions and not body.events:
            raise InvalidRequest("A handler needs actions or events")
        try:
            await check_url(body.url, allowed, resolve)
        except ValueError as error:
            raise InvalidRequest(f"The url {error}", "invalid_destination") from None
        return await handlers.register(caller, body.url, body.actions, body.events)

    async def list_handlers(caller: Principal, query: PageQuery) -> Listed[HandlerStatus]:
        """The caller's handlers, and its agents'. An admin sees all."""
        await handlers.refresh()
        entries, first = list(reversed(handlers.entries.values())), query.position()
        if not caller.is_admin:
            owners = await identities.among({entry.handler.owner for entry in entries})
            own = {caller.id, *(known.id for known in owners.values() if known.owner == caller.id)}
            entries = [entry for entry in entries if entry.handler.owner in own]
        rest = list(dropwhile(lambda entry: first not in (None, entry.handler.id), entries))
        if first is not None and not rest:  # that handler has been removed
            raise bad_cursor()
        items = [await status_of(caller, entry) for entry in rest[: query.limit]]
        return listed(items, rest[query.limit].handler.id if len(rest) > query.limit else None)

    async def remove_handler(caller: Principal, id: str) -> None:
        """Remove a handler. Its pending triggers die."""
        await handlers.remove(caller, id)

    async def rotate_handler(caller: Principal, id: str, body: Overlap) -> HandlerWithSecret:
        """Give a handler a new secret. Deliveries are signed with both until the overlap ends."""
        return await handlers.rotate(caller, id, seconds_in("overlap", body.overlap, zero=True))

    async def enable_handler(caller: Principal, id: str, body: Enabling) -> HandlerStatus:
        """Deliver again to a handler that answered 410. `dead_letters` and `dropped` are from before."""
        await handlers.refresh()
        before = await status_of(caller, handlers.owned(caller, id))
        entry = await handlers.enable(caller, id, [replays.of_backlog(id)] if body.replay else [])
        return replace(
            await status_of(caller, entry), dead_letters=before.dead_letters, dropped=before.dropped
        )

    return [
        Route("POST", "/v1/handlers", register_handler, status=201),
        Route("GET", "/v1/handlers", list_handlers),
        Route("DELETE", "/v1/handlers/{id}", remove_handler),
        Route("POST", "/v1/handlers/{id}/rotate", rotate_handler),
        Route("POST", "/v1/handlers/{id}/enable", enable_handler),
    ]
