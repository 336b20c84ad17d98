"""Judges the call's arguments by the rules. One that holds the call is for the approval step to act on."""

from gateway.pipeline.call import Next, ToolCall
from gateway.policy.arguments import over_arguments
from gateway.policy.model import HOLDING
from gateway.policy.verdict import denial
from gateway.protocol.call import Result


async def judge(call: ToolCall, next: Next) -> Result:
    verdict = call.plan.fixed
    if verdict is None or verdict.effect in HOLDING:  # an approver must be shown arguments that can be read
        verdict = await over_arguments(call.request.arguments, call.plan.verdict, call.circumstances)
    call.verdict, call.record.rule = verdict, verdict.rule.name if verdict.rule else None
    call.record.confirm = verdict.effect == "confirm"
    if verdict.effect == "deny":
        raise denial(verdict)
    return await next(call)
