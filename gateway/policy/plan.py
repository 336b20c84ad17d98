"""What the rules make of one principal and one tool, prompt or resource."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.base.principal import Principal
from gateway.policy.arguments import Arguments
from gateway.policy.conditions import (
    FIELDS,
    Condition,
    Expression,
    Unknown,
    Variables,
    compiled,
    compiled_cost,
)
from gateway.policy.entries import Category
from gateway.policy.guard_model import Guard
from gateway.policy.model import HOLDING, Budget, Effect, LabelRule, RateLimit, Rule
from gateway.policy.verdict import Verdict, combined, stricter
from gateway.protocol.tools import Hints

Remaining = tuple[tuple[Rule, Condition | bool | Unknown], ...]


class Subject(NamedTuple):
    """What a caller wants to use."""

    category: Category
    name: str  # `<upstream>__<original name>`, or a URI
    upstream: str
    hints: Hints = Hints()
    listed: bool = True  # if not, there is no telling how loosely its server reads the name

    def facts(self, principal: Principal) -> Variables:
        tool = {"tool": {"name": self.name, **asdict(self.hints)}} if self.category == "tools" else {}
        return {**principal_facts(principal), "upstream": self.upstream, **tool}


class Plan(Struct, frozen=True, eq=False, weakref=True):
    """What is left of the policy for one principal and subject, before the call itself is known.

    A call adds its arguments and its circumstances, which are the values of `now` and `labels`."""

    subject: Subject
    facts: Variables
    rules: Remaining  # those with `mode: tighten` first, and no shadow rules
    default: Effect
    anonymous: bool
    has_person: bool = False  # who can confirm its calls
    up_to_last_shadow: Remaining = ()
    limits: tuple[RateLimit, ...] = ()
    budgets: tuple[Budget, ...] = ()
    argument_guards: tuple[Guard, ...] = ()
    result_guards: tuple[Guard, ...] = ()
    label_rules: tuple[LabelRule, ...] = ()
    fixed: Verdict | None = None  # set if no call can change it
    usable: bool = True  # whether any call could get through
    barred_by: str | None = None  # if not, the rule that sees to that
    reads_now: bool = False
    reads_labels: bool = False
    needs_labels: bool = False  # and not only for a shadow rule
    # For a personal agent. The plan is there only if the rules may treat its person otherwise.
    person_facts: Variables | None = None
    of_person: "Plan | None" = None

    @classmethod
    def allowing(cls, subject: Subject) -> "Plan":
        """For a tool outside the rules."""
        return cls(subject, {}, (), "allow", anonymous=False, fixed=Verdict("allow"))

    @property
    def varies(self) -> bool:
        return self.reads_now or self.reads_labels

    @property
    def may_hold(self) -> bool:
        effects = *(rule.effect for rule, _ in self.rules), *(budget.over for budget in self.budgets)
        return any(map(HOLDING.__contains__, effects)) or bool(self.of_person and self.of_person.may_hold)

    @property
    def has_shadow(self) -> bool:
        return bool(self.up_to_last_shadow or (self.of_person and self.of_person.has_shadow))

    def verdict(self, arguments: Arguments, circumstances: Variables | None = None) -> Verdict:
        if self.fixed is not None:
            return self.fixed
        own = self.settle(self.outcomes(arguments, circumstances))
        if self.of_person is None:
            return own
        return stricter(own, self.of_person.verdict(arguments, circumstances))

    def outcomes(
        self, arguments: Arguments | None, circumstances: Variables | None, rules: Remaining | None = None
    ) -> Iterator[tuple[Rule, bool | Unknown]]:
        facts = {**self.facts, **circumstances} if circumstances else self.facts
        for rule, when in self.rules if rules is None else rules:
            yield rule, when.evaluate(facts, arguments) if isinstance(when, Condition) else when

    def settle(self, outcomes: Iterable[tuple[Rule, bool | Unknown]]) -> Verdict:
        """The first match wins. A condition that cannot be evaluated fails closed: deny matches,
        allow does not, approve does unless a later deny does, and confirm only tightens."""
        found = passed_over = None
        tightening: tuple[Verdict, ...] = ()
        for rule, outcome in outcomes:
            doubt = outcome.why if isinstance(outcome, Unknown) else None
            if doubt and rule.effect == "allow" and not found:
                passed_over = passed_over or (rule.name, doubt)
            if outcome is False or (doubt and rule.effect == "allow") or (found and rule.effect != "deny"):
                continue
            verdict = Verdict(self.effect_here(rule.effect), rule, doubt)
            if rule.tightens or (doubt and rule.effect == "confirm"):
                tightening += (verdict,)
                continue
            found = verdict
            if doubt is None or rule.effect == "deny":
                break
        found = found or Verdict(self.default)
        if tightening:
            found = reduce(combined, (*tightening, found))
        return replace(found, passed_over=passed_over) if passed_over and found.effect == "deny" else found

    def effect_here(self, effect: Effect) -> Effect:
        if effect in HOLDING and self.anonymous:
            return "deny"
        return "approve" if effect == "confirm" and not self.has_person else effect

    def shadowed(
        self, arguments: Arguments | None, circumstances: Variables | None = None
    ) -> dict[str, Effect]:
        """The shadow rules that match before any other rule has decided, and what each would have done."""
        found: dict[str, Effect] = {}
        for plan in filter(None, (self, self.of_person)):
            for rule, outcome in plan.outcomes(arguments, circumstances, plan.up_to_last_shadow):
                matches = outcome is True or (outcome is not False and rule.effect != "allow")
                if rule.mode == "shadow" and matches:
                    found[rule.name] = plan.effect_here(rule.effect)
                elif (outcome is True and not rule.tightens) or (matches and rule.effect == "deny"):
                    break
        return found

    def matches(
        self, when: str | None, arguments: Arguments | None, circumstances: Variables | None = None
    ) -> bool:
        """For a limit or a label, which applies unless its condition is certainly false."""
        if when is None:
            return True
        views = self._views(condition := compiled(when), circumstances)
        return any(condition.evaluate(facts, arguments) is not False for facts in views)

    def limits_for(self, arguments: Arguments, circumstances: Variables | None) -> tuple[RateLimit, ...]:
        return tuple(limit for limit in self.limits if self.matches(limit.when, arguments, circumstances))

    def label_lives(self, arguments: Arguments | None) -> dict[str, float]:
        """The labels that its content gives, each with its seconds."""
        rules = sorted(self.label_rules, key=lambda rule: rule.life)
        return {rule.add: rule.life for rule in rules if self.matches(rule.when, arguments)}

    def cost(
        self, budget: Budget, arguments: Arguments, circumstances: Variables | None
    ) -> Decimal | Unknown:
        views, highest = self._views(cost := compiled_cost(budget.cost), circumstances), Decimal(0)
        for facts in views:
            if isinstance(amount := cost.evaluate(facts, arguments), Unknown):
                return amount
            highest = max(highest, amount)
        return highest

    def _views(self, expression: Expression, circumstances: Variables | None) -> list[Variables]:
        """A personal agent is counted as its person would be, if that is stricter."""
        views = [{**self.facts, **circumstances} if circumstances else self.facts]
        if self.person_facts and expression.reads_principal:
            views.append({**views[0], **self.person_facts})
        return views


def principal_facts(principal: Principal) -> dict[str, Any]:
    values = {name: getattr(principal, name) for name in FIELDS["principal"]}
    return {"principal": {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}}
