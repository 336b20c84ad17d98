"""Follows a task to its end, for a caller that wants the result rather than the task."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.protocol.call import Call, Handler, Result
from gateway.protocol.errors import INTERNAL_ERROR, NoAnswer, PeerError, RpcError
from gateway.protocol.fields import Fields, opened, raw, read, size_of, without
from gateway.protocol.messages import ErrorBody
from gateway.protocol.tasks import TERMINAL, status_of
from gateway.upstream.adapters.answers import gather_answers
from gateway.upstream.errors import OutcomeUnknown, UpstreamError

POLL_SECONDS = 0.5  # unless the server suggests its own interval
POLL_BOUNDS = (0.05, 10.0)
RETRY_SECONDS = (0.1, 0.5, 2, 5, 10, 15)


def poll_interval(task: Fields) -> float:
    suggested = read(task.get("pollIntervalMs"), float)
    shortest, longest = POLL_BOUNDS
    return POLL_SECONDS if suggested is None else min(max(suggested / 1000, shortest), longest)


async def poll(get: Callable[[], Awaitable[Result]], clock: Clock) -> Result:
    """Asking about a task changes nothing, so a passing fault need not end it."""
    for pause in RETRY_SECONDS:
        with suppress(UpstreamError, NoAnswer):
            return await get()
        await clock.sleep(pause)
    return await get()


async def await_task(
    call: Call,
    task: Fields,
    send: Handler,
    clock: Clock,
    patience: float,
    *,
    abandon: Background | None = None,
) -> Result:
    """Put the task's questions to the caller, and return its result or raise its error.

    With `abandon`, a task that is no longer awaited is cancelled, since nobody else knows of it.
    """
    caller = replace(call.caller, capabilities=call.caller.capabilities.with_tasks())
    named = {"taskId": task.get("taskId", raw(None))}

    last_size = 0

    async def request(method: str, **params: object) -> Result:
        nonlocal last_size
        if call.reservation is not None:
            call.reservation.remove(last_size)  # the last answer is done with
        extra, last_size = {key: raw(value) for key, value in params.items()}, 0
        result = await send(Call(caller, method, named | extra, reservation=call.reservation))
        last_size = size_of(result.fields)
        return result

    async def cancel() -> None:
        with suppress(RpcError, UpstreamError):
            await request("tasks/cancel")

    answered: set[str] = set()
    deadline = clock.now() + patience
    try:
        while (
            status_of(task := (polled := await poll(partial(request, "tasks/get"), clock)).fields)
            not in TERMINAL
        ):
            if questions := without(opened(task.get("inputRequests")), *answered):
                await request("tasks/update", inputResponses=await gather_answers(call, questions))
                answered.update(questions)
                deadline = clock.now() + patience
            elif clock.now() >= deadline:
                raise OutcomeUnknown(f"did not finish its task within {patience:g} s")
            else:
                await clock.sleep(poll_interval(task))
    except (Exception, asyncio.CancelledError):
        if abandon is not None:
            abandon.spawn(cancel())
        raise
    if status_of(task) == "completed":
        return Result(without(opened(task.get("result")), "resultType"), boxed=polled.boxed)
    if error := read(task.get("error"), ErrorBody):
        raise error.as_error()
    reason = read(task.get("statusMessage"), str)
    raise PeerError(
        INTERNAL_ERROR, f"The task ended as {status_of(task)}" + (f": {reason}" if reason else "")
    )
