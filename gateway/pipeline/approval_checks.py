"""Whether a held call is still the one that its approvers are shown, and may still run."""

from msgspec.structs import replace

from gateway.api import ApiError
from gateway.approvals.decision import Case, Stale
from gateway.auth.revocations import Revocations
from gateway.builtin import BuiltinTool
from gateway.pipeline.catalog import Catalog
from gateway.pipeline.target import Target
from gateway.policy.arguments import over_arguments
from gateway.policy.rulebook import InForce, Subject
from gateway.principal import Principal
from gateway.protocol.call import GATEWAY, Call, Caller
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.tools import definition_digest, description_of
from gateway.upstream.lists import Freshness

_GONE = "The tool is no longer offered"


class ApprovalChecks:
    """Both methods raise Stale, with the reason, if the decision is void."""

    def __init__(self, catalog: Catalog, policy: InForce, revocations: Revocations) -> None:
        self._catalog = catalog
        self._policy = policy
        self._revocations = revocations

    async def while_open(self, case: Case, afresh: bool) -> None:
        """As its requester would find things. It starts no process, and what cannot be found out passes."""
        caller = replace(GATEWAY, principal=await self._requester(case, afresh))
        if (basis := case.basis) is not None:
            capabilities = client_capabilities(basis.capabilities, "modern")
            caller = Caller(caller.principal, basis.version, capabilities, session=basis.session)
        await self._tool(case, caller, "fresh" if afresh else "known", may_open=False)

    async def before_run(self, case: Case, caller: Caller) -> Target | BuiltinTool:
        """As the caller that has come to collect it finds things."""
        await self._requester(case, afresh=True)
        # A server that is waiting for an answer may not be able to give its list.
        return await self._tool(case, caller, "known" if case.run else "fresh", may_open=True)

    async def _requester(self, case: Case, afresh: bool) -> Principal:
        if (requester := await self._revocations.current(case.requester, afresh=afresh)) is None:
            raise Stale("The credential that asked for it was revoked or removed")
        return requester

    async def _tool(
        self, case: Case, caller: Caller, freshness: Freshness, *, may_open: bool
    ) -> Target | BuiltinTool:
        held, basis = case.decision, case.basis
        if (builtin := self._catalog.builtin(caller, held.tool)) is not None:
            await self._check_handler(case, builtin, caller)
            await self._check_policy(case, builtin.subject, caller.principal)
            return builtin
        if (upstream := self._catalog.upstreams.get(held.upstream)) is None:
            raise (
                Stale("The action no longer has a handler") if held.handler_id else Stale(_GONE, denied=True)
            )
        if basis is not None:  # first what takes no word from the server
            if basis.destination != upstream.destination:
                raise Stale(f"The upstream '{upstream.name}' has changed its address, command or credentials")
            subject = Subject("tools", held.tool, held.upstream, basis.hints, basis.definition is not None)
            await self._check_policy(case, subject, caller.principal)
        target = await self._catalog.find_held(caller, upstream, held.tool, freshness, may_open=may_open)
        if target is None or target.standing == "withheld":
            raise Stale(_GONE, denied=True)
        if basis is None and (target.entry or target.standing != "unknown"):
            await self._check_policy(case, target.subject, caller.principal)
        if target.standing == "unknown":
            return target
        if basis is None:  # the description is all that was kept of its tool
            same = description_of(target.definition) == held.description
        else:
            same = definition_digest(target.definition) == basis.definition
        if not same:
            raise Stale("The tool's definition has changed")
        return target

    async def _check_handler(self, case: Case, tool: BuiltinTool, caller: Caller) -> None:
        if case.decision.handler_id is None:
            return
        try:
            route = await tool.vet(Call(caller, "tools/call", {"arguments": case.decision.arguments}))
        except ApiError:
            route = None
        if route is None or route.handler_id != case.decision.handler_id:
            raise Stale("The action no longer has the handler that was named")
        if case.basis is not None and route.destination != case.basis.destination:
            raise Stale("The action's handler has changed its address")

    async def _check_policy(self, case: Case, subject: Subject, principal: Principal) -> None:
        held, plan = case.decision, self._policy.rulebook.plan(subject, principal)
        verdict = plan.fixed or await over_arguments(held.arguments, plan.verdict)
        if verdict.effect == "deny":
            raise Stale("Policy now denies this call", denied=True)
        if verdict.effect == "approve" and (rule := verdict.rule) is not None:
            terms = [(set(each.approvers), each.quorum, each.owner_may_approve) for each in (rule, held)]
            if terms[0] != terms[1]:
                raise Stale("Policy now wants other approvers or another quorum for this call", denied=True)
