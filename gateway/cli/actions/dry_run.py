"""All that a policy would make of one call that is not being made. No server or service is contacted."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from gateway.activity.events import Finding, Shadow
from gateway.base.principal import Principal
from gateway.guards.inspection import Inspection
from gateway.policy.arguments import Arguments, parse_arguments
from gateway.policy.budgets import NOTHING, Quote, Use, charges_of
from gateway.policy.examples import Explanation, explain_plan
from gateway.policy.guard_model import Check, Guard
from gateway.policy.labels import circumstances_of
from gateway.policy.over_budget import denying_quotes, with_budgets, worded
from gateway.policy.plan import Plan
from gateway.policy.rulebook import Rulebook
from gateway.policy.verdict import Verdict
from gateway.protocol.fields import Fields, encode, fields_of, opened, raw


class Given(Struct, frozen=True):
    """What the gateway would know, or get, beside the call itself."""

    now: datetime
    labels: Sequence[str]
    used: Mapping[str, Decimal]  # of each budget
    result: Any = None  # a sample: text, or a whole result


class DryRun(Struct, kw_only=True):
    explanation: Explanation  # of the rules alone
    outcome: str  # an effect, `blocked` or `over_budget`
    by: str | None  # the rule, guard or budget that this is down to
    why: str | None = None  # if that is no rule
    args: Arguments
    result: Any = None
    guards: list[Finding]
    unasked: list[str]  # the guards that have a service
    labels: list[str] = []  # that it would give
    shadow: list[Shadow] = []
    budgets: list[Quote] = []


def inspected(guards: Sequence[Guard], check: Check, fields: Fields) -> Inspection:
    inspection = Inspection(check, fields)
    for guard in guards:
        if guard.url is None and inspection.block is None:
            inspection.apply(guard)
    return inspection


def after_budgets(
    verdict: Verdict, plan: Plan, quotes: Sequence[Quote]
) -> tuple[str, str | None, str | None]:
    """The outcome, what that is down to, and why."""
    if verdict.effect != "deny":
        if denying := denying_quotes(plan, quotes):
            return "over_budget", denying[0].budget, worded(denying[0])
        if (held := with_budgets(verdict, plan, quotes)).effect != verdict.effect and held.rule:
            return held.effect, held.rule.name, held.rule.reason
    return verdict.effect, verdict.rule.name if verdict.rule else None, None


def dry_run(
    rulebook: Rulebook, plan: Plan, principal: Principal, arguments: Arguments, given: Given
) -> DryRun:
    is_resource = plan.subject.category == "resources"
    sent = inspected(
        plan.argument_guards,
        "arguments",
        fields_of(arguments={"uri": plan.subject.name} if is_resource else arguments),
    )
    if is_resource:
        sent.refuse_change("a URI cannot be masked")
    else:
        arguments = parse_arguments(sent.fields["arguments"])
    circumstances = circumstances_of(given.now, given.labels)
    quotes = [
        charge.quote(Use(given.used.get(charge.budget.name, NOTHING), None))
        for charge in charges_of(arguments, plan, principal, circumstances)
    ]
    outcome, by, why = after_budgets(plan.verdict(arguments, circumstances), plan, quotes)
    run = DryRun(
        explanation=explain_plan(rulebook, plan, arguments, circumstances),
        outcome=outcome,
        by=by,
        why=why,
        args=arguments,
        guards=sent.findings,
        unasked=list(
            dict.fromkeys(each.name for each in plan.argument_guards + plan.result_guards if each.url)
        ),
        shadow=[Shadow(*each) for each in plan.shadowed(arguments, circumstances).items()],
        budgets=quotes,
    )
    block = sent.block if plan.usable else None
    if block is None and outcome not in ("deny", "over_budget"):
        back = inspected(
            plan.result_guards if given.result is not None else (), "results", _as_result(given.result)
        )
        run.guards += back.findings
        if (block := back.block) is None:
            run.result, run.labels = _like(given.result, back.fields), sorted(plan.label_lives(arguments))
    if block is not None:
        run.outcome, run.by, run.why = "blocked", block.guard, block.why
    return run


def _as_result(sample: Any) -> Fields:
    is_whole = isinstance(sample, dict)
    return opened(raw(sample)) if is_whole else fields_of(content=[{"type": "text", "text": sample}])


def _like(sample: Any, fields: Fields) -> Any:
    """In the form in which the sample was given."""
    result = msgspec.json.decode(encode(fields))
    return result if isinstance(sample, dict) else None if sample is None else result["content"][0]["text"]
