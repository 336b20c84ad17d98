"""Counts the call against the policy's `rate_limits`."""

from contextlib import suppress

from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.pipeline.request_state import RequestStates
from gateway.policy.arguments import over_arguments
from gateway.policy.rate_limits import RateLimits
from gateway.protocol.call import Result
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import require


def rate_limit(limits: RateLimits, states: RequestStates) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        request = call.request
        state = require(request.params, "requestState", str) if states.is_answer(call) else None
        counted = call.plan.limits
        if any(limit.when for limit in counted):
            with suppress(RpcError):  # arguments that cannot be read count against every limit
                counted = await over_arguments(request.arguments, call.plan.limits_for, call.circumstances)
        await limits.charge(counted, request.caller.principal, state)
        return await next(call)

    return OptionalStep(step, lambda plan: bool(plan.limits))
