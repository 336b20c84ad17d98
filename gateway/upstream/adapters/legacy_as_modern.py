"""Gives a modern caller what a legacy server cannot by itself: `input_required`, tasks and error codes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol.call import INTERACTIVE_METHODS, Call, Question, Result, answers_in
from gateway.protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    RESOURCE_NOT_FOUND,
    URL_ELICITATION_REQUIRED,
    PeerError,
    missing_capability,
)
from gateway.protocol.fields import Fields, fields_of, opened, raw, read, require, without
from gateway.protocol.messages import ErrorBody
from gateway.protocol.tasks import TERMINAL, modern_task, status_of
from gateway.protocol.tools import ToolTraits
from gateway.upstream.adapters.connection import Connection
from gateway.upstream.adapters.suspended import SuspendedCalls

# The requestState of a call that has ended, and starts again once its URLs have been visited.
_AFTER_VISIT = "after-visit"
# How long `tasks/get` waits for the question of a task that says it has one.
QUESTION_WAIT_SECONDS = 2.0


class LegacyAsModern:
    def __init__(self, suspended_calls: SuspendedCalls) -> None:
        self._suspended_calls = suspended_calls

    async def call(self, connection: Callable[[], Connection], call: Call, tool: ToolTraits | None) -> Result:
        """`connection` is not taken for a retry, which needs none."""
        if call.method.startswith("tasks/"):
            return Result(await self._task(connection(), call))
        if call.caller.era == "legacy":  # it can be asked directly, except in an approved call
            return await (
                connection().call(call, tool) if call.ask else self._interactive(connection, call, tool)
            )
        try:
            return await self._interactive(connection, call, tool)
        except PeerError as error:
            if error.code == RESOURCE_NOT_FOUND and call.method == "resources/read":
                raise PeerError(INVALID_PARAMS, error.message, opened(error.data) | _uri(call)) from None
            if error.code == URL_ELICITATION_REQUIRED and call.method in INTERACTIVE_METHODS:
                return _visits(call, error)
            if error.code in (RESOURCE_NOT_FOUND, URL_ELICITATION_REQUIRED):  # no longer allowed
                raise PeerError(INVALID_PARAMS, error.message, error.data) from None
            raise

    async def _interactive(
        self, connection: Callable[[], Connection], call: Call, tool: ToolTraits | None
    ) -> Result:
        if call.method not in INTERACTIVE_METHODS:
            return await connection().call(call, tool)
        state, answers = read(call.params.get("requestState"), str), answers_in(call)
        if state == _AFTER_VISIT:
            if any(read(answer.get("action"), str) != "accept" for answer in answers.values()):
                raise PeerError(
                    INTERNAL_ERROR, "The server needs a visit to its URL first, which was declined"
                )
        elif state is not None:
            return await self._suspended_calls.resume(state, call)
        if not call.caller.capabilities.answers_questions:
            return await connection().call(call, tool)
        # Taken only as the call begins, since until then it is idle, and could be evicted.
        return await self._suspended_calls.start(call, lambda each: connection().call(each, tool))

    async def _task(self, connection: Connection, call: Call) -> Fields:
        # A legacy task's questions come on the stream of a `tasks/result` request, which is suspended here.
        handle = f"{connection.key!r} {require(call.params, 'taskId', str)}"
        collecting = self._suspended_calls.peek(handle)
        if call.method == "tasks/update":
            if collecting is not None:
                collecting.answer(answers_in(call))
            return {}
        if call.method == "tasks/cancel":
            self._suspended_calls.abandon(handle)
            with suppress(PeerError):  # a legacy server refuses once the task has ended; a modern one may not
                await connection.call(call)
            return {}
        task = modern_task((await connection.call(call)).fields)
        if status_of(task) in TERMINAL:
            return await self._final_state(connection, call, task, handle)
        collecting = self._suspended_calls.peek(handle)
        if collecting is not None and collecting.task.done() and status_of(task) == "input_required":
            self._suspended_calls.abandon(handle)  # it timed out before this question
            collecting = None
        if collecting is None and status_of(task) == "input_required":
            collecting = self._suspended_calls.begin(replace(call, method="tasks/result"), connection.call)
            self._suspended_calls.suspend(handle, collecting)
            with suppress(TimeoutError):
                await asyncio.wait_for(collecting.attend(call), QUESTION_WAIT_SECONDS)
        if collecting is not None and collecting.questions:
            return task | fields_of(status="input_required", inputRequests=collecting.questions)
        return task | fields_of(status="working")

    async def _final_state(self, connection: Connection, call: Call, task: Fields, handle: str) -> Fields:
        self._suspended_calls.abandon(handle)
        if status_of(task) == "cancelled":
            return task
        try:
            result = await connection.call(replace(call, method="tasks/result"))
        except PeerError as error:
            return task | fields_of(status="failed", error=ErrorBody.of(error))
        return task | fields_of(status="completed", result=result.fields | fields_of(resultType="complete"))


def _uri(call: Call) -> Fields:
    return {"uri": call.params.get("uri", raw(None))}


def _visits(call: Call, error: PeerError) -> Result:
    wanted = read(opened(error.data).get("elicitations"), list[Raw])
    if not wanted:
        raise PeerError(INTERNAL_ERROR, error.message, error.data)
    if not call.caller.capabilities.url:
        raise missing_capability({"elicitation": {"url": {}}})
    questions = {
        f"visit{number}": Question("elicitation/create", without(opened(params), "elicitationId"))
        for number, params in enumerate(wanted, start=1)
    }
    return Result(fields_of(inputRequests=questions, requestState=_AFTER_VISIT), "input_required")
