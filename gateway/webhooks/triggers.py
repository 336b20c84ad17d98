"""Triggers in the store: one for each thing that one handler is to be told."""

import secrets
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from gateway.auth.identities import Identities
from gateway.base.clock import Clock
from gateway.base.errors import WrongState
from gateway.base.principal import Principal
from gateway.protocol.fields import encode, raw
from gateway.settings.webhooks import EventName
from gateway.store.contract import Put, Schedule, Store, Unschedule, Write, time_rank
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table, index
from gateway.webhooks.handlers import Handler, Handlers
from gateway.webhooks.sender import Attempt

Status = Literal["pending", "delivered", "completed", "reversed", "dead"]
# What each status can follow. A callback may overtake the answer to the attempt that caused it.
FOLLOWS: dict[Status, tuple[Status, ...]] = {
    "delivered": ("pending", "dead"),  # it may be given up while an attempt is under way
    "completed": ("pending", "delivered"),
    "reversed": ("pending", "delivered", "completed"),
    "dead": ("pending",),
    "pending": ("dead", "pending"),
}
MAX_KEPT_ATTEMPTS = 50
NULL = Raw(b"null")


class Reversal(Struct, frozen=True):
    reason: str | None
    user_intent: bool
    time: datetime


class Trigger(Struct, frozen=True, kw_only=True):
    id: str
    status: Status = "pending"
    type: str  # "action", or the event's name
    action: str | None = None
    handler_id: str
    handler_owner: str | None
    admins_only: bool = False  # an event that its handler gets by an admin's right
    principal: str | None
    decision_id: str | None = None
    trust_id: str | None = None  # what a reversal with user intent resets
    idempotency_key: str
    data: Raw
    created_at: datetime
    attempts: tuple[Attempt, ...] = ()
    failures: int = 0  # since it was made or replayed
    due_at: datetime | None = None  # of its next attempt, or after the last, of its death
    dead_at: datetime | None = None
    note: str | None = None  # why it is dead
    result: Raw = field(default_factory=lambda: NULL)  # a Raw default has no JSON Schema
    reversal: Reversal | None = None
    callbacks: dict[str, str] = {}  # each one accepted: a digest of its Idempotency-Key, and one of its body
    users: tuple[str, ...] = ()  # who own the agents among its parties, and so see it too

    def viewers(self) -> set[str]:
        return {*self.parties(), *self.users}

    def parties(self) -> set[str]:
        if self.admins_only:
            return set()
        return {name for name in (self.handler_owner, self.action and self.principal) if name}


Revised = tuple[Trigger, Sequence[Write]]


def require_step(trigger: Trigger, status: Status) -> None:
    if trigger.status not in FOLLOWS[status]:
        raise WrongState(
            "wrong_status", f"The trigger is {trigger.status}, and not {' or '.join(FOLLOWS[status])}"
        )


def queue_of(handler_id: str) -> str:
    """A queue for each handler, so that one that hangs is in nobody else's way."""
    return f"triggers:{handler_id}"


def index_of(status: Status | None, viewer: str | None, handler_id: str | None) -> str:
    """None stands for any."""
    if handler_id is None:
        return index(status, viewer and f"principal {viewer}")
    return index(status, f"handler {handler_id} for {viewer}" if viewer else f"handler {handler_id}")


def indexes_of(trigger: Trigger) -> dict[str, str]:
    names = [
        index_of(status, viewer, handler_id)
        for status in (None, trigger.status)
        for viewer in (None, *trigger.viewers())
        for handler_id in (None, trigger.handler_id)
    ]
    return dict.fromkeys(names, time_rank(trigger.created_at.timestamp()))


async def users_of(identities: Identities, parties: Collection[str | None]) -> tuple[str, ...]:
    return tuple(sorted({known.owner for known in (await identities.among(parties)).values() if known.owner}))


class Triggers:
    def __init__(self, handlers: Handlers, retention: float, store: Store, clock: Clock) -> None:
        self.records = Table(store, "triggers", Trigger)
        self._handlers = handlers
        self._retention = retention
        self._store = store
        self._clock = clock

    def new(self, handler: Handler, kind: str, data: Raw, **about: Any) -> tuple[Trigger, list[Write]]:
        """The writes are for the commit of whatever causes it."""
        name, now = secrets.token_hex(12), self._clock.moment()
        trigger = Trigger(
            id=f"trg_{name}",
            type=kind,
            handler_id=handler.id,
            handler_owner=handler.owner,
            admins_only=handler.serves_all and kind != "action",
            idempotency_key=f"idem_{name}",
            data=data,
            created_at=now,
            due_at=now,
            **about,
        )
        return trigger, self._writes(trigger, None)

    def announcing(
        self, event: EventName, data: Callable[[], Any], may_see: Callable[[Principal], bool], **about: Any
    ) -> list[Write]:
        told = [entry for entry in self._handlers.subscribers.get(event, ()) if may_see(entry.viewer)]
        encoded, writes = raw(data()) if told else NULL, []
        for entry in told:
            users = (entry.viewer.owner,) if entry.viewer.owner else ()
            writes += self.new(entry.handler, event, encoded, users=users, **about)[1]
        return writes

    @retry_on_conflict
    async def change(self, trigger_id: str, revise: Callable[[Trigger], Revised | None]) -> Trigger | None:
        """`revise` may be called again, if another change comes first."""
        trigger, version = await self.records.get(trigger_id)
        if trigger is None or (revised := revise(trigger)) is None:
            return trigger
        await self._store.commit([*self._writes(revised[0], version), *revised[1]])
        return revised[0]

    def killed(self, trigger: Trigger, note: str, *, announce: bool = True) -> Revised:
        dead = replace(trigger, status="dead", due_at=None, dead_at=self._clock.moment(), note=note)
        if trigger.type == "trigger.dead" or not announce:
            return dead, ()
        shown = ("id", "type", "action", "handler_id", "principal", "created_at", "note")
        return dead, self.announcing(
            "trigger.dead",
            lambda: {"trigger_id": dead.id, **{name: getattr(dead, name) for name in shown}},
            lambda viewer: viewer.is_admin or viewer.id in dead.parties(),
            principal=dead.principal,
            decision_id=dead.decision_id,
        )

    def _writes(self, trigger: Trigger, version: str | None) -> list[Write]:
        indexes = indexes_of(trigger)
        queue = queue_of(trigger.handler_id)
        if trigger.due_at is None:
            expires = self._clock.now() + self._retention
            return [
                Put(self.records.name, trigger.id, encode(trigger), version, expires, indexes),
                Unschedule(queue, trigger.id),
            ]
        record = Put(self.records.name, trigger.id, encode(trigger), version, None, indexes)
        return [record, Schedule(queue, trigger.id, trigger.due_at.timestamp())]
