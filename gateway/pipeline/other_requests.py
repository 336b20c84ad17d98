"""Policy for a prompt or a resource. These take no steps and have no event, so the log has what is noted."""

import structlog
from msgspec import Raw
from msgspec.structs import replace

from gateway.base.principal import Principal
from gateway.guards.arguments import guarded
from gateway.guards.inspector import Inspector, blocked, log_findings
from gateway.pipeline.resource_access import may_read
from gateway.pipeline.steps.shadow import shadows_of
from gateway.policy.arguments import over_arguments
from gateway.policy.conditions import Variables
from gateway.policy.current import CurrentPolicy
from gateway.policy.labels import Labels
from gateway.policy.plan import Plan, Subject
from gateway.policy.verdict import denial
from gateway.protocol.call import Call, Caller
from gateway.protocol.fields import fields_of, opened, raw, without

log = structlog.get_logger()


class OtherRequests:
    def __init__(self, policy: CurrentPolicy, labels: Labels, inspector: Inspector) -> None:
        self._policy = policy
        self._labels = labels
        self._inspector = inspector

    async def admit_prompt(self, call: Call, subject: Subject) -> Call:
        """The call as its guards leave it. Raises Refusal."""
        plan = self._policy.rulebook.plan(subject, call.caller.principal)
        call = await self._guarded(call, plan)
        circumstances = await self._noting_shadows(plan, call.caller.principal, call.arguments)
        verdict = plan.fixed or await over_arguments(call.arguments, plan.verdict, circumstances)
        if verdict.effect != "allow":
            raise denial(verdict)
        return call

    async def may_read(self, principal: Principal, subject: Subject, shown_by: tuple[Subject, ...]) -> bool:
        rulebook = self._policy.rulebook
        plan = rulebook.plan(subject, principal)
        circumstances = await self._noting_shadows(plan, principal, raw({}))
        return may_read(rulebook, principal, plan.verdict({}, circumstances), shown_by)

    async def guard_uri(self, caller: Caller, subject: Subject) -> None:
        """It is all that a read sends. A masked one would be another resource, so it is blocked instead."""
        if (plan := self._policy.rulebook.plan(subject, caller.principal)).argument_guards:
            await self._guarded(
                Call(caller, "resources/read", fields_of(arguments={"uri": subject.name})), plan
            )

    async def guard_completion(self, call: Call, subject: Subject) -> Call:
        if not (plan := self._policy.rulebook.plan(subject, call.caller.principal)).argument_guards:
            return call
        typed = {key: call.params[key] for key in ("argument", "context") if key in call.params}
        passed = opened(
            (await self._guarded(replace(call, params=fields_of(arguments=typed)), plan)).arguments
        )
        return replace(
            call, params=without(call.params, *typed) | {key: passed[key] for key in typed if key in passed}
        )

    async def _guarded(self, call: Call, plan: Plan) -> Call:
        if not plan.argument_guards:
            return call
        subject = plan.subject
        call, inspection = await guarded(self._inspector, plan.argument_guards, call, subject, {})
        log_findings(inspection, call.caller.principal.id, subject.upstream)
        if subject.category == "resources":
            inspection.refuse_change("a URI cannot be masked")
        if inspection.block is not None:
            raise blocked(inspection.block, "this request", "no")
        return call

    async def _noting_shadows(self, plan: Plan, principal: Principal, arguments: Raw) -> Variables | None:
        """Returns the circumstances."""
        circumstances = await self._labels.circumstances(plan, principal)
        for each in await shadows_of(plan, arguments, circumstances) if plan.has_shadow else ():
            log.info("a shadow rule matched", rule=each.rule, effect=each.effect, principal=principal.id)
        return circumstances
