"""Finds out `now` and `labels` for this one call, so that no verdict which reads them is ever reused."""

from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.pipeline.request_state import RequestStates
from gateway.policy.labels import Labels
from gateway.protocol.call import Result


def circumstances(labels: Labels, states: RequestStates) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        begun = call.plan.subject.name if states.is_answer(call) else None
        call.circumstances = await labels.circumstances(call.plan, call.request.caller.principal, begun=begun)
        call.record.labels = tuple((call.circumstances or {}).get("labels", ()))
        return await next(call)

    return OptionalStep(step, lambda plan: plan.varies)
