"""Whether a held call is still the one that its approvers are shown, and may still run."""

from msgspec import Raw
from msgspec.structs import replace

from gateway.approvals.deciders import deciders_under, suffice
from gateway.approvals.decision import Basis, DecisionRecord, Stale
from gateway.approvals.executions import call_record_of
from gateway.approvals.voiding import Depth
from gateway.auth.revocations import WITHDRAWN, Revocations
from gateway.base.clock import Clock
from gateway.base.errors import RequestError
from gateway.base.principal import Principal
from gateway.catalog.builtin import BuiltinTool, BuiltinTools
from gateway.catalog.target import Target
from gateway.catalog.upstream_tool import UpstreamTool, UpstreamTools
from gateway.guards.arguments import guarded
from gateway.guards.inspector import Inspector
from gateway.pipeline.call import Tool, ToolCall
from gateway.pipeline.content import ContentFilters
from gateway.pipeline.steps.budget import charges_for
from gateway.policy.arguments import over_arguments
from gateway.policy.budgets import Budgets
from gateway.policy.conditions import Variables
from gateway.policy.current import CurrentPolicy
from gateway.policy.labels import Labels
from gateway.policy.over_budget import approvable_budgets, with_budgets, worded
from gateway.policy.plan import Plan, Subject
from gateway.protocol.call import GATEWAY, Call, Caller
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import opened
from gateway.protocol.tools import definition_digest, description_of

GONE = "The tool is no longer offered"
REDEFINED = "The tool's definition has changed"


class ApprovalChecks:
    """Each method raises Stale, with the reason, if the decision is void."""

    def __init__(
        self,
        builtins: BuiltinTools,
        upstream_tools: UpstreamTools,
        content: ContentFilters,
        policy: CurrentPolicy,
        labels: Labels,
        budgets: Budgets,
        inspector: Inspector,
        revocations: Revocations,
        clock: Clock,
    ) -> None:
        self._builtins = builtins
        self._upstream_tools = upstream_tools
        self._content = content
        self._policy = policy
        self._labels = labels
        self._budgets = budgets
        self._inspector = inspector
        self._revocations = revocations
        self._clock = clock

    async def requester(self, record: DecisionRecord, *, afresh: bool = True) -> Principal:
        """With the rights that its credential now gives."""
        requester = await self._revocations.current(record.requester, afresh=afresh)
        if self._revocations.was_disabled(record.requester, since=record.decision.created_at):
            raise Stale("The person behind it was disabled")
        if requester is None:
            raise Stale("The credential that asked for it was revoked or removed")
        return requester

    async def while_open(self, record: DecisionRecord, depth: Depth) -> None:
        """As its requester would find things. It starts no process, and what cannot be found out passes."""
        requester, basis = await self.requester(record, afresh=depth == "fresh"), record.basis
        caller = caller_of(requester, basis)
        tool = await self._check_locally(record, caller)
        if isinstance(tool, UpstreamTool) and depth != "local":
            # Another process may have held it by a newer list than the one that is cached here.
            since = self._clock.now() if depth == "fresh" else record.decision.created_at.timestamp()
            if target := await tool.listed_since(caller, since, own=basis is not None and basis.own_list):
                await self._check_policy(record, _unchanged(record, target).subject, requester)

    async def before_run(self, record: DecisionRecord, request: Call) -> ToolCall:
        """Resolves and judges an approved call again, as the caller that runs it finds things.
        Raises Refusal if it cannot be sent just now."""
        caller = request.caller
        await self.requester(record)
        found = await self._check_locally(record, caller)
        if isinstance(found, UpstreamTool):
            async with self._content.errors(caller, found.unlisted().subject):
                found = await found.reached_by(caller)
                tool: Tool = _unchanged(record, await _as_listed(record, found, caller))
            await self.requester(record)  # all of it again, since that list may have taken a while
            await self._check_locally(record, caller)
            await self._check_policy(record, tool.subject, caller.principal)
            request = replace(request, destination=found.destination)
        else:
            tool, request = found, replace(request, destination=record.decision.handler_id)
        plan, held = tool.plan(self._policy.rulebook, caller.principal), record.decision
        call = ToolCall(request, tool, plan, call_record_of(request, record))
        call.circumstances = await self._circumstances(record, plan, caller.principal)
        call.approved_over = tuple(quote.budget for quote in held.budgets if quote.over)
        if record.run is None:
            await self._check_newer_guards(record, call)
            await self._check_budgets(call)
        if await self._revocations.current(caller.principal, afresh=True) is None:
            raise Refusal("denied", WITHDRAWN)
        return call

    async def _check_newer_guards(self, record: DecisionRecord, call: ToolCall) -> None:
        passed = record.basis.guards if record.basis else ()
        if newer := [guard for guard in call.plan.argument_guards if guard.fingerprint not in passed]:
            fixed = call.tool.fixed if isinstance(call.tool, Target) else {}
            _, inspection = await guarded(self._inspector, newer, call.request, call.plan.subject, fixed)
            call.record.note(inspection.findings)
            inspection.refuse_change("it would change them")
            if block := inspection.block:
                raise Stale(f"The guard '{block.guard}' is new, and does not pass the arguments: {block.why}")

    async def _check_budgets(self, call: ToolCall) -> None:
        """An approval does not cover going over a budget that its approver saw room in."""
        if unapproved := approvable_budgets(call.plan).difference(call.approved_over):
            for quote in await self._budgets.quotes(await charges_for(call)):
                if quote.over and quote.budget in unapproved:
                    raise Stale(f"{worded(quote)}. It was approved when there was enough")

    async def _check_locally(self, record: DecisionRecord, caller: Caller) -> UpstreamTool | BuiltinTool:
        """All that takes no word from the server."""
        held, basis = record.decision, record.basis
        if (builtin := self._builtins.find(caller, held.tool)) is not None:
            await require_same_handler(builtin, caller, held.arguments, held.handler_id, record.destination)
            await self._check_policy(record, builtin.subject, caller.principal)
            return builtin
        if (tool := self._upstream_tools.find(held.upstream, held.tool)) is None:
            raise (
                Stale("The action no longer has a handler") if held.handler_id else Stale(GONE, denied=True)
            )
        require_same_upstream(tool, record.destination)
        if (fixed := tool.unlisted().fixed) and (given := opened(held.arguments)) | fixed != given:
            raise Stale("The arguments that the gateway fixes for the tool have changed")
        if basis is not None:
            await self._check_policy(record, record.subject, caller.principal)
        return tool

    async def _check_policy(self, record: DecisionRecord, subject: Subject, principal: Principal) -> None:
        held, plan = record.decision, self._policy.rulebook.plan(subject, principal)
        circumstances = await self._circumstances(record, plan, principal)
        verdict = plan.fixed or await over_arguments(held.arguments, plan.verdict, circumstances)
        if verdict.effect == "deny":
            raise Stale("Policy now denies this call", denied=True)
        if not (verdict := with_budgets(verdict, plan, held.budgets)).holds:
            return
        needed = deciders_under(verdict, principal)
        # Of several things that held it, one may have lapsed.
        if not (suffice(held.deciders, needed) and (record.held_by or suffice(needed, held.deciders))):
            raise Stale(
                "Policy has changed who must approve this call, so it has to be made again", denied=True
            )

    async def _circumstances(
        self, record: DecisionRecord, plan: Plan, principal: Principal
    ) -> Variables | None:
        """The labels under which its arguments were written count even once they have gone."""
        held = record.decision
        return await self._labels.circumstances(
            plan, principal, held.labels, held.tool if record.run else None
        )


def caller_of(requester: Principal, basis: Basis | None) -> Caller:
    if basis is None:
        return replace(GATEWAY, principal=requester)
    return Caller(
        requester, basis.version, client_capabilities(basis.capabilities, "modern"), session=basis.session
    )


def require_same_upstream(tool: UpstreamTool, destination: str | None) -> None:
    if destination not in (None, tool.destination):
        raise Stale(
            f"The upstream '{tool.upstream.name}' has changed its address, command or credentials, "
            "or the gateway has a new `secret`"
        )


async def require_same_handler(
    tool: BuiltinTool, caller: Caller, arguments: Raw, handler_id: str | None, destination: str | None
) -> None:
    if handler_id is None:
        return
    try:
        route = await tool.vet(Call(caller, "tools/call", {"arguments": arguments}, destination=handler_id))
    except RequestError:
        route = None
    if route is None or route.handler_id != handler_id:
        raise Stale("The action no longer has the handler that was named")
    if destination not in (None, route.destination):
        raise Stale("The action's handler has changed its address")


async def _as_listed(record: DecisionRecord, tool: UpstreamTool, caller: Caller) -> Target:
    if record.run is not None:  # a server that is waiting for an answer may be unable to give its list
        return await tool.last_listed(caller)
    try:
        return await tool.listed_now(caller)
    except Refusal:
        if record.basis is None or record.basis.definition is not None:
            raise
        return tool.unlisted()  # as it was held, so there is nothing to confirm


def _unchanged(record: DecisionRecord, target: Target) -> Target:
    if target.status == "unaccepted":
        raise Stale(REDEFINED)
    if target.status != "callable":
        raise Stale(GONE, denied=True)
    if record.basis is None:  # the description is all that was kept of its tool
        same = description_of(target.definition) == record.decision.description
    else:
        same = definition_digest(target.definition) == record.basis.definition
    if not same:
        raise Stale(REDEFINED)
    return target
