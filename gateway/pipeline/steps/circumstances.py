"""Finds out `now` and `labels` for this one call, so that no verdict which reads them is ever reused."""

from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.policy.labels import Labels
from gateway.protocol.call import Result


def circumstances(labels: Labels) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        call.circumstances = await labels.circumstances(call.plan, call.request.caller.principal)
        call.record.labels = tuple((call.circumstances or {}).get("labels", ()))
        return await next(call)

    return OptionalStep(step, lambda plan: plan.varies)
