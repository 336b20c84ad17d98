"""Judges calls that are not being made: a file's tests, a described call, and recorded events."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.base.redaction import is_altered
from gateway.policy.arguments import Arguments, parse_arguments
from gateway.policy.conditions import Condition, Unknown
from gateway.policy.model import Category, Effect, Example, Rule
from gateway.policy.plan import Plan, Subject, Verdict, stricter
from gateway.policy.rulebook import Rulebook
from gateway.protocol.errors import RpcError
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


def explain(rulebook: Rulebook, example: Example) -> Explanation:
    named: dict[Category, str | None] = {
        "tools": example.tool,
        "resources": example.resource,
        "prompts": example.prompt,
    }
    category, name = next((category, name) for category, name in named.items() if name is not None)
    hints = Hints.of(example.read_only, example.destructive, example.idempotent, example.open_world)
    plan = rulebook.fresh_plan(
        subject_of(category, name, hints, example.upstream), example.principal.as_principal()
    )
    return explain_plan(rulebook, plan, parse_arguments(msgspec.json.encode(example.args)))


def explain_plan(rulebook: Rulebook, plan: Plan, arguments: Arguments) -> Explanation:
    category, name = plan.subject.category, plan.subject.name
    verdict, outcomes = plan.verdict(arguments), dict(plan.outcomes(arguments))
    if plan.of_person is not None and verdict.effect != plan.settle(iter(outcomes.items())).effect:
        found = explain_plan(rulebook, plan.of_person, arguments)
        return replace(found, listed=plan.usable, as_person=True)
    considered, reached = [], True
    for rule in rulebook.rules:
        outcome = outcomes.get(rule, False)
        if verdict.rule is not None and rule.name == verdict.rule.name:
            why = (
                f"it fails closed: {outcome.why}"
                if isinstance(outcome, Unknown)
                else rule.when or "its glob matches"
            )
            considered.append(Considered(rule.name, rule.effect, "decides", why))
            reached = False
        elif not reached:
            considered.append(Considered(rule.name, rule.effect, "not reached", ""))
        elif isinstance(outcome, Unknown):
            considered.append(Considered(rule.name, rule.effect, "cannot be evaluated", outcome.why))
        elif outcome:
            considered.append(Considered(rule.name, rule.effect, "matches", "an earlier rule failed closed"))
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


def rejudge(plan: Plan, recorded: Any) -> Verdict | None:
    """None if it depends on arguments that the event does not hold as they were sent."""

    def outcomes(arguments: Arguments | None) -> Iterator[tuple[Rule, bool | Unknown]]:
        for rule, when in plan.rules:
            if not isinstance(when, Condition):
                yield rule, when
                continue
            keys = when.keys or (arguments or {}).keys()
            if arguments is None or "…" in arguments or any(is_altered(arguments.get(key)) for key in keys):
                raise LookupError
            yield rule, when.evaluate(plan.facts, arguments)

    try:
        kept = parse_arguments(msgspec.json.encode(recorded)) if isinstance(recorded, dict) else None
        own = plan.settle(outcomes(kept))
    except (LookupError, RpcError):
        return None
    if plan.of_person is None:
        return own
    other = rejudge(plan.of_person, recorded)
    return other and stricter(own, other)
