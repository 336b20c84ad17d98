"""Refuses a call whose credential was withdrawn while the steps before this one waited."""

from gateway.auth.revocations import WITHDRAWN, Revocations
from gateway.pipeline.call import Next, Step, ToolCall
from gateway.protocol.call import Result
from gateway.protocol.errors import Refusal


def still_authorized(revocations: Revocations) -> Step:
    async def step(call: ToolCall, next: Next) -> Result:
        if await revocations.current(call.request.caller.principal) is None:
            raise Refusal("denied", WITHDRAWN)
        return await next(call)

    return step
