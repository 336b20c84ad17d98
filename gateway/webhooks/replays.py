"""Sending a trigger again: who may, when it can work, and for a handler's whole backlog."""

from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, RequestError, WrongState
from gateway.base.principal import Principal
from gateway.store.contract import Schedule, Store, Unschedule
from gateway.webhooks.handlers import Handlers
from gateway.webhooks.triggers import Revised, Trigger, Triggers, index_of, require_step

QUEUE = "handler-replays"


class Replays:
    def __init__(
        self, attempts: int, handlers: Handlers, triggers: Triggers, store: Store, clock: Clock
    ) -> None:
        self._attempts = attempts
        self._handlers = handlers
        self._triggers = triggers
        self._store = store
        self._clock = clock

    def attempts_left(self, trigger: Trigger) -> int:
        return max(self._attempts - trigger.failures, 0) if trigger.status == "pending" else 0

    def objection(self, caller: Principal, handler_id: str, owner: str | None) -> str | None:
        """Why a caller cannot replay that handler's triggers."""
        try:
            self._require_allowed(caller, handler_id, owner)
        except RequestError as error:
            return str(error)
        return None

    async def replay(self, caller: Principal, trigger: Trigger) -> Trigger:
        self._require_allowed(caller, trigger.handler_id, trigger.handler_owner)
        return await self._triggers.change(trigger.id, self._revived) or trigger

    async def replay_if_dead(self, caller: Principal, trigger: Trigger) -> bool:
        """False if it is no longer dead."""
        self._require_allowed(caller, trigger.handler_id, trigger.handler_owner)
        was_dead = False

        def revive(now: Trigger) -> Revised | None:
            nonlocal was_dead
            return self._revived(now) if (was_dead := now.status == "dead") else None

        await self._triggers.change(trigger.id, revive)
        return was_dead

    def of_backlog(self, handler_id: str) -> Schedule:
        """A job that replays the handler's dead letters, to commit with the change that enables it."""
        now = self._clock.now()
        return Schedule(QUEUE, f"{handler_id} {now}", now)

    async def send_backlog(self, job: str) -> None:
        handler_id, asked_at = job.split()

        def revive(trigger: Trigger) -> Revised | None:
            was_dead = trigger.dead_at is not None and trigger.dead_at.timestamp() <= float(asked_at)
            return self._revived(trigger) if was_dead else None

        await self._handlers.refresh()
        async for trigger in self._triggers.records.every(index_of("dead", None, handler_id)):
            if (entry := self._handlers.entries.get(handler_id)) is None or entry.handler.disabled_at:
                break
            await self._triggers.change(trigger.id, revive)
        await self._store.commit([Unschedule(QUEUE, job)])

    def _require_allowed(self, caller: Principal, handler_id: str, owner: str | None) -> None:
        if not caller.is_admin and caller.id != owner:
            raise Forbidden("Only the handler's owner or an admin can replay a trigger")
        if (entry := self._handlers.entries.get(handler_id)) is None:
            raise WrongState("handler_unavailable", "The handler is gone")
        if handler_id in self._handlers.stopped:
            raise WrongState("handler_unavailable", "The handler has stopped, with its owner")
        if entry.handler.disabled_at:
            remedy = "an admin must enable it" if entry.objection_to(caller) else "enable it first"
            raise WrongState("handler_unavailable", f"The handler is disabled; {remedy}")

    def _revived(self, trigger: Trigger) -> Revised | None:
        """One that has attempts left keeps its count, and has the next now."""
        require_step(trigger, "pending")
        now, is_spent = self._clock.moment(), not self.attempts_left(trigger)
        if not is_spent and trigger.due_at is not None and trigger.due_at <= now:
            return None  # an attempt is about to be made, or is under way
        failures = 0 if is_spent else trigger.failures
        return replace(trigger, status="pending", failures=failures, due_at=now, dead_at=None, note=None), ()
