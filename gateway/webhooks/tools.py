"""The `handler__*` and `trigger__*` tools: the REST routes again, with the same permissions."""

from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.activity.recorder import CallRecord
from gateway.api.paging import Listed
from gateway.api.routes import Api
from gateway.base.errors import InvalidRequest
from gateway.catalog.builtin import ADDS, DESTROYS, READS, BuiltinTool, structured_result
from gateway.protocol.call import Call, Caller, Result
from gateway.protocol.tools import Hints
from gateway.webhooks.handler_routes import NewHandler
from gateway.webhooks.handlers import Handlers
from gateway.webhooks.trigger_routes import Completion, DeadSince
from gateway.webhooks.triggers import NULL, Status


class Paging(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    cursor: str | None = None


class NamedHandler(Struct, forbid_unknown_fields=True):
    handler_id: str


class History(Paging):
    trigger_id: str | None = None
    status: Status | None = None


class Done(Struct, forbid_unknown_fields=True):
    trigger_id: str
    result: Annotated[Raw, Meta(description="Any JSON value.")] = msgspec.field(default_factory=lambda: NULL)
    idempotency_key: str = "tool"


class Again(Struct, forbid_unknown_fields=True):
    trigger_id: str | None = None
    since: Annotated[str, Meta(description="A time, or a duration such as 24h.")] | None = None


def webhook_tools(api: Api, handlers: Handlers) -> list[BuiltinTool]:
    async def route(call: Call, *arguments: Any, **query: Any) -> Result:
        return structured_result(await api.call(call.caller.principal, *arguments, **query))

    async def register(call: Call, wanted: NewHandler, _: CallRecord) -> Result:
        """Register a URL to get signed webhooks for actions or events. Its secret is shown only now."""
        return await route(call, "POST /v1/handlers", None, wanted)

    async def list_handlers(call: Call, page: Paging, _: CallRecord) -> Result:
        """List your webhook handlers."""
        return await route(call, "GET /v1/handlers", limit=page.limit, cursor=page.cursor)

    async def remove(call: Call, named: NamedHandler, _: CallRecord) -> Result:
        """Remove a webhook handler. Its pending deliveries are given up."""
        await api.call(call.caller.principal, "DELETE /v1/handlers/{id}", named.handler_id)
        return structured_result({"id": named.handler_id, "removed": True})

    async def complete(call: Call, done: Done, _: CallRecord) -> Result:
        """Report that your handler has finished a trigger's work, which ends its retries."""
        body, key = Completion(done.result), done.idempotency_key
        return await route(
            call, "POST /v1/triggers/{id}/complete", done.trigger_id, body, idempotency_key=key
        )

    async def history(call: Call, query: History, _: CallRecord) -> Result:
        """List webhook deliveries with their attempts, newest first; or one, by trigger_id."""
        if query.trigger_id is None:
            return await route(
                call, "GET /v1/triggers", status=query.status, limit=query.limit, cursor=query.cursor
            )
        return structured_result(
            Listed([await api.call(call.caller.principal, "GET /v1/triggers/{id}", query.trigger_id)], None)
        )

    async def replay(call: Call, again: Again, _: CallRecord) -> Result:
        """Deliver a dead or pending trigger now, or all that died since a time."""
        if (again.trigger_id is None) == (again.since is None):
            raise InvalidRequest("Give either trigger_id or since")
        if again.since is not None:
            return await route(call, "POST /v1/triggers/replay", None, DeadSince(again.since))
        return await route(call, "POST /v1/triggers/{id}/replay", again.trigger_id)

    def has_handlers(caller: Caller) -> bool:
        owners = (entry.handler.owner for entry in handlers.entries.values())
        return handlers.may_register(caller.principal) or caller.principal.id in owners

    tool = partial(BuiltinTool, admits=has_handlers)
    return [
        # A handler's URL may hold a secret.
        tool(
            "handler__register",
            register,
            Hints(destructive=False),
            alias="handler.register",
            recorded=("actions", "events"),
        ),
        tool("handler__list", list_handlers, READS),
        tool("handler__remove", remove, DESTROYS),
        tool("trigger__complete", complete, ADDS, alias="trigger.complete"),
        tool("trigger__history", history, READS, alias="trigger.history"),
        tool("trigger__replay", replay, Hints(), alias="trigger.replay"),
    ]
