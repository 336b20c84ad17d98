"""Notes what shadow rules would have done. It changes nothing."""

from msgspec import Raw

from gateway.activity.events import Shadow
from gateway.pipeline.call import Next, OptionalStep, ToolCall
from gateway.policy.arguments import over_arguments
from gateway.policy.conditions import Variables
from gateway.policy.plan import Plan
from gateway.protocol.call import Result
from gateway.protocol.errors import RpcError


async def shadows_of(plan: Plan, arguments: Raw, circumstances: Variables | None) -> tuple[Shadow, ...]:
    try:
        found = await over_arguments(arguments, plan.shadowed, circumstances)
    except (RpcError, ValueError):  # only a rule that decides may refuse arguments that cannot be read
        found = plan.shadowed(None, circumstances)
    return tuple(Shadow(rule, effect) for rule, effect in found.items())


async def _step(call: ToolCall, next: Next) -> Result:
    call.record.shadow = await shadows_of(call.plan, call.request.arguments, call.circumstances)
    return await next(call)


shadow = OptionalStep(_step, lambda plan: plan.has_shadow)
