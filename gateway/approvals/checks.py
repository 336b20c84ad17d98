"""Whether a held call is still the one that its approvers are shown, and may still run."""

from msgspec.structs import replace

from gateway.api.routes import ApiError
from gateway.approvals.decision import Case, Stale
from gateway.approvals.voiding import Depth
from gateway.auth.revocations import Revocations
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.catalog.builtin import BuiltinTool
from gateway.catalog.lists import Catalog
from gateway.catalog.target import Target
from gateway.policy.arguments import over_arguments
from gateway.policy.rulebook import InForce, Subject
from gateway.protocol.call import GATEWAY, Call, Caller
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.tools import definition_digest, description_of
from gateway.upstream.errors import Unavailable
from gateway.upstream.lists.listing import EMPTY, TOOLS, Listing
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.server import Upstream

_GONE = "The tool is no longer offered"


class ApprovalChecks:
    """Both methods raise Stale, with the reason, if the decision is void."""

    def __init__(self, catalog: Catalog, policy: InForce, revocations: Revocations, clock: Clock) -> None:
        self._catalog = catalog
        self._policy = policy
        self._revocations = revocations
        self._clock = clock

    async def while_open(self, case: Case, depth: Depth) -> None:
        """As its requester would find things. It starts no process, and what cannot be found out passes."""
        caller, basis = replace(GATEWAY, principal=await self._requester(case, depth == "fresh")), case.basis
        if basis is not None:
            capabilities = client_capabilities(basis.capabilities, "modern")
            caller = Caller(caller.principal, basis.version, capabilities, session=basis.session)
        provider = await self._check_locally(case, caller)
        if isinstance(provider, Upstream) and depth != "local":
            # Another process may have held it by a newer list than the one that is cached here.
            since = self._clock.now() if depth == "fresh" else case.decision.created_at.timestamp()
            if listing := await provider.tools_since(caller, since, own=basis is not None and basis.own_list):
                await self._check_policy(case, _unchanged(case, provider, listing).subject, caller.principal)

    async def before_run(self, case: Case, caller: Caller) -> Target | BuiltinTool:
        """As the caller that has come to collect it finds things. Raises Unavailable if it must wait."""
        await self._requester(case, afresh=True)
        if isinstance(provider := await self._check_locally(case, caller), BuiltinTool):
            return provider
        await provider.health.settled()
        if provider.health.state == "down":
            raise provider.health.unavailable()
        target = await self._confirmed(case, provider, caller)
        await self._requester(case, afresh=True)  # all of it again, since that list may have taken a while
        await self._check_locally(case, caller)
        await self._check_policy(case, target.subject, caller.principal)
        return target

    async def _confirmed(self, case: Case, upstream: Upstream, caller: Caller) -> Target:
        if case.run is not None:  # a server that is waiting for an answer may be unable to give its list
            return _unchanged(
                case, upstream, (await upstream.listing(TOOLS, caller, "known")).listing or EMPTY
            )
        try:
            return _unchanged(case, upstream, await upstream.tools_for_call(caller))
        except Unavailable:
            if case.basis is None or case.basis.definition is not None:
                raise
            return _unchanged(case, upstream, EMPTY)  # it was held unlisted, so there is nothing to confirm

    async def _requester(self, case: Case, afresh: bool) -> Principal:
        if (requester := await self._revocations.current(case.requester, afresh=afresh)) is None:
            raise Stale("The credential that asked for it was revoked or removed")
        return requester

    async def _check_locally(self, case: Case, caller: Caller) -> Upstream | BuiltinTool:
        """All that takes no word from the server."""
        held, basis = case.decision, case.basis
        if (builtin := self._catalog.builtin(caller, held.tool)) is not None:
            await self._check_handler(case, builtin, caller)
            await self._check_policy(case, builtin.subject, caller.principal)
            return builtin
        if (upstream := self._catalog.upstreams.get(held.upstream)) is None:
            raise (
                Stale("The action no longer has a handler") if held.handler_id else Stale(_GONE, denied=True)
            )
        if case.destination not in (None, upstream.destination):
            raise Stale(f"The upstream '{upstream.name}' has changed its address, command or credentials")
        if basis is not None:
            subject = Subject("tools", held.tool, held.upstream, basis.hints, basis.definition is not None)
            await self._check_policy(case, subject, caller.principal)
        return upstream

    async def _check_handler(self, case: Case, tool: BuiltinTool, caller: Caller) -> None:
        if case.decision.handler_id is None:
            return
        try:
            route = await tool.vet(Call(caller, "tools/call", {"arguments": case.decision.arguments}))
        except ApiError:
            route = None
        if route is None or route.handler_id != case.decision.handler_id:
            raise Stale("The action no longer has the handler that was named")
        if case.destination not in (None, route.destination):
            raise Stale("The action's handler has changed its address")

    async def _check_policy(self, case: Case, subject: Subject, principal: Principal) -> None:
        held, plan = case.decision, self._policy.rulebook.plan(subject, principal)
        verdict = plan.fixed or await over_arguments(held.arguments, plan.verdict)
        if verdict.effect == "deny":
            raise Stale("Policy now denies this call", denied=True)
        if verdict.effect == "approve" and (rule := verdict.rule) is not None:
            terms = [(set(each.approvers), each.quorum, each.owner_may_approve) for each in (rule, held)]
            if terms[0] != terms[1]:
                raise Stale(
                    "Policy has changed who must approve this call, so it has to be made again", denied=True
                )


def _unchanged(case: Case, upstream: Upstream, listing: Listing) -> Target:
    name = case.decision.tool.removeprefix(upstream.name + SEPARATOR)
    target = Target(TOOLS, upstream, name, listing.by_name.get(name))
    if target.entry is None and (name in listing.withheld or upstream.settings.unlisted_tools != "forward"):
        raise Stale(_GONE, denied=True)
    if case.basis is None:  # the description is all that was kept of its tool
        same = description_of(target.definition) == case.decision.description
    else:
        same = definition_digest(target.definition) == case.basis.definition
    if not same:
        raise Stale("The tool's definition has changed")
    return target
