"""Tasks as revision 2025-11-25 has them, on top of the modern ones."""

import asyncio
import base64
import math
from contextlib import suppress

from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.pipeline.router import Router
from gateway.pipeline.tasks import TaskStore
from gateway.protocol.call import Call, Question
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import Fields, fields_of, is_object, raw, read, require, with_meta, without
from gateway.protocol.shapes import legacy_result
from gateway.protocol.tasks import TERMINAL, legacy_task, status_of
from gateway.protocol.versions import FIRST_WITH_TASKS, RELATED_TASK_KEY, SERVER_INFO_KEY
from gateway.store.contract import StoreError
from gateway.upstream.adapters.polling import await_task


class LegacyTasks:
    def __init__(self, router: Router, tasks: TaskStore, clock: Clock) -> None:
        self._router = router
        self._tasks = tasks
        self._clock = clock

    async def create(self, call: Call) -> Fields:
        """A `tools/call` that asks for a task gets one, even if its server answers at once."""
        version = call.caller.version
        advertised = version >= FIRST_WITH_TASKS and self._router.offers_tasks(call.caller)
        if not advertised or not is_object(call.params["task"]):
            return legacy_result(
                await self._router.handle(replace(call, params=without(call.params, "task"))), version
            )
        result = await self._router.handle(_taking_tasks(call))
        if result.kind != "task":
            try:
                return fields_of(task=legacy_task(await self._tasks.finished(call.caller, result)))
            except StoreError:  # the tool has run, so its result in the wrong shape beats none
                return legacy_result(result, version)
        meta = {"_meta": result.fields["_meta"]} if "_meta" in result.fields else {}
        return with_meta(fields_of(task=legacy_task(result.fields)) | meta, SERVER_INFO_KEY, None)

    async def handle(self, call: Call) -> Fields:
        call = _taking_tasks(call)
        if call.method == "tasks/list":
            return await self._list(call)
        task_id = require(call.params, "taskId", str)
        if call.method == "tasks/result":
            return await self._result(call, task_id)
        task = await self._get(call, task_id)
        if call.method == "tasks/cancel":
            if status_of(task) in TERMINAL:
                raise RpcError(INVALID_PARAMS, f"The task cannot be cancelled: it has {status_of(task)}")
            await self._router.handle(call)
            # A modern server may finish it anyway. Here, a cancelled task stays cancelled.
            task = without(task, "inputRequests") | fields_of(status="cancelled")
            await self._tasks.settle(call.caller, task_id, task)
        return legacy_task(task)

    async def _get(self, call: Call, task_id: str) -> Fields:
        return (
            await self._router.handle(
                Call(call.caller, "tasks/get", fields_of(taskId=task_id), reservation=call.reservation)
            )
        ).fields

    async def _result(self, call: Call, task_id: str) -> Fields:
        related = raw({"taskId": task_id})

        async def ask(question: Question) -> Fields:
            assert call.ask
            answer = await call.ask(
                Question(question.method, with_meta(question.params, RELATED_TASK_KEY, related))
            )
            return with_meta(answer, RELATED_TASK_KEY, None)

        # It ends with the task's record or the session, whichever goes first.
        result = await await_task(
            replace(call, ask=ask), call.params, self._router.handle, self._clock, math.inf
        )
        return with_meta(legacy_result(result, call.caller.version), RELATED_TASK_KEY, related)

    async def _list(self, call: Call) -> Fields:
        async def state(task_id: str) -> Fields | None:
            with suppress(RpcError):  # its server has forgotten it
                return legacy_task(await self._get(call, task_id))
            return None

        try:
            after = base64.urlsafe_b64decode(read(call.params.get("cursor"), str) or "").decode()
        except ValueError:
            raise RpcError(INVALID_PARAMS, "Invalid cursor") from None
        task_ids, position = await self._tasks.owned(call.caller, after or None)
        tasks = [task for task in await asyncio.gather(*map(state, task_ids)) if task]
        return fields_of(
            tasks=tasks, nextCursor=position and base64.urlsafe_b64encode(position.encode()).decode()
        )


def _taking_tasks(call: Call) -> Call:
    return replace(call, caller=replace(call.caller, capabilities=call.caller.capabilities.with_tasks()))
