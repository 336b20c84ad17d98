"""Judges calls that are not being made: a file's tests, a described call, and recorded events."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.base.redaction import is_altered
from gateway.policy.arguments import Arguments, parse_arguments
from gateway.policy.conditions import Condition, Expression, Unknown, Variables
from gateway.policy.entries import Category
from gateway.policy.model import Effect, Example, Rule
from gateway.policy.plan import Plan, Subject
from gateway.policy.rulebook import Rulebook
from gateway.policy.verdict import Verdict, stricter
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import is_object
from gateway.protocol.tools import Hints


class Considered(Struct):
    rule: str
    effect: Effect
    outcome: Literal["decides", "matches", "does not match", "cannot be evaluated", "not reached"]
    why: str


class Explanation(Struct):
    subject: str
    effect: Effect
    rule: str | None
    reason: str | None
    listed: bool  # whether this principal sees it at all
    rules: list[Considered]
    unevaluated: str | None = None  # if a condition that could not be evaluated is the cause
    as_person: bool = False  # for a personal agent: it is what the rules make of its person


def subject_of(category: Category, name: str, hints: Hints, upstream: str | None = None) -> Subject:
    upstream = upstream or ("" if category == "resources" else name.partition("__")[0])
    return Subject(category, name, upstream, hints, listed=category != "resources")


def plan_of(rulebook: Rulebook, example: Example) -> Plan:
    named: dict[Category, str | None] = {
        "tools": example.tool,
        "resources": example.resource,
        "prompts": example.prompt,
    }
    category, name = next((category, name) for category, name in named.items() if name is not None)
    hints = Hints.of(example.read_only, example.destructive, example.idempotent, example.open_world)
    return rulebook.fresh_plan(
        subject_of(category, name, hints, example.upstream), example.principal.as_principal()
    )


def explain_plan(
    rulebook: Rulebook, plan: Plan, arguments: Arguments, circumstances: Variables
) -> Explanation:
    category, name = plan.subject.category, plan.subject.name
    verdict, outcomes = plan.verdict(arguments, circumstances), dict(plan.outcomes(arguments, circumstances))
    if plan.of_person is not None and verdict.effect != plan.settle(outcomes.items()).effect:
        found = explain_plan(rulebook, plan.of_person, arguments, circumstances)
        return replace(found, listed=plan.usable, as_person=True)
    shadowed = plan.shadowed(arguments, circumstances)
    deciding = {each.rule.name for each in verdict.parts or (verdict,) if each.rule}
    considered, reached = [], True
    for rule in rulebook.all_rules:
        outcome = outcomes.get(rule, False)
        if rule.name in deciding:
            why = (
                f"it fails closed: {outcome.why}"
                if isinstance(outcome, Unknown)
                else rule.when or "its glob matches"
            )
            considered.append(Considered(rule.name, rule.effect, "decides", why))
            reached = rule.tightens or (rule.effect == "confirm" and isinstance(outcome, Unknown))
        elif rule.name in shadowed:
            considered.append(Considered(rule.name, shadowed[rule.name], "matches", "it is a shadow rule"))
        elif not reached:
            considered.append(Considered(rule.name, rule.effect, "not reached", ""))
        elif isinstance(outcome, Unknown):
            considered.append(Considered(rule.name, rule.effect, "cannot be evaluated", outcome.why))
        elif outcome:
            considered.append(
                Considered(rule.name, rule.effect, "matches", "another rule is stricter, or failed closed")
            )
            reached = rule.tightens
        else:
            globs = f"its {category} are {', '.join(getattr(rule, category)) or 'none'}"
            why = f"{globs}, when {rule.when}" if rule.when else globs
            considered.append(Considered(rule.name, rule.effect, "does not match", why))
    decisive = verdict.rule
    return Explanation(
        name,
        verdict.effect,
        decisive.name if decisive else None,
        decisive.reason if decisive else None,
        plan.usable,
        considered,
        verdict.doubt,
    )


def can_read(expression: Expression, kept: Arguments | None) -> bool:
    """Whether an event has the arguments that it reads, as they were judged."""
    if not expression.reads_args:
        return True
    keys = expression.keys or (kept or {}).keys()
    return kept is not None and "…" not in kept and not any(is_altered(kept.get(key)) for key in keys)


def kept_arguments(recorded: Raw) -> Arguments | None:
    try:
        return parse_arguments(recorded) if is_object(recorded) else None
    except RpcError:
        return None


def rejudge(plan: Plan, kept: Arguments | None, circumstances: Variables) -> Verdict | None:
    """None if it depends on arguments that the event does not hold as they were sent."""

    def outcomes() -> Iterator[tuple[Rule, bool | Unknown]]:
        for rule, when in plan.rules:
            if isinstance(when, Condition) and not can_read(when, kept):
                raise LookupError
            yield from plan.outcomes(kept, circumstances, ((rule, when),))

    try:
        own = plan.settle(outcomes())
    except LookupError:
        return None
    if plan.of_person is None:
        return own
    other = rejudge(plan.of_person, kept, circumstances)
    return other and stricter(own, other)
