"""What the rules make of one principal and one tool, prompt or resource."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.base.principal import Principal
from gateway.policy.arguments import Arguments
from gateway.policy.conditions import FIELDS, Condition, Facts, Unknown
from gateway.policy.model import Category, Effect, RateLimit, Rule
from gateway.protocol.errors import Refusal
from gateway.protocol.tools import Hints


class Subject(NamedTuple):
    """What a caller wants to use."""

    category: Category
    name: str  # `<upstream>__<original name>`, or a URI
    upstream: str
    hints: Hints = Hints()
    listed: bool = True  # if not, there is no telling how loosely its server reads the name

    def facts(self, principal: Principal) -> Facts:
        tool = {"tool": {"name": self.name, **asdict(self.hints)}} if self.category == "tools" else {}
        return {**principal_facts(principal), "upstream": self.upstream, **tool}


class Verdict(Struct, frozen=True):
    effect: Effect
    rule: Rule | None = None  # None: the default
    unevaluated: str | None = None  # why its condition could not be evaluated, if that is why it matched
    # For a denial: an earlier `allow` rule that could not be evaluated, and why.
    passed_over: tuple[str, str] | None = None

    @property
    def doubt(self) -> str | None:
        """Set if a condition that could not be evaluated is what led to it."""
        cause = (self.rule.name, self.unevaluated) if self.rule and self.unevaluated else self.passed_over
        return cause and f"The policy rule '{cause[0]}' could not read the arguments ({cause[1]})"


class Plan(Struct, frozen=True, eq=False, weakref=True):
    """What is left of the rules for one principal and subject, before the arguments are known."""

    subject: Subject
    facts: Facts
    rules: tuple[tuple[Rule, Condition | bool | Unknown], ...]
    default: Effect
    anonymous: bool
    limits: tuple[RateLimit, ...] = ()
    fixed: Verdict | None = None  # set if no arguments can change it
    usable: bool = True  # whether any arguments could get the call through
    barred_by: str | None = None  # if not, the rule that sees to that
    of_person: "Plan | None" = None  # for a personal agent, if the rules may treat its person otherwise

    @classmethod
    def allowing(cls, subject: Subject) -> "Plan":
        """For a tool outside the rules."""
        return cls(subject, {}, (), "allow", anonymous=False, fixed=Verdict("allow"))

    @property
    def may_hold(self) -> bool:
        effects = self.default, *(rule.effect for rule, _ in self.rules)
        return "approve" in effects or (self.of_person is not None and self.of_person.may_hold)

    def verdict(self, arguments: Arguments) -> Verdict:
        if self.fixed is not None:
            return self.fixed
        own = self.settle(self.outcomes(arguments))
        return own if self.of_person is None else stricter(own, self.of_person.verdict(arguments))

    def outcomes(self, arguments: Arguments) -> Iterator[tuple[Rule, bool | Unknown]]:
        for rule, when in self.rules:
            yield rule, when.evaluate(self.facts, arguments) if isinstance(when, Condition) else when

    def settle(self, outcomes: Iterator[tuple[Rule, bool | Unknown]]) -> Verdict:
        """The first match wins. A condition that cannot be evaluated fails closed: deny matches,
        allow does not, and approve does unless a later deny does."""
        found = passed_over = None
        for rule, outcome in outcomes:
            doubt = outcome.why if isinstance(outcome, Unknown) else None
            if doubt and rule.effect == "allow" and not found:
                passed_over = passed_over or (rule.name, doubt)
            if outcome is False or (doubt and rule.effect == "allow") or (found and rule.effect != "deny"):
                continue
            found = Verdict(rule.effect, rule, doubt)
            if doubt is None or rule.effect == "deny":
                break
        found = found or Verdict(self.default)
        if passed_over and found.effect == "deny":
            found = replace(found, passed_over=passed_over)
        return replace(found, effect="deny") if self.anonymous and found.effect == "approve" else found


def stricter(of_agent: Verdict, of_person: Verdict) -> Verdict:
    """A personal agent may do only what the rules allow both it and its person."""
    if of_agent.effect == "deny" or of_person.effect == "allow":
        return of_agent
    if of_person.effect == "deny" or of_agent.effect == "allow":
        return of_person
    assert of_agent.rule is not None and of_person.rule is not None
    doubt = of_agent.unevaluated or of_person.unevaluated
    return Verdict("approve", _with_terms_of(of_person.rule, of_agent.rule), doubt)


def _with_terms_of(other: Rule, rule: Rule) -> Rule:
    """If the two name different approvers, the other's decide. No trust is earned, unless it has all of
    the other's terms already."""
    if rule is other:
        return rule
    shared = tuple(group for group in rule.approvers if group in other.approvers)
    both = replace(
        rule,
        approvers=shared or other.approvers or rule.approvers,
        quorum=max(rule.quorum, other.quorum),
        owner_may_approve=rule.owner_may_approve and other.owner_may_approve,
    )
    return rule if both == rule and rule.earn_trust == other.earn_trust else replace(both, earn_trust=None)


def denial(verdict: Verdict) -> Refusal:
    """A condition that could not be evaluated comes first: the rule's own reason may well not apply."""
    rule = verdict.rule
    details: dict[str, Any] = {"rule": rule.name} if rule else {}
    if verdict.doubt:
        advice = "It did not run. If the arguments were mistaken, correct them; otherwise tell the user."
        return Refusal("denied", f"{verdict.doubt}, so the call is denied", advice, **details)
    if rule is None:
        return Refusal("denied", "No rule of the gateway's policy allows this call")
    cause = f"The policy rule '{rule.name}' denies this call"
    if rule.effect == "approve":
        cause = "This call needs a person's approval, which a caller without a credential cannot ask for"
    return Refusal("denied", cause + (f": {rule.reason.rstrip('. ')}" if rule.reason else ""), **details)


def principal_facts(principal: Principal) -> dict[str, Any]:
    values = {name: getattr(principal, name) for name in FIELDS["principal"]}
    return {"principal": {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}}
