"""The path of every `tools/call`: its steps, in order, inside its activity record."""

from msgspec.structs import asdict, replace

from gateway.activity.events import Outcome
from gateway.activity.recorder import Recorder, Trail, outcome_of
from gateway.api.routes import ApiError
from gateway.approvals.checks import ApprovalChecks
from gateway.approvals.decision import Case
from gateway.approvals.receipts import not_sent
from gateway.approvals.service import Desk, Request, resumes_decision
from gateway.auth.revocations import Revocations
from gateway.base.lockstep import Lockstep
from gateway.catalog.builtin import BuiltinTool, error_result
from gateway.catalog.lists import Catalog
from gateway.catalog.target import Target
from gateway.pipeline.forwarding import Invoker
from gateway.policy.arguments import over_arguments
from gateway.policy.rate_limits import RateLimits
from gateway.policy.rulebook import InForce, Plan, Verdict, denial
from gateway.protocol.call import Call, Caller, Handler, Result, refusal_result, require_plain_keys
from gateway.protocol.errors import INVALID_PARAMS, Denied, Refusal, RpcError
from gateway.protocol.fields import is_object, require
from gateway.protocol.headers import check_param_headers
from gateway.upstream.errors import Unavailable
from gateway.upstream.lists.listing import TOOLS

Tool = Target | BuiltinTool
_WITHDRAWN = "The credential of this request was revoked or removed"


class ToolCalls:
    def __init__(
        self,
        catalog: Catalog,
        policy: InForce,
        limits: RateLimits,
        desk: Desk,
        checks: ApprovalChecks,
        revocations: Revocations,
        invoker: Invoker,
        recorder: Recorder,
    ) -> None:
        self._catalog = catalog
        self._policy = policy
        self._limits = limits
        self._desk = desk
        self._checks = checks
        self._revocations = revocations
        self._invoker = invoker
        self._recorder = recorder
        self._lockstep = Lockstep()

    async def call(self, call: Call) -> Result:
        """However the steps end, one event is stored before the caller hears of it."""
        if not self._recorder.has_room:
            return refusal_result(
                Refusal("upstream_unavailable", "The gateway cannot record calls right now")
            )
        trail = Trail(call)
        try:
            with self._lockstep:
                result = await self._steps(call, trail)
                await self._lockstep
            outcome = outcome_of(result)
        except Refusal as refusal:
            result, outcome = refusal_result(refusal), outcome_of(refusal)
        except ApiError as error:
            result, outcome = error_result(error), "tool_error"
        except BaseException as error:
            stored = self._recorder.record(trail, outcome_of(error))
            if isinstance(error, Exception):  # a cancelled call has nobody left to answer
                await stored
            raise
        await self._recorder.record(trail, outcome, result)
        return result

    async def _steps(self, call: Call, trail: Trail) -> Result:
        """Resolve, limit, policy, approval, invoke. A step that raises refuses the call."""
        tool, plan = await self._resolve(call, trail)
        if plan is None:
            return await self._invoke(tool, trail, call)
        if resumes_decision(call):  # which is judged again before it goes on
            return await self._desk.resume(call, tool.subject.name, trail)
        if plan.limits:
            continues = self._invoker.upstream_state(call, tool) if isinstance(tool, Target) else None
            await self._limits.charge(
                plan.limits,
                call.caller.principal,
                None if continues is None else require(call.params, "requestState", str),
            )
        await self._lockstep
        verdict = await _judge(plan, call)
        await self._lockstep
        trail.rule = verdict.rule.name if verdict.rule else None
        if verdict.effect == "deny":
            raise denial(verdict)
        if verdict.effect == "approve":
            request = await _request(call, tool, plan, verdict)
            if (result := await self._desk.submit(call, request, trail)) is not None:
                return result
        return await self._invoke(tool, trail, call)

    async def _resolve(self, call: Call, trail: Trail) -> tuple[Tool, Plan | None]:
        """The plan is None for a tool outside the rules."""
        name, caller = require(call.params, "name", str), call.caller
        tool = self._catalog.builtin(caller, name) or await self._catalog.find(TOOLS, caller, name)
        subject = tool.subject
        trail.upstream, trail.tool, trail.hints = subject.upstream, subject.name, subject.hints
        trail.listed = subject.listed
        if isinstance(tool, Target) and tool.standing != "callable":
            tool.require_callable(name, self._policy.rulebook, caller.principal)
        plan = self._policy.rulebook.plan(subject, caller.principal) if tool.governed else None
        if plan is not None and not plan.usable:
            trail.rule = plan.barred_by
            raise Denied(INVALID_PARAMS, TOOLS.unknown(name))
        require_plain_keys(call.params)
        if not is_object(call.arguments):
            raise RpcError(INVALID_PARAMS, "The parameter 'arguments' must be an object")
        if call.mirrored is not None and isinstance(tool, Target) and tool.traits is not None:
            check_param_headers(tool.traits.mirrored, call.params, call.mirrored)
        return tool, plan

    async def _invoke(self, tool: Tool, trail: Trail, call: Call) -> Result:
        if await self._revocations.is_withdrawn(call.caller.principal):
            raise Refusal("denied", _WITHDRAWN)
        return await (self._invoker.invoke(call, tool) if isinstance(tool, Target) else tool.run(call, trail))

    async def prepare_approved(self, caller: Caller, case: Case) -> Handler:
        """An approved call is resolved and judged again, and then takes the same last step."""
        try:
            tool = await self._checks.before_run(case, caller)
        except Unavailable as error:
            cause = f"The server '{case.decision.upstream}' {error}"
            raise not_sent(case, "upstream_unavailable", cause) from None
        destination = tool.upstream.destination if isinstance(tool, Target) else None
        if await self._revocations.current(caller.principal, afresh=True) is None:
            raise not_sent(case, "denied", _WITHDRAWN)

        async def send(call: Call) -> Result:
            trail = Trail(call, decision_id=case.decision.id)
            return await self._invoke(tool, trail, replace(call, destination=destination))

        return send

    async def turned_away(self, calls: list[Call], outcome: Outcome) -> None:
        """Record calls that a frontend refused before they got here, unless they come as a flood."""
        if self._recorder.keeps_up:
            for stored in [self._recorder.record(Trail(call), outcome) for call in calls]:
                await stored


async def _judge(plan: Plan, call: Call) -> Verdict:
    if plan.fixed is not None and plan.fixed.effect != "approve":
        return plan.fixed

    return await over_arguments(call.arguments, plan.verdict)


async def _request(call: Call, tool: Tool, plan: Plan, verdict: Verdict) -> Request:
    assert verdict.rule is not None
    request = Request(tool.subject, tool.definition, verdict.rule, verdict.unevaluated, plan.facts)
    if isinstance(tool, Target):
        return replace(
            request, destination=tool.upstream.destination, own_list=tool.upstream.has_own_tools(call.caller)
        )
    route = await tool.vet(call)
    return request if route is None else replace(request, **asdict(route))
