"""Works off each handler's queue: attempt, wait, attempt again, and in the end give up."""

import asyncio
import random
from contextlib import suppress
from functools import partial

import structlog
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.protocol.fields import encode
from gateway.settings.webhooks import Webhooks
from gateway.store.contract import Conflict, Delete, Store, Unschedule
from gateway.store.due import DueJobs
from gateway.webhooks.backlog import Backlog
from gateway.webhooks.envelope import Callbacks, TriggerEnvelope, signed_headers
from gateway.webhooks.handlers import SWEEPS, Handler, HandlerRecord, Handlers
from gateway.webhooks.sender import Attempt, Sender
from gateway.webhooks.slack import slack_message
from gateway.webhooks.triggers import (
    FOLLOWS,
    MAX_KEPT_ATTEMPTS,
    Revised,
    Trigger,
    Triggers,
    index_of,
    queue_of,
)

log = structlog.get_logger()

# A lease outlasts an attempt's timeout by this, which is the time to store its outcome.
LEASE_MARGIN_SECONDS = 6.0
CLOSE_SECONDS = 2.0
MAX_JITTER_SECONDS = 5.0  # added to a wait at random, so that what failed together returns apart
GONE = 410
_DISABLED = "Its handler is disabled, having answered 410"


class Dispatcher:
    def __init__(
        self,
        settings: Webhooks,
        handlers: Handlers,
        triggers: Triggers,
        backlog: Backlog,
        sender: Sender,
        base_url: str,
        store: Store,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._handlers = handlers
        self._triggers = triggers
        self._backlog = backlog
        self._sender = sender
        self._base_url = base_url
        self._store = store
        self._clock = clock
        self._lease = settings.timeout + LEASE_MARGIN_SECONDS
        self._workers: dict[str, DueJobs] = {}
        self._sweeps = DueJobs(store, SWEEPS, self._dead_letter_all, clock, lease=60, at_once=4)
        self._closing = Background()

    def start(self) -> None:
        self._sweeps.start()
        self._handlers.changed.connect(self._match_workers)
        self._match_workers()

    async def close(self) -> None:
        """An attempt that is cut off is made again when its lease ends."""
        self._handlers.changed.disconnect(self._match_workers)
        await asyncio.gather(*(jobs.close(CLOSE_SECONDS) for jobs in (self._sweeps, *self._workers.values())))
        await self._closing.close()
        await self._sender.close()

    def _match_workers(self) -> None:
        for handler_id in self._workers.keys() - self._handlers.entries.keys():
            self._closing.spawn(self._workers.pop(handler_id).close(self._lease))
        for handler_id in self._handlers.entries.keys() - self._workers.keys():
            jobs = self._workers[handler_id] = DueJobs(
                self._store,
                queue_of(handler_id),
                partial(self._serve, handler_id),
                self._clock,
                lease=self._lease,
                at_once=self._settings.concurrency,
            )
            jobs.start()

    async def _serve(self, handler_id: str, trigger_id: str) -> None:
        trigger, version = await self._triggers.records.get(trigger_id)
        if trigger is None:
            await self._store.commit([Unschedule(queue_of(handler_id), trigger_id)])
            return
        if (entry := self._handlers.entries.get(handler_id)) and entry.handler.disabled_at:
            await self._handlers.refresh()  # another process may have just enabled it, and replayed this
            entry = self._handlers.entries.get(handler_id)
        if entry is None or trigger.due_at is None or trigger.due_at > self._clock.moment(0.001):
            await self._triggers.change(trigger_id, lambda now: (now, ()))  # puts its job right
        elif handler_id in self._handlers.stopped:
            await self._dead_letter(trigger, "Its handler has stopped, with its owner")
        elif entry.handler.disabled_at:
            await self._set_aside(entry.handler, trigger, version)
        elif trigger.failures >= len(self._settings.retry_schedule):
            await self._dead_letter(trigger, f"All {trigger.failures} attempts failed")
        else:
            attempt = await self._attempt(entry, trigger)
            if attempt.status == GONE:
                await self._handlers.disable(handler_id)
            await self._triggers.change(trigger_id, partial(self._after, attempt))

    async def _attempt(self, entry: HandlerRecord, trigger: Trigger) -> Attempt:
        url, secrets = self._handlers.destination(entry)
        if secrets is None:
            return Attempt(
                self._clock.moment(), error="the gateway's `secret` has changed; rotate the handler's"
            )
        here = f"{self._base_url}/v1/triggers/{trigger.id}"
        envelope = TriggerEnvelope(
            trigger_id=trigger.id,
            idempotency_key=trigger.idempotency_key,
            type=trigger.type,
            action=trigger.action,
            created_at=trigger.created_at,
            principal=trigger.principal,
            decision_id=trigger.decision_id,
            data=trigger.data,
            callbacks=Callbacks(f"{here}/complete", f"{here}/reverse"),
        )
        body = encode(slack_message(envelope) if entry.handler.format == "slack" else envelope)
        headers = signed_headers(secrets, trigger.idempotency_key, body, self._clock.now())
        return await self._sender.send(url, headers, body)

    def _after(self, attempt: Attempt, trigger: Trigger) -> Revised:
        trigger = replace(trigger, attempts=(*trigger.attempts, attempt)[-MAX_KEPT_ATTEMPTS:])
        if attempt.succeeded and trigger.status in FOLLOWS["delivered"]:
            return replace(trigger, status="delivered", due_at=None, dead_at=None, note=None), ()
        if trigger.status != "pending":  # as when a callback came first, which wins
            return trigger, ()
        if attempt.status == GONE:
            return self._triggers.killed(trigger, _DISABLED)
        waits = self._settings.retry_schedule
        wait = max(waits[min(trigger.failures, len(waits) - 1)], attempt.retry_after or 0)
        due = self._clock.moment(wait + random.uniform(0, min(wait / 2, MAX_JITTER_SECONDS)))
        return replace(trigger, failures=trigger.failures + 1, due_at=due), ()

    async def _set_aside(self, handler: Handler, trigger: Trigger, version: str) -> None:
        """An event from after its handler was disabled goes quietly, since one may come with every call."""
        assert handler.disabled_at is not None
        if trigger.type == "action" or trigger.created_at < handler.disabled_at:
            await self._dead_letter(trigger, _DISABLED)
        elif await self._backlog.admit(handler, len(trigger.data)):
            killed = partial(self._triggers.killed, note=_DISABLED, announce=False)
            await self._triggers.change(
                trigger.id, lambda now: killed(now) if now.status == "pending" else None
            )
        else:
            with suppress(Conflict):
                dropped = Delete(self._triggers.records.name, trigger.id, version)
                await self._store.commit([dropped, Unschedule(queue_of(handler.id), trigger.id)])

    async def _dead_letter(self, trigger: Trigger, note: str) -> None:
        changed = await self._triggers.change(
            trigger.id, lambda now: self._triggers.killed(now, note) if now.status == "pending" else None
        )
        if changed is not None and changed.status == "dead":
            log.warning("trigger is dead", trigger_id=trigger.id, handler=trigger.handler_id, reason=note)

    async def _dead_letter_all(self, sweep: str) -> None:
        await self._handlers.refresh()
        entry = self._handlers.entries.get(handler_id := sweep.split()[0])
        if entry is None or entry.handler.disabled_at:
            async for trigger in self._triggers.records.every(index_of("pending", None, handler_id)):
                if entry is None:
                    await self._dead_letter(trigger, "Its handler was removed")
                elif trigger.attempts:  # the others are due, and so go into the backlog by themselves
                    await self._dead_letter(trigger, _DISABLED)
        await self._store.commit([Unschedule(SWEEPS, sweep)])
