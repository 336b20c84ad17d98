"""`subscriptions/listen`: the stream on which a modern client hears of changes."""

import asyncio
from collections import deque
from contextlib import AsyncExitStack, suppress
from typing import Annotated

from msgspec import Meta, Struct, field

from gateway.approvals.feed import DecisionFeed
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.catalog.changes import Changes
from gateway.pipeline.router import Router
from gateway.protocol.call import Call, Caller, Notify, Result
from gateway.protocol.errors import NoAnswer, RpcError, missing_capability
from gateway.protocol.fields import Fields, fields_of, raw, require, with_meta
from gateway.protocol.messages import Notification, RequestId
from gateway.protocol.tasks import TERMINAL, status_of
from gateway.protocol.versions import SUBSCRIPTION_KEY, TASKS_EXTENSION
from gateway.upstream.adapters.polling import poll_interval

MAX_SUBSCRIPTIONS = 256  # resources or tasks, per stream or session


class _Filter(Struct, rename="camel", omit_defaults=True):
    tools_list_changed: bool = False
    prompts_list_changed: bool = False
    resources_list_changed: bool = False
    resource_subscriptions: Annotated[list[str], Meta(max_length=MAX_SUBSCRIPTIONS)] = []
    task_ids: Annotated[list[str], Meta(max_length=MAX_SUBSCRIPTIONS)] = []
    decisions: bool = field(default=False, name="mcp-gateway/decisions")

    def lists(self) -> set[str]:
        flags = (self.tools_list_changed, self.prompts_list_changed, self.resources_list_changed)
        return {name for name, flag in zip(("tools", "prompts", "resources"), flags, strict=True) if flag}


class Subscriptions:
    def __init__(self, router: Router, changes: Changes, decisions: DecisionFeed, clock: Clock) -> None:
        self._router = router
        self._changes = changes
        self._decisions = decisions
        self._clock = clock
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        """End every stream with a result, which tells its client that nothing broke."""
        self._stopping.set()

    async def listen(self, call: Call, request_id: RequestId) -> Result:
        wanted, caller, tag = require(call.params, "notifications", _Filter), call.caller, raw(request_id)
        if wanted.task_ids and not caller.capabilities.tasks:
            raise missing_capability({"extensions": {TASKS_EXTENSION: {}}})
        lists = wanted.lists() & (await self._router.offer(caller)).announces
        agreed = _Filter("tools" in lists, "prompts" in lists, "resources" in lists, [], [], wanted.decisions)
        methods = {f"notifications/{name}/list_changed" for name in lists}
        early: deque[Notification] | None = deque(maxlen=2 * MAX_SUBSCRIPTIONS)  # nothing may precede the ack

        def send(notification: Notification) -> None:
            if early is not None:
                early.append(notification)
            else:
                call.notify(
                    Notification(notification.method, with_meta(notification.params, SUBSCRIPTION_KEY, tag))
                )

        async with AsyncExitStack() as undo:
            undo.callback(self._changes.listen(caller, lambda n: send(n) if n.method in methods else None))
            if wanted.decisions:
                undo.enter_context(self._decisions.notifying(caller, send, asked=True))
            for uri in dict.fromkeys(wanted.resource_subscriptions):
                with suppress(RpcError):  # the acknowledgement leaves it out
                    undo.callback(await self._router.watch(caller, uri, send))
                    agreed.resource_subscriptions.append(uri)
            pollers = Background()
            undo.push_async_callback(pollers.close)
            for task_id in dict.fromkeys(wanted.task_ids):
                with suppress(RpcError):
                    task = await self._task(caller, task_id)
                    pollers.spawn(self._follow(caller, task_id, task, send), expected=(RpcError,))
                    agreed.task_ids.append(task_id)
            missed, early = early or (), None
            send(Notification("notifications/subscriptions/acknowledged", fields_of(notifications=agreed)))
            for notification in missed:
                send(notification)
            await self._stopping.wait()
        return Result(with_meta({}, SUBSCRIPTION_KEY, tag))

    async def _task(self, caller: Caller, task_id: str) -> Fields:
        return (await self._router.handle(Call(caller, "tasks/get", fields_of(taskId=task_id)))).fields

    async def _follow(self, caller: Caller, task_id: str, task: Fields, send: Notify) -> None:
        """Polling is the one way that works for every server of either era."""
        send(Notification("notifications/tasks", task))
        while status_of(task) not in TERMINAL:
            await self._clock.sleep(poll_interval(task))
            with suppress(NoAnswer):
                if task != (task := await self._task(caller, task_id)):
                    send(Notification("notifications/tasks", task))
