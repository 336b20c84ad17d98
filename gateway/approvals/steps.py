"""The two places where approvals meet the pipeline."""

from collections.abc import Awaitable, Sequence

from msgspec.structs import asdict, replace

from gateway.approvals.request import ApprovalRequest
from gateway.approvals.service import Approvals, resumes_decision
from gateway.catalog.target import Target
from gateway.pipeline.call import Next, OptionalStep, Step, ToolCall
from gateway.pipeline.steps.budget import charges_for
from gateway.policy.budgets import Budgets, Quote
from gateway.policy.labels import Labels
from gateway.policy.over_budget import OverBudget, with_budgets
from gateway.protocol.call import Result


def resume(approvals: Approvals) -> Step:
    """The answer to an approved call's question is no new call. It is judged again before it goes on."""

    def step(call: ToolCall, next: Next) -> Awaitable[Result]:
        if resumes_decision(call.request) and call.tool.governed:
            return approvals.resume(call.request, call.plan.subject.name, call.record)
        return next(call)

    return step


def hold(approvals: Approvals, labels: Labels, budgets: Budgets) -> OptionalStep:
    """A held call leaves the pipeline here. Once it is approved, it enters the `execute` steps by itself."""

    def step(call: ToolCall, next: Next) -> Awaitable[Result]:
        assert call.verdict is not None, "the policy step comes first"
        return holding(call, next) if call.verdict.holds or call.plan.budgets else next(call)

    async def holding(call: ToolCall, next: Next) -> Result:
        """Only a reservation can tell for certain that a call is over a budget, so that comes back here."""
        assert call.verdict is not None
        try:
            held = await submit(call, await quotes_for(call)) if call.verdict.holds else None
            return held or await next(call)
        except OverBudget as over:
            if over.can_be_approved and (held := await submit(call, over.quotes)):
                return held
            raise

    async def quotes_for(call: ToolCall) -> list[Quote]:
        """A later round of a call that trust has let pass is paid for."""
        return [] if "requestState" in call.request.params else await budgets.quotes(await charges_for(call))

    async def submit(call: ToolCall, quotes: Sequence[Quote]) -> Result | None:
        assert call.verdict is not None
        request = ApprovalRequest(
            call.plan,
            call.tool.definition,
            with_budgets(call.verdict, call.plan, quotes),
            await labels.of(call.request.caller.principal.id),
            tuple(quotes),
        )
        return await approvals.submit(call.request, await _with_destination(request, call), call.record)

    return OptionalStep(step, lambda plan: plan.may_hold)


async def _with_destination(request: ApprovalRequest, call: ToolCall) -> ApprovalRequest:
    if isinstance(tool := call.tool, Target):
        own_list = tool.upstream.has_own_tools(call.request.caller)
        return replace(request, destination=tool.upstream.destination, own_list=own_list)
    route = await tool.vet(call.request)
    return request if route is None else replace(request, **asdict(route))
