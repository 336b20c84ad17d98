"""`/v1/handlers` and `/v1/triggers`. The MCP tools call these too."""

import hashlib
from itertools import dropwhile
from typing import Annotated, Any

import msgspec
import structlog
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import Route
from gateway.api.times import Seconds, moment_in, seconds_in
from gateway.approvals.trust import resetting
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, InvalidRequest, RequestError, WrongState, not_found
from gateway.base.principal import Principal
from gateway.outbound.addresses import Networks, Resolve, check_url
from gateway.protocol.fields import read
from gateway.settings.webhooks import ACTION_PATTERN, EventName
from gateway.webhooks.handlers import Handler, Handlers, HandlerWithSecret
from gateway.webhooks.triggers import FOLLOWS, NULL, Reversal, Revised, Status, Trigger, Triggers, index_of

log = structlog.get_logger()

MAX_RESULT_BYTES = 256 * 1024
MAX_REPLAYED = 2000  # by one request
Action = Annotated[str, Meta(pattern=ACTION_PATTERN)]


class NewHandler(Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(description="HTTPS, on a public address.")]
    actions: Annotated[list[Action], Meta(max_length=100)] = []
    events: Annotated[list[EventName], Meta(max_length=100)] = []


class Overlap(Struct, forbid_unknown_fields=True):
    overlap: Seconds = "24h"


class TriggerQuery(PageQuery):
    status: Status | None = None
    handler_id: Annotated[str, Meta(pattern=r"^[\w-]{1,100}$")] | None = None


class Completion(Struct, forbid_unknown_fields=True):
    result: Raw = msgspec.field(default_factory=lambda: NULL)


class Reverse(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=2000)] | None = None
    user_intent: bool = False


class Acknowledged(Struct):
    id: str
    trigger_id: str
    status: Status


class DeadSince(Struct, forbid_unknown_fields=True):
    since: Annotated[str | float, Meta(description="A time, or a duration such as 24h.")]
    handler_id: str | None = None


class Replayed(Struct):
    replayed: int
    skipped: int = 0  # because their handler is gone or disabled
    more: bool = False  # ask again


def handler_routes(handlers: Handlers, allowed: Networks, resolve: Resolve) -> list[Route]:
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

    async def list_handlers(caller: Principal, query: PageQuery) -> Listed[Handler]:
        """The caller's handlers. An admin sees all."""
        await handlers.refresh()
        first = query.position()
        own = [entry.handler for entry in reversed(handlers.entries.values()) if entry.belongs_to(caller)]
        rest = list(dropwhile(lambda handler: first not in (None, handler.id), own))
        return listed(rest[: query.limit], rest[query.limit].id if len(rest) > query.limit else None)

    async def remove_handler(caller: Principal, id: str) -> None:
        """Remove a handler. Its pending triggers die."""
        await handlers.remove(caller, id)

    async def rotate_handler(caller: Principal, id: str, body: Overlap) -> HandlerWithSecret:
        """Give a handler a new secret. Deliveries are signed with both until the overlap ends."""
        return await handlers.rotate(caller, id, seconds_in("overlap", body.overlap, zero=True))

    async def enable_handler(caller: Principal, id: str) -> Handler:
        """Deliver again to a handler that answered 410."""
        return await handlers.enable(caller, id)

    return [
        Route("POST", "/v1/handlers", register_handler, status=201),
        Route("GET", "/v1/handlers", list_handlers),
        Route("DELETE", "/v1/handlers/{id}", remove_handler),
        Route("POST", "/v1/handlers/{id}/rotate", rotate_handler),
        Route("POST", "/v1/handlers/{id}/enable", enable_handler),
    ]


def trigger_routes(triggers: Triggers, handlers: Handlers, clock: Clock) -> list[Route]:
    async def list_triggers(caller: Principal, query: TriggerQuery) -> Listed[Trigger]:
        """Deliveries to the caller's handlers, and actions that it proposed. An admin sees all."""
        name = index_of(query.status, None if caller.is_admin else caller.id, query.handler_id)
        return listed(*await triggers.records.newest(name, query.limit, query.position()))

    async def get_trigger(caller: Principal, id: str) -> Trigger:
        """One trigger, with its attempts."""
        trigger, _ = await triggers.records.get(id)
        if trigger is None or not (caller.is_admin or caller.id in trigger.viewers()):
            raise not_found("trigger")
        return trigger

    def revive(trigger: Trigger) -> Revised:
        _require_step(trigger, "pending")
        entry = handlers.entries.get(trigger.handler_id)
        if entry is None or entry.handler.disabled_at:
            state = "disabled; enable it first" if entry else "gone"
            raise WrongState("handler_unavailable", f"The trigger's handler is {state}")
        return replace(
            trigger, status="pending", failures=0, due_at=clock.moment(), dead_at=None, note=None
        ), ()

    async def replay_trigger(caller: Principal, id: str) -> Trigger:
        """Give a dead trigger a new round of attempts, under the same idempotency key."""
        trigger = await get_trigger(caller, id)
        if not caller.is_admin and caller.id != trigger.handler_owner:
            raise Forbidden("Only the handler's owner or an admin can replay a trigger")
        log.info("trigger replayed", trigger_id=id, by=caller.id)
        return await triggers.change(id, revive) or trigger

    async def replay_dead(caller: Principal, body: DeadSince) -> Replayed:
        """Replay all of the caller's handlers' triggers that died since a time."""
        since, count = moment_in("since", str(body.since), clock.now()), Replayed(0)
        async for dead in triggers.records.every(
            index_of("dead", None if caller.is_admin else caller.id, body.handler_id)
        ):
            chosen = (
                body.handler_id in (None, dead.handler_id)
                and (dead.dead_at or dead.created_at).timestamp() >= since
            )
            if chosen and (caller.is_admin or caller.id == dead.handler_owner):
                if count.replayed == MAX_REPLAYED:
                    return replace(count, more=True)
                try:
                    await triggers.change(dead.id, revive)
                    count.replayed += 1
                except RequestError:
                    count.skipped += 1
        log.info("dead triggers replayed", count=count.replayed, by=caller.id)
        return count

    async def call_back(
        caller: Principal, trigger_id: str, key: str | None, status: Status, said: Any, **changes: Any
    ) -> Acknowledged:
        trigger, _ = await triggers.records.get(trigger_id)
        if trigger is None or caller.id != trigger.handler_owner:
            trigger = await get_trigger(caller, trigger_id)
        if not (caller.id == trigger.handler_owner if trigger.handler_owner else caller.is_admin):
            raise Forbidden("Only the handler's owner can call back")
        if not key or not key.strip():
            raise InvalidRequest("A callback needs an Idempotency-Key header", "missing_idempotency_key")
        slot, content = _digest((status, key.encode(errors="replace"))), _digest(said)

        def accept(now: Trigger) -> Revised | None:
            if slot in now.callbacks:
                if now.callbacks[slot] != content:
                    raise WrongState(
                        "idempotency_conflict", "This Idempotency-Key was used with another body"
                    )
                return None
            _require_step(now, status)
            now = replace(
                now, status=status, due_at=None, callbacks=now.callbacks | {slot: content}, **changes
            )
            distrusted = now.trust_id if now.reversal and now.reversal.user_intent else None
            return now, [resetting(distrusted)] if distrusted else ()

        await triggers.change(trigger_id, accept)
        return Acknowledged(trigger_id, trigger_id, status)

    async def complete_trigger(
        caller: Principal, id: str, body: Completion, idempotency_key: str | None
    ) -> Acknowledged:
        """Report that the work is done. It also ends the retries."""
        if len(body.result) > MAX_RESULT_BYTES:
            raise InvalidRequest(f"The result is larger than {MAX_RESULT_BYTES} bytes")
        if (said := read(Raw(b"[%b]" % bytes(body.result)), list[Any])) is None:
            raise InvalidRequest("The result is not valid JSON text")
        return await call_back(caller, id, idempotency_key, "completed", said, result=body.result)

    async def reverse_trigger(
        caller: Principal, id: str, body: Reverse, idempotency_key: str | None
    ) -> Acknowledged:
        """Report that the work was undone. With `user_intent`, earned trust is reset."""
        reversal = Reversal(body.reason, body.user_intent, clock.moment())
        return await call_back(caller, id, idempotency_key, "reversed", body, reversal=reversal)

    return [
        Route("GET", "/v1/triggers", list_triggers),
        Route("POST", "/v1/triggers/replay", replay_dead),
        Route("GET", "/v1/triggers/{id}", get_trigger),
        Route("POST", "/v1/triggers/{id}/replay", replay_trigger),
        Route("POST", "/v1/triggers/{id}/complete", complete_trigger),
        Route("POST", "/v1/triggers/{id}/reverse", reverse_trigger),
    ]


def _require_step(trigger: Trigger, status: Status) -> None:
    if trigger.status not in FOLLOWS[status]:
        raise WrongState(
            "wrong_status", f"The trigger is {trigger.status}, and not {' or '.join(FOLLOWS[status])}"
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]
