"""What `mcp-gateway policy explain` prints."""

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from gateway.activity.events import Event
from gateway.base.escaping import visible
from gateway.base.principal import Principal
from gateway.cli.actions.call_facts import worded
from gateway.cli.actions.dry_run import DryRun, Given
from gateway.cli.output import print_json, print_rows
from gateway.policy.arguments import Arguments
from gateway.policy.examples import Explanation
from gateway.policy.model import Who
from gateway.policy.over_budget import worded as worded_quote
from gateway.policy.plan import Plan, Subject


class ExplainedCall(Struct, frozen=True):
    principal: Principal
    subject: Subject
    arguments: Arguments
    event: Event | None = None
    shown_by: tuple[Subject, ...] = ()


def as_who(principal: Principal) -> Who:
    return msgspec.convert(principal, Who, from_attributes=True)


def print_as_json(found: Explanation, tried: DryRun, call: ExplainedCall) -> None:
    hints = call.subject.hints.as_annotations() if call.subject.category == "tools" else None
    then = call.event and {"outcome": call.event.outcome, "rule": call.event.rule}
    known = {"principal": as_who(call.principal), "annotations": hints, "recorded": then}
    rest = {name: value for name, value in asdict(tried).items() if name != "explanation"}
    rest |= {"outcome": found.effect} if tried.why is None else {}
    print_json(msgspec.to_builtins(asdict(found) | rest | known))


def beside_the_rules(tried: DryRun, plan: Plan, given: Given) -> list[str]:
    lines = [f"The time is {given.now.isoformat(timespec='seconds')}."] * plan.reads_now
    lines += [
        f"The caller's labels are taken to be: {', '.join(given.labels) or 'none'}."
    ] * plan.reads_labels
    for each in tried.guards:
        finds = ", ".join(f"{kind} ({count})" for kind, count in each.finds.items())
        lines.append(f"The guard '{each.guard}' would {each.action} the {each.check}, for {finds}.")
    lines += [f"The guard '{guard}' has a service, which is not asked." for guard in tried.unasked]
    lines += [
        f"With {quote.used:f} taken to be used (see --used): {worded_quote(quote)}."
        for quote in tried.budgets
    ]
    lines += [f"Its content gives the labels: {', '.join(tried.labels)}."] * bool(tried.labels)
    return lines + [f"The caller would get: {tried.result}"] * (tried.result is not None)


def print_in_words(
    found: Explanation, tried: DryRun, call: ExplainedCall, source: str, more: list[str]
) -> None:
    by = f"the rule '{found.rule}'" if found.rule else "the default, since no rule matches"
    if found.unevaluated:
        verdict = f"{found.unevaluated}. That fails closed, so it is decided by {by}."
    elif found.reason and not found.rule:
        verdict = found.reason
    else:
        verdict = f"decided by {by}. {found.reason or ''}".strip()
    lines = [
        f"{found.effect}: {verdict}",
        source,
        f"The caller is {call.principal.id}, {worded(call.principal)}.",
    ]
    if tried.why is not None:
        lines.insert(
            0, f"{tried.outcome}: decided by '{tried.by}'. {tried.why[0].upper()}{tried.why[1:].rstrip('.')}."
        )
        lines[1] = f"By the rules alone, {lines[1]}"
    if found.as_person:
        lines.append(
            f"The rules are stricter for its person, so they are shown as for {call.principal.owner}."
        )
    if call.subject.category == "tools":
        hints = [name for name, holds in asdict(call.subject.hints).items() if holds]
        lines.append(f"The tool is {call.subject.name}: {', '.join(hints) or 'not destructive'}.")
    if event := call.event:
        by_rules = event.code not in ("blocked", "over_budget")
        then = (
            f"{event.outcome}, by {event.rule or 'the default'}"
            if by_rules
            else f"{event.code}. {event.error}"
        )
        lines.append(f"At the time, its outcome was {then}.")
    if not found.listed:
        lines.append("No arguments could change that, so this caller is not shown it.")
    print(*map(visible, lines + more), "", sep="\n")
    rows = msgspec.to_builtins(found.rules)
    print_rows(rows, ("rule", "effect", "outcome", "why"), False, "There are no rules.")
