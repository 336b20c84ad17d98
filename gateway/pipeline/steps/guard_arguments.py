"""Puts the arguments before their guards. From here on, everyone sees them as those have left them."""

from gateway.catalog.target import Target
from gateway.guards.arguments import guarded
from gateway.guards.inspector import Inspector, blocked
from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.protocol.call import Result


def guard_arguments(inspector: Inspector) -> OptionalStep:
    async def step(call: ToolCall, next: Next) -> Result:
        plan, record = call.plan, call.record
        fixed = call.tool.fixed if isinstance(call.tool, Target) else {}
        call.request, inspection = await guarded(
            inspector, plan.argument_guards, call.request, plan.subject, fixed
        )
        record.call, block = call.request, inspection.block
        if inspection.findings:
            record.note(inspection.findings)
        if block is None:
            record.withholds_arguments = False
            return await next(call)
        # Later guards have not seen them.
        record.withholds_arguments = not block.is_masked or block.guard != plan.argument_guards[-1].name
        raise blocked(block, "this call's arguments", "no")

    return OptionalStep(step, lambda plan: bool(plan.argument_guards))
