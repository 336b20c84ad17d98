"""Finds out `now` and `labels` for this one call, so that no verdict which reads them is ever reused."""

from gateway.catalog.target import Target
from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.pipeline.request_state import RequestStates
from gateway.policy.labels import Labels
from gateway.protocol.call import Result


def circumstances(labels: Labels, states: RequestStates) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        is_answer = isinstance(call.tool, Target) and states.open(call.request, call.tool) is not None
        begun = call.plan.subject.name if is_answer else None
        call.circumstances = await labels.circumstances(call.plan, call.request.caller.principal, begun=begun)
        call.record.labels = tuple((call.circumstances or {}).get("labels", ()))
        return await next(call)

    return OptionalStep(step, lambda plan: plan.varies)
