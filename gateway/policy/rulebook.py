"""The rules of all policy files, in order, and what they make of a call."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import get_args

from msgspec.structs import replace

from gateway.base.principal import ANONYMOUS, Principal
from gateway.policy.conditions import Condition, Unknown, compiled
from gateway.policy.globs import covers, matches_any, may_reach, takes_all
from gateway.policy.model import Category, Effect, PolicyFile, Rule
from gateway.policy.plan import Plan, Subject, principal_facts, stricter

MAX_PLANS = 16_384
MAX_CACHED_NAME = 256


class Rulebook:
    def __init__(self, files: Sequence[PolicyFile], default: Effect) -> None:
        self.source = tuple(files), default
        self.rules = [rule for file in files for rule in file.rules]
        self.limits = [limit for file in files for limit in file.rate_limits]
        self.default = default
        self.restricts = default != "allow" or any(rule.effect != "allow" for rule in self.rules)
        self.reads_principal = any(rule.when and compiled(rule.when).reads_principal for rule in self.rules)
        self._cached_plan = lru_cache(MAX_PLANS)(self.fresh_plan)
        self.granting_globs = lru_cache(MAX_PLANS)(self._granting_globs)

    def plan(self, subject: Subject, principal: Principal) -> Plan:
        return (self._cached_plan if len(subject.name) <= MAX_CACHED_NAME else self.fresh_plan)(
            subject, principal
        )

    def fresh_plan(self, subject: Subject, principal: Principal) -> Plan:
        own = self._plan_alone(subject, principal)
        if not (principal.personal and self.reads_principal):
            return own
        other = self._plan_alone(subject, _person_of(principal))
        if other.rules == own.rules and not any(
            isinstance(when, Condition) and when.reads_principal for _, when in own.rules
        ):
            return own  # as usual, so that no call evaluates its conditions twice
        barring = [plan.barred_by for plan in (own, other) if not plan.usable]
        return replace(
            own,
            of_person=other,
            fixed=own.fixed and other.fixed and stricter(own.fixed, other.fixed),
            usable=not barring,
            barred_by=next(filter(None, barring), None) if barring else own.barred_by,
        )

    def _plan_alone(self, subject: Subject, principal: Principal) -> Plan:
        facts, anonymous = subject.facts(principal), principal.id == ANONYMOUS.id
        left: list[tuple[Rule, Condition | bool | Unknown]] = []
        for rule in self.rules:
            if covers(getattr(rule, subject.category), subject, rule.effect):
                condition = compiled(rule.when) if rule.when else None
                outcome = True if condition is None else condition.evaluate(facts)
                if condition is not None and condition.reads_args and isinstance(outcome, Unknown):
                    left.append((rule, condition))
                elif outcome is not False:
                    left.append((rule, outcome))
        limits = [
            limit
            for limit in self.limits
            if subject.category == "tools" and covers(limit.tools, subject, "deny")
        ]
        plan = Plan(subject, facts, tuple(left), self.default, anonymous, tuple(limits))
        if not left or left[0][1] is True or not any(isinstance(when, Condition) for _, when in left):
            plan = replace(plan, fixed=plan.verdict({}))
        best = plan.settle(_at_best(plan))
        return replace(plan, usable=best.effect != "deny", barred_by=best.rule.name if best.rule else None)

    def can_hold(self, principal: Principal, upstream: str | None) -> bool:
        """Whether any rule might hold a call of this principal's, to one upstream or to any."""
        if principal.personal and self.can_hold(_person_of(principal), upstream):
            return True
        facts = {**principal_facts(principal), **({"upstream": upstream} if upstream else {})}
        for rule in self.rules if principal.id != ANONYMOUS.id else ():
            outcome = compiled(rule.when).evaluate(facts) if rule.when else True
            if outcome is not False and any(may_reach(glob, upstream) for glob in rule.tools):
                if rule.effect == "approve":
                    return True
                if outcome is True and "*" in rule.tools:
                    return False
        return False

    def _granting_globs(self, category: Category, upstream: str, principal: Principal) -> tuple[str, ...]:
        """Those under which a principal might use something of an upstream's, whatever that lists."""
        facts, found = {**principal_facts(principal), "upstream": upstream}, list[str]()
        named = None if category == "resources" else upstream  # a URI does not say whose it is
        for rule in self.rules:
            globs = [glob for glob in getattr(rule, category) if may_reach(glob, named)]
            outcome = compiled(rule.when).evaluate(facts) if globs and rule.when else bool(globs)
            if rule.effect == "allow" or (rule.effect == "approve" and principal.id != ANONYMOUS.id):
                found += globs if outcome is not False else ()
            elif outcome is True and any(takes_all(glob, named) for glob in globs):
                return tuple(found)
        return (*found, "*") if self.default == "allow" else tuple(found)

    def grants_anything(self, upstream: str, principal: Principal) -> bool:
        return any(self.granting_globs(category, upstream, principal) for category in get_args(Category))

    def differs_by_principal(self, subject: Subject) -> bool:
        """Whether one caller might be allowed it and another not."""
        for rule in self.rules:
            if covers(getattr(rule, subject.category), subject, rule.effect):
                condition = compiled(rule.when) if rule.when else None
                outcome = True if condition is None else condition.evaluate({"upstream": subject.upstream})
                if outcome is True:
                    return False
                if outcome is not False and condition is not None and condition.reads_principal:
                    return True
        return False

    def hides_from_all(self, subject: Subject) -> str | None:
        """What sees to it, if nobody can use it, whoever they are and whatever the arguments."""
        facts = {name: value for name, value in subject.facts(ANONYMOUS).items() if name != "principal"}
        for rule in self.rules:
            if covers(getattr(rule, subject.category), subject, rule.effect):
                outcome = compiled(rule.when).evaluate(facts) if rule.when else True
                if rule.effect != "deny" and outcome is not False:
                    return None
                if outcome is True:
                    return f"the rule '{rule.name}' denies it to everyone"
        return "no rule allows it, and policy.default is deny" if self.default == "deny" else None

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each rule with a condition that may not mean what it seems to, and the remedy."""
        for rule in self.rules:
            for source in (rule.when, rule.earn_trust.when if rule.earn_trust else None):
                if source and (warning := compiled(source).warning):
                    yield rule.name, warning

    def idle_globs(self, tools: Collection[str], silent: Collection[str]) -> Iterator[tuple[str, str]]:
        """Each glob that matches none of `tools` and cannot be for a `silent` upstream, with its rule."""
        named = [(rule.name, rule.tools) for rule in self.rules]
        for name, globs in named + [("rate_limits", limit.tools) for limit in self.limits]:
            for glob in globs:
                if not matches_any(glob, tools) and not any(may_reach(glob, u) for u in silent):
                    yield name, glob


def _person_of(agent: Principal) -> Principal:
    return Principal(agent.charged_to, groups=agent.groups, roles=agent.owner_roles)


def _at_best(plan: Plan) -> Iterator[tuple[Rule, bool | Unknown]]:
    """The outcomes under arguments that suit the caller."""
    for rule, when in plan.rules:
        passes = rule.effect == "allow" or (rule.effect == "approve" and not plan.anonymous)
        yield rule, passes if isinstance(when, Condition) else when
