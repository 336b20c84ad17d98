"""The two places where approvals meet the pipeline."""

from collections.abc import Awaitable

from msgspec.structs import asdict, replace

from gateway.approvals.service import ApprovalRequest, Approvals, resumes_decision
from gateway.catalog.target import Target
from gateway.pipeline.call import Next, OptionalStep, Step, ToolCall
from gateway.protocol.call import Result


def resume(approvals: Approvals) -> Step:
    """The answer to an approved call's question is no new call. It is judged again before it goes on."""

    def step(call: ToolCall, next: Next) -> Awaitable[Result]:
        if resumes_decision(call.request) and call.tool.governed:
            return approvals.resume(call.request, call.plan.subject.name, call.record)
        return next(call)

    return step


def hold(approvals: Approvals) -> OptionalStep:
    """A held call leaves the pipeline here. Once it is approved, it enters the `execute` steps by itself."""

    def step(call: ToolCall, next: Next) -> Awaitable[Result]:
        assert call.verdict is not None, "the policy step comes first"
        return submit(call, next) if call.verdict.effect == "approve" else next(call)

    async def submit(call: ToolCall, next: Next) -> Result:
        result = await approvals.submit(call.request, await _request_for(call), call.record)
        return await next(call) if result is None else result

    return OptionalStep(step, lambda plan: plan.may_hold)


async def _request_for(call: ToolCall) -> ApprovalRequest:
    tool, plan, verdict = call.tool, call.plan, call.verdict
    assert verdict is not None and verdict.rule is not None
    request = ApprovalRequest(plan.subject, tool.definition, verdict.rule, verdict.unevaluated, plan.facts)
    if isinstance(tool, Target):
        own_list = tool.upstream.has_own_tools(call.request.caller)
        return replace(request, destination=tool.upstream.destination, own_list=own_list)
    route = await tool.vet(call.request)
    return request if route is None else replace(request, **asdict(route))
