"""All policy files, in order, and the plan that they make for a principal and a subject."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import TypeVar, get_args

from msgspec.structs import replace

from gateway.base.principal import ANONYMOUS, Principal
from gateway.policy.conditions import Condition, Expression, Unknown, compiled, compiled_cost
from gateway.policy.entries import Category
from gateway.policy.globs import covers, may_reach, takes_all
from gateway.policy.guard_model import Guard
from gateway.policy.model import (
    DEFAULT_LABEL_LIFE,
    HOLDING,
    Budget,
    Effect,
    LabelRule,
    PolicyFile,
    RateLimit,
    Rule,
)
from gateway.policy.plan import Plan, Remaining, Subject, principal_facts
from gateway.policy.verdict import stricter

MAX_PLANS = 16_384
MAX_CACHED_NAME = 256

Entry = TypeVar("Entry", Rule, RateLimit, Budget, Guard, LabelRule)


class Rulebook:
    def __init__(self, files: Sequence[PolicyFile], default: Effect) -> None:
        self.source = tuple(files), default
        written = (rule for file in files for rule in file.rules)
        self.all_rules = sorted(
            written, key=lambda rule: rule.mode != "tighten"
        )  # those that tighten go first, so that they apply wherever they are written
        self.rules = [rule for rule in self.all_rules if rule.mode != "shadow"]
        self.limits = [limit for file in files for limit in file.rate_limits]
        self.guards = [guard for file in files for guard in file.guards]
        self.label_rules = [rule for file in files for rule in file.labels]
        self.budgets = [budget for file in files for budget in file.budgets]
        self.guards_arguments = any("arguments" in guard.check for guard in self.guards)
        self.default = default
        self.restricts = default != "allow" or any(rule.effect != "allow" for rule in self.rules)
        self.holds_any = any(rule.effect in HOLDING for rule in self.rules) or any(
            budget.over == "approve" for budget in self.budgets
        )
        self.reads_principal = any(rule.when and compiled(rule.when).reads_principal for rule in self.rules)
        self._deciding = [rule for rule in self.rules if not rule.tightens]
        self._has_shadow = len(self.rules) < len(self.all_rules)
        self._cached_plan = lru_cache(MAX_PLANS)(self.fresh_plan)
        self.granting_globs = lru_cache(MAX_PLANS)(self._granting_globs)

    def plan(self, subject: Subject, principal: Principal) -> Plan:
        return (self._cached_plan if len(subject.name) <= MAX_CACHED_NAME else self.fresh_plan)(
            subject, principal
        )

    def fresh_plan(self, subject: Subject, principal: Principal) -> Plan:
        plan = self._by_rules(subject, principal)
        has_more = self.limits or self.budgets or self.guards or self.label_rules
        return _with_reads(self._with_the_rest(plan, principal) if has_more else plan)

    def _by_rules(self, subject: Subject, principal: Principal) -> Plan:
        has_person = principal.owner is not None
        own = self._plan_alone(subject, principal, has_person)
        if not (principal.personal and (self.reads_principal or self._has_shadow)):
            return own
        other = self._plan_alone(subject, _person_of(principal), has_person)
        if (other.rules, other.up_to_last_shadow) == (own.rules, own.up_to_last_shadow) and not any(
            condition.reads_principal for condition in _conditions(own.rules + own.up_to_last_shadow)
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

    def _plan_alone(self, subject: Subject, principal: Principal, has_person: bool) -> Plan:
        facts, anonymous = subject.facts(principal), principal.id == ANONYMOUS.id
        left: list[tuple[Rule, Condition | bool | Unknown]] = []
        shadows_end = 0
        for rule in self.all_rules:
            if covers(getattr(rule, subject.category), subject, rule.effect):
                condition = compiled(rule.when) if rule.when else None
                outcome = True if condition is None else condition.evaluate(facts)
                if condition and (condition.reads_args or condition.varies) and isinstance(outcome, Unknown):
                    left.append((rule, condition))
                elif outcome is not False:
                    left.append((rule, outcome))
                if rule.mode == "shadow" and outcome is not False:
                    shadows_end = len(left)
        rules = tuple(each for each in left if each[0].mode != "shadow")
        plan = Plan(subject, facts, rules, self.default, anonymous, has_person, tuple(left[:shadows_end]))
        if not _conditions(tuple(takewhile(lambda each: each[1] is not True or each[0].tightens, rules))):
            plan = replace(plan, fixed=plan.verdict({}))
        best = plan.settle(_at_best(plan))
        return replace(plan, usable=best.effect != "deny", barred_by=best.rule.name if best.rule else None)

    def _with_the_rest(self, plan: Plan, principal: Principal) -> Plan:
        if principal.personal:
            plan = replace(plan, person_facts=principal_facts(_person_of(principal)))
        guards = _covering(self.guards, plan.subject)
        return replace(
            plan,
            limits=tuple(
                each for each in _covering(self.limits, plan.subject) if plan.matches(each.when, None)
            ),
            budgets=_covering(self.budgets, plan.subject),
            argument_guards=tuple(guard for guard in guards if "arguments" in guard.check),
            result_guards=tuple(guard for guard in guards if "results" in guard.check),
            label_rules=tuple(
                each for each in _covering(self.label_rules, plan.subject) if plan.matches(each.when, None)
            ),
        )

    def guards_reaching(self, upstream: str) -> tuple[Guard, ...]:
        """For what a server says that belongs to no tool, prompt or resource, and so may be about any."""
        return tuple(
            guard
            for guard in self.guards
            if "results" in guard.check
            and (guard.resources or any(may_reach(glob, upstream) for glob in guard.tools + guard.prompts))
        )

    def label_life(self, label: str) -> float:
        """For one that stored content passes on."""
        return max((rule.life for rule in self.label_rules if rule.add == label), default=DEFAULT_LABEL_LIFE)

    def can_hold(self, principal: Principal, upstream: str | None) -> bool:
        """Whether any rule might hold a call of this principal's, to one upstream or to any."""
        if principal.personal and self.can_hold(_person_of(principal), upstream):
            return True
        if principal.id == ANONYMOUS.id:
            return False
        holding = (budget.tools for budget in self.budgets if budget.over == "approve")
        if any(may_reach(glob, upstream) for globs in holding for glob in globs):
            return True
        facts = {**principal_facts(principal), **({"upstream": upstream} if upstream else {})}
        for rule in self.rules:
            outcome = compiled(rule.when).evaluate(facts) if rule.when else True
            if outcome is not False and any(may_reach(glob, upstream) for glob in rule.tools):
                if rule.effect in HOLDING:
                    return True
                if outcome is True and "*" in rule.tools:
                    return False
        return False

    def _granting_globs(self, category: Category, upstream: str, principal: Principal) -> tuple[str, ...]:
        """Those under which a principal might use something of an upstream's, whatever that lists."""
        facts, found = {**principal_facts(principal), "upstream": upstream}, list[str]()
        named = None if category == "resources" else upstream  # a URI does not say whose it is
        for rule in self._deciding:
            globs = [glob for glob in getattr(rule, category) if may_reach(glob, named)]
            outcome = compiled(rule.when).evaluate(facts) if globs and rule.when else bool(globs)
            if rule.effect == "allow" or (rule.effect in HOLDING and principal.id != ANONYMOUS.id):
                found += globs if outcome is not False else ()
            elif outcome is True and any(takes_all(glob, named) for glob in globs):
                return tuple(found)
        return (*found, "*") if self.default == "allow" else tuple(found)

    def grants_anything(self, upstream: str, principal: Principal) -> bool:
        return any(self.granting_globs(category, upstream, principal) for category in get_args(Category))

    def differs_by_principal(self, subject: Subject) -> bool:
        """Whether one caller might be allowed it and another not."""
        if any(guard.url for guard in _covering(self.guards, subject)):  # a service is told who asks
            return True
        for rule in self.rules:
            if covers(getattr(rule, subject.category), subject, rule.effect):
                condition = compiled(rule.when) if rule.when else None
                outcome = True if condition is None else condition.evaluate({"upstream": subject.upstream})
                if outcome is True:
                    return False
                if outcome is not False and condition is not None and condition.reads_principal:
                    return True
        return False

    def is_cacheable(self, subject: Subject) -> bool:
        """Not if each read has to be judged afresh, or has to give a label."""
        varying = [rule for rule in self.rules if rule.when and compiled(rule.when).varies]
        return not _covering(varying, subject) and not _covering(self.label_rules, subject)

    def hides_from_all(self, subject: Subject) -> str | None:
        """What sees to it, if nobody can use it, whoever they are and whatever the arguments."""
        facts = {name: value for name, value in subject.facts(ANONYMOUS).items() if name != "principal"}
        for rule in self._deciding:
            if covers(getattr(rule, subject.category), subject, rule.effect):
                outcome = compiled(rule.when).evaluate(facts) if rule.when else True
                if rule.effect != "deny" and outcome is not False:
                    return None
                if outcome is True:
                    return f"the rule '{rule.name}' denies it to everyone"
        return "no rule allows it, and policy.default is deny" if self.default == "deny" else None

    def secrets(self) -> list[str]:
        return [secret for guard in self.guards for secret in guard.secrets()]


def _covering(entries: Sequence[Entry], subject: Subject) -> tuple[Entry, ...]:
    return tuple(each for each in entries if covers(getattr(each, subject.category, ()), subject, "deny"))


def _conditions(rules: Remaining) -> list[Expression]:
    return [when for _, when in rules if isinstance(when, Condition)]


def _with_reads(plan: Plan) -> Plan:
    """Notes what each call has to find out before it is judged."""
    plans = [plan, plan.of_person] if plan.of_person else [plan]
    binding = [] if plan.fixed else [condition for each in plans for condition in _conditions(each.rules)]
    binding += [compiled(limit.when) for limit in plan.limits if limit.when]
    binding += [compiled_cost(budget.cost) for budget in plan.budgets]
    every = binding + [condition for each in plans for condition in _conditions(each.up_to_last_shadow)]
    if not any(each.varies for each in every):
        return plan
    return replace(
        plan,
        reads_now=any(each.reads_now for each in every),
        reads_labels=any(each.reads_labels for each in every),
        needs_labels=any(each.reads_labels for each in binding),
    )


def _person_of(agent: Principal) -> Principal:
    return Principal(agent.charged_to, groups=agent.groups, roles=agent.owner_roles)


def _at_best(plan: Plan) -> Iterator[tuple[Rule, bool | Unknown]]:
    """The outcomes under arguments that suit the caller."""
    for rule, when in plan.rules:
        passes = rule.effect == "allow" or (rule.effect in HOLDING and not plan.anonymous)
        yield rule, passes if isinstance(when, Condition) else when
