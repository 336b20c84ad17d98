"""Counts the call against the policy's `rate_limits`."""

from gateway.catalog.target import Target
from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.pipeline.request_state import RequestStates
from gateway.policy.rate_limits import RateLimits
from gateway.protocol.call import Result
from gateway.protocol.fields import require


def rate_limit(limits: RateLimits, states: RequestStates) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        request, tool = call.request, call.tool
        is_answer = isinstance(tool, Target) and states.open(request, tool) is not None
        state = require(request.params, "requestState", str) if is_answer else None
        await limits.charge(call.plan.limits, request.caller.principal, state)
        return await next(call)

    return OptionalStep(step, lambda plan: bool(plan.limits))
