"""`/v1/triggers`. The MCP tools call these too."""

import hashlib
from typing import Annotated, Any

import msgspec
import structlog
from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict, replace

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import Route
from gateway.api.times import moment_in
from gateway.approvals.trust import TrustStore
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, InvalidRequest, RequestError, WrongState, not_found
from gateway.base.principal import Principal
from gateway.protocol.fields import read
from gateway.webhooks.handlers import MAX_HANDLERS, Handlers
from gateway.webhooks.replays import Replays
from gateway.webhooks.triggers import (
    NULL,
    Reversal,
    Revised,
    Status,
    Trigger,
    Triggers,
    index_of,
    require_step,
)

log = structlog.get_logger()

MAX_RESULT_BYTES = 256 * 1024
MAX_REPLAYED = 2000  # by one request
HandlerId = Annotated[str, Meta(pattern=r"^[\w-]{1,100}$")]


class TriggerQuery(PageQuery):
    status: list[Status] = []
    handler_id: HandlerId | None = None


class TriggerStatus(Trigger, frozen=True, kw_only=True):
    attempts_left: int  # with none, a pending one only waits for a callback until `due_at`, and then dies
    replay_objection: str | None  # why the caller cannot replay it, whatever its status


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
    handler_ids: Annotated[list[HandlerId], Meta(max_length=MAX_HANDLERS, description="For several.")] = []
    until: str | float | None = None


class Replayed(Struct):
    replayed: int
    skipped: int = 0  # because their handler is gone or disabled
    more: bool = False  # ask again


def trigger_routes(
    triggers: Triggers, handlers: Handlers, replays: Replays, trust: TrustStore, clock: Clock
) -> list[Route]:
    def status_of(caller: Principal, trigger: Trigger) -> TriggerStatus:
        objection = replays.objection(caller, trigger.handler_id, trigger.handler_owner)
        return TriggerStatus(
            **asdict(trigger), attempts_left=replays.attempts_left(trigger), replay_objection=objection
        )

    async def list_triggers(caller: Principal, query: TriggerQuery) -> Listed[TriggerStatus]:
        """Deliveries to the caller's handlers, and actions that it proposed; a user sees their agents' too.
        An admin sees all."""
        viewer = None if caller.is_admin else caller.id
        names = [index_of(status, viewer, query.handler_id) for status in {*query.status} or [None]]
        found, position = await triggers.records.newest(names, query.limit, query.position())
        return listed([status_of(caller, trigger) for trigger in found], position)

    async def get_trigger(caller: Principal, id: str) -> TriggerStatus:
        """One trigger, with its attempts."""
        return status_of(caller, await visible(caller, id))

    async def visible(caller: Principal, trigger_id: str) -> Trigger:
        trigger, _ = await triggers.records.get(trigger_id)
        if trigger is None or not (caller.is_admin or caller.id in trigger.viewers()):
            raise not_found("trigger")
        return trigger

    async def replay_trigger(caller: Principal, id: str) -> TriggerStatus:
        """Send a dead or pending trigger now, under the same idempotency key. One with no attempts left
        gets a new round of them."""
        trigger = await replays.replay(caller, await visible(caller, id))
        log.info("trigger replayed", trigger_id=id, by=caller.id)
        return status_of(caller, trigger)

    async def replay_dead(caller: Principal, body: DeadSince) -> Replayed:
        """Replay all of the caller's handlers' triggers that died since a time."""
        since, count = moment_in("since", str(body.since), clock.now()), Replayed(0)
        until = clock.now() if body.until is None else moment_in("until", str(body.until), clock.now())
        named = dict.fromkeys([body.handler_id, *body.handler_ids] if body.handler_id else body.handler_ids)
        await handlers.refresh()
        for handler_id in named or [None]:
            viewer = None if caller.is_admin else caller.id
            async for dead in triggers.records.every(index_of("dead", viewer, handler_id)):
                died_at = (dead.dead_at or dead.created_at).timestamp()
                chosen = handler_id in (None, dead.handler_id) and since <= died_at <= until
                if chosen and (caller.is_admin or caller.id == dead.handler_owner):
                    if count.replayed == MAX_REPLAYED:
                        count.more = True
                        break
                    try:
                        count.replayed += await replays.replay_if_dead(caller, dead)
                    except RequestError:
                        count.skipped += 1
        log.info("dead triggers replayed", count=count.replayed, by=caller.id)
        return count

    async def call_back(
        caller: Principal, trigger_id: str, key: str | None, status: Status, said: Any, **changes: Any
    ) -> Acknowledged:
        trigger, _ = await triggers.records.get(trigger_id)
        if trigger is None or caller.id != trigger.handler_owner:
            trigger = await visible(caller, trigger_id)
        if not (caller.id == trigger.handler_owner if trigger.handler_owner else caller.is_admin):
            raise Forbidden("Only the handler's owner can call back")
        if not key or not key.strip():
            raise InvalidRequest("A callback needs an Idempotency-Key header", "missing_idempotency_key")
        slot, content = _digest((status, key.encode(errors="replace"))), _digest(said)

        why = f"{trigger_id} was reversed at its user's wish"
        reset = await trust.resetting(trigger.trust_id, caller.id, why) if trigger.trust_id else []

        def accept(now: Trigger) -> Revised | None:
            if slot in now.callbacks:
                if now.callbacks[slot] != content:
                    raise WrongState(
                        "idempotency_conflict", "This Idempotency-Key was used with another body"
                    )
                return None
            require_step(now, status)
            now = replace(
                now, status=status, due_at=None, callbacks=now.callbacks | {slot: content}, **changes
            )
            return now, reset if now.reversal and now.reversal.user_intent else ()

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


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]
