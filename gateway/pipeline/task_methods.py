"""`tasks/get`, `tasks/update` and `tasks/cancel`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from gateway.auth.revocations import IsWithdrawn
from gateway.catalog.resources import ResourceRoutes
from gateway.pipeline.content import ContentFilters
from gateway.pipeline.tasks import TaskStore, unknown_task
from gateway.policy.labels import Labels
from gateway.protocol.call import Call, Caller, Result
from gateway.protocol.capabilities import NO_CAPABILITIES, client_capabilities
from gateway.protocol.endpoint import Endpoint
from gateway.protocol.errors import Refusal, RpcError, missing_capability
from gateway.protocol.fields import fields_of, require
from gateway.protocol.tasks import TERMINAL, status_of
from gateway.protocol.versions import MODERN, TASKS_EXTENSION
from gateway.store.contract import StoreError
from gateway.store.reconciler import Unfinished
from gateway.upstream.registry import UpstreamRegistry

# Serves the tasks that are not an upstream's. None if the id is not one of them, or not the caller's.
OwnTasks = Callable[[Call], Awaitable[Result | None]]


class TaskMethods:
    def __init__(
        self,
        tasks: TaskStore,
        own_tasks: OwnTasks,
        upstreams: UpstreamRegistry,
        content: ContentFilters,
        resources: ResourceRoutes,
        labels: Labels,
    ) -> None:
        self._tasks = tasks
        self._own_tasks = own_tasks
        self._upstreams = upstreams
        self._content = content
        self._resources = resources
        self._labels = labels

    async def handle(self, call: Call) -> Result:
        if not call.caller.capabilities.tasks:
            raise missing_capability({"extensions": {TASKS_EXTENSION: {}}})
        task_id = require(call.params, "taskId", str)
        if result := await self._own_tasks(call):
            return result
        task = await self._tasks.load(call.caller, task_id)
        named = fields_of(taskId=task_id)
        if task.final is not None:
            await self._labels.pass_on(call.caller.principal, task.labels, task_id)
            return Result(task.final | named if call.method == "tasks/get" else {}, boxed=task.boxed)
        if (upstream := self._upstreams.by_name.get(task.upstream or "")) is None:
            raise unknown_task(task_id)
        upstream = await upstream.for_caller(call.caller, to_cancel=call.method == "tasks/cancel")
        await upstream.health.settled()
        capabilities = client_capabilities(task.capabilities, "modern")
        creator = replace(call.caller, version=task.version, capabilities=capabilities, session=task.session)
        onward = replace(call, caller=creator, params=call.params | {"taskId": task.upstream_id})
        result = await self._content.call(upstream, onward, task.subject)
        if status_of(result.fields) in TERMINAL:
            result = await self._resources.hand_out(call.caller, upstream, result)
            with suppress(StoreError):
                await self._tasks.mark_ended(task_id)
        return Result(result.fields | named if "taskId" in result.fields else result.fields, boxed=task.boxed)

    async def cancel_all(self, is_withdrawn: IsWithdrawn) -> None:
        unreached = False
        async for running in self._tasks.running():
            if await is_withdrawn(running.principal):
                caller = Caller(
                    running.principal, MODERN, NO_CAPABILITIES.with_tasks(), Endpoint(running.endpoint)
                )
                try:
                    with suppress(RpcError):  # its server has ended or forgotten it
                        await self.handle(Call(caller, "tasks/cancel", fields_of(taskId=running.id)))
                    await self._tasks.mark_ended(running.id)
                except Refusal as refusal:
                    unreached |= refusal.code != "connection_required"
        if unreached:
            raise Unfinished
