"""A call that must be approved, and the decision that is made of it. There is no I/O here."""

import hashlib
import secrets
from datetime import datetime, timedelta

import msgspec
from msgspec import Raw, Struct

from gateway.approvals.deciders import as_decision_fields, deciders_under
from gateway.approvals.decision import ID_PREFIX, Basis, Decision, DecisionRecord
from gateway.approvals.trust import basis_of, terms_of
from gateway.policy.arguments import over_arguments
from gateway.policy.budgets import Quote
from gateway.policy.conditions import compiled
from gateway.policy.guard_model import fingerprints_of
from gateway.policy.labels import Label, circumstances_of, names_of
from gateway.policy.model import Rule
from gateway.policy.plan import Plan
from gateway.policy.verdict import Verdict
from gateway.protocol.call import Call
from gateway.protocol.tools import definition_digest, description_of


class ApprovalRequest(Struct, frozen=True):
    plan: Plan
    definition: Raw | None
    verdict: Verdict
    labels: tuple[Label, ...]
    budgets: tuple[Quote, ...]
    destination: str = ""  # see DecisionRecord
    own_list: bool = False  # see Basis
    action: str | None = None
    handler_id: str | None = None

    @property
    def rule(self) -> Rule:
        assert self.verdict.rule is not None
        return self.verdict.rule

    async def is_trustable(self, call: Call, now: datetime) -> bool | None:
        """Whether earned trust could cover it. None if its rule has none."""
        if self.rule.earn_trust is None:
            return None
        if self.verdict.unevaluated is not None or (when := self.rule.earn_trust.when) is None:
            return self.verdict.unevaluated is None
        facts = {**self.plan.facts, **circumstances_of(now, names_of(self.labels))}
        return (
            await over_arguments(call.arguments, lambda given: compiled(when).evaluate(facts, given)) is True
        )

    def as_record(
        self, call: Call, base_url: str, now: datetime, life: float, epoch: str, covered: bool | None
    ) -> DecisionRecord:
        caller, rule, subject = call.caller, self.rule, self.plan.subject
        principal, decision_id = caller.principal, ID_PREFIX + secrets.token_hex(12)
        defined = basis_of(rule, principal, self.definition, self.handler_id, epoch)
        trust = terms_of(rule, principal.id, subject.name, self.action, defined, self.destination)
        basis = Basis(
            definition_digest(self.definition),
            subject.hints,
            caller.version,
            caller.capabilities.declared,
            caller.session,
            self.own_list,
            fingerprints_of(self.plan.argument_guards),
        )
        decision = Decision(
            id=decision_id,
            principal=principal.id,
            owner=principal.owner,
            upstream=subject.upstream,
            tool=subject.name,
            description=description_of(self.definition),
            arguments=call.arguments,
            handler_id=self.handler_id,
            rule=rule.name,
            reason=rule.reason,
            unevaluated=self.verdict.unevaluated,
            **as_decision_fields(deciders_under(self.verdict, principal)),
            labels=self.labels,
            budgets=self.budgets,
            trust_id=trust.id if trust else None,
            trust_after=rule.earn_trust.after if rule.earn_trust else None,
            trust_when=rule.earn_trust.when if rule.earn_trust else None,
            trust_would_cover=covered,
            review_url=f"{base_url}/console/decisions/{decision_id}",
            created_at=now,
            expires_at=now + timedelta(seconds=life),
        )
        binding = binding_of(call, subject.name, self.handler_id)
        return DecisionRecord(
            decision,
            principal,
            binding,
            trust,
            destination=self.destination,
            basis=basis,
            epoch=epoch,
            held_by=tuple(part.rule.name for part in self.verdict.parts if part.rule),
            action=self.action,
            channels=tuple(
                part.rule.channel
                for part in self.verdict.parts or (self.verdict,)
                if part.rule and part.effect == "approve"
            ),
        )


def binding_of(call: Call, tool: str, handler_id: str | None) -> str:
    return hashlib.sha256(
        msgspec.json.encode((call.caller.principal.id, tool, handler_id, call.arguments_digest()))
    ).hexdigest()
