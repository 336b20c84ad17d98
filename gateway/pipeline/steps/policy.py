"""Judges the call's arguments by the rules. One that holds the call is for the approval step to act on."""

from collections.abc import Awaitable

from gateway.pipeline.call import Next, ToolCall
from gateway.policy.arguments import over_arguments
from gateway.policy.model import HOLDING
from gateway.policy.verdict import Verdict, denial
from gateway.protocol.call import Result


def judge(call: ToolCall, next: Next) -> Awaitable[Result]:
    verdict = call.plan.fixed
    if verdict is None or verdict.effect in HOLDING:  # an approver must be shown arguments that can be read
        if (arguments := call.short_arguments()) is None:
            return _judge_long(call, next)
        verdict = call.plan.verdict(arguments, call.circumstances)
    return next(_judged(call, verdict))


async def _judge_long(call: ToolCall, next: Next) -> Result:
    verdict = await over_arguments(call.request.arguments, call.plan.verdict, call.circumstances)
    return await next(_judged(call, verdict))


def _judged(call: ToolCall, verdict: Verdict) -> ToolCall:
    call.verdict, call.record.rule = verdict, verdict.rule.name if verdict.rule else None
    call.record.confirm = verdict.effect == "confirm"
    if verdict.effect == "deny":
        raise denial(verdict)
    return call
