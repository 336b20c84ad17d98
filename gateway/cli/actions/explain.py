"""What `mcp-gateway policy explain` does."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.activity.events import Event
from gateway.base.escaping import visible
from gateway.base.principal import Principal
from gateway.cli.access import DEFAULT_CONFIG, GatewayAccess
from gateway.cli.actions.call_facts import CallFacts
from gateway.cli.actions.dry_run import Given, dry_run
from gateway.cli.actions.explanation import (
    ExplainedCall,
    as_who,
    beside_the_rules,
    print_as_json,
    print_in_words,
)
from gateway.cli.actions.policy import UNGOVERNED, chosen
from gateway.cli.actions.recorded import as_recorded, find_event, started_at
from gateway.cli.api_client import run
from gateway.cli.failures import one_line_errors
from gateway.policy.arguments import Arguments, parse_arguments
from gateway.policy.conditions import MAX_AMOUNT, compiled_cost
from gateway.policy.entries import Category
from gateway.policy.examples import can_read, kept_arguments, rejudge, subject_of
from gateway.policy.files import load_rulebook
from gateway.policy.labels import circumstances_of
from gateway.policy.model import Who
from gateway.policy.plan import Subject
from gateway.policy.rulebook import Rulebook
from gateway.protocol.errors import RpcError
from gateway.protocol.tools import Hints
from gateway.settings.document import Invalid
from gateway.settings.loader import load_settings
from gateway.settings.model import Settings
from gateway.upstream.lists.naming import SEPARATOR


class Described(Struct, frozen=True):
    """A call, as far as the command line says. What it leaves out is looked up."""

    name: str | None
    is_prompt: bool
    args: str | None
    who: dict[str, Any]  # the fields of a principal
    hints: dict[str, bool]
    event: str | None
    now: str | None = None
    labels: list[str] | None = None
    used: list[str] | None = None  # each reads <budget>=<amount>
    result: str | None = None


def run_explain(
    described: Described, files: list[Path] | None, default: str | None, access: GatewayAccess, as_json: bool
) -> None:
    if (described.name is None) == (described.event is None):
        sys.exit("error: give either a name or --event")
    with one_line_errors():
        paths, effect = chosen(files, default, access.config)
        rulebook, config = load_rulebook(paths, effect), access.config or (None if files else DEFAULT_CONFIG)
        if described.event is not None:
            call = _recorded(described, described.event, rulebook, access)
        else:
            settings = load_settings(config, os.environ) if config else None
            call = asyncio.run(_looked_up(described, settings, access))
    plan, given = rulebook.fresh_plan(call.subject, call.principal), _given(described, call.event)
    if unknown := given.used.keys() - {budget.name for budget in plan.budgets}:
        sys.exit(f"error: no budget named {visible(min(unknown))} covers this call")
    tried = dry_run(rulebook, plan, call.principal, call.arguments, given)
    found = tried.explanation
    tool = next((tool for tool in call.shown_by if rulebook.plan(tool, call.principal).usable), None)
    if tool and found.effect == "deny" and found.rule is None:
        found = replace(
            found, effect="allow", listed=True, reason=f"no rule matches, and it is the page of {tool.name}."
        )
    if as_json:
        print_as_json(found, tried, call)
    else:
        print_in_words(
            found,
            tried,
            call,
            f"The rules are those of {', '.join(map(str, paths)) or config}, and the default is {effect}.",
            beside_the_rules(tried, plan, given),
        )


def _recorded(
    described: Described, event_id: str, rulebook: Rulebook, access: GatewayAccess
) -> ExplainedCall:
    event = run(access, lambda client: find_event(client, event_id))
    if (then := as_recorded(event)) is None or event.tool in UNGOVERNED:
        sys.exit(f"error: policy did not judge {visible(event.id)}, whose outcome is {event.outcome}")
    principal, subject = _with_given(*then, described)
    args, kept, given = described.args, kept_arguments(event.arguments), _given(described, event)
    plan, circumstances = rulebook.fresh_plan(subject, principal), circumstances_of(given.now, given.labels)
    if args is None and event.code == "blocked" and event.ran == "no":
        sys.exit(f"error: {visible(event.error or '')}. The event has not kept that, so give --args")
    has_costs = all(can_read(compiled_cost(budget.cost), kept) for budget in plan.budgets)
    if args is None and not (has_costs and rejudge(plan, kept, circumstances)):
        sys.exit("error: a rule reads arguments that the event has masked or left out; give them with --args")
    if args is None and isinstance(kept, dict):
        args = bytes(event.arguments).decode()
    return ExplainedCall(principal, subject, _arguments(args), event)


async def _looked_up(described: Described, settings: Settings | None, access: GatewayAccess) -> ExplainedCall:
    name, who, arguments = described.name or "", described.who, _arguments(described.args)
    is_uri = ":" in name.partition(SEPARATOR)[0]
    category: Category = "prompts" if described.is_prompt else "resources" if is_uri else "tools"
    if name in UNGOVERNED:
        sys.exit(f"error: {name} is outside the rules")
    if category != "resources" and SEPARATOR not in name:
        sys.exit("error: name it as rules do: <upstream>__<original name>")
    principal, subject = Principal("someone"), subject_of(category, name, Hints())
    async with AsyncExitStack() as stack:
        facts = CallFacts(settings, access, stack)
        if "id" in who:
            principal = await facts.principal(who["id"], is_described=len(who) > 1)
        principal, subject = _with_given(principal, subject, described)
        if category != "prompts" and not described.hints:
            subject = await facts.subject(subject, principal)
    for warning in facts.warnings:
        print(visible(f"warning: {warning}"), file=sys.stderr)
    return ExplainedCall(principal, subject, arguments, shown_by=facts.shown_by)


def _given(described: Described, event: Event | None) -> Given:
    """An event has its time, and the labels that it was judged with."""
    now, labels = (
        (started_at(event), event.facts.labels) if event and event.facts else (datetime.now(UTC), ())
    )
    try:
        now = (
            msgspec.convert(described.now, Annotated[datetime, msgspec.Meta(tz=True)])
            if described.now
            else now
        )
    except ValueError:
        sys.exit("error: --now must be a time with its zone, such as 2026-01-31T09:00:00Z")
    try:
        used = msgspec.convert(dict(each.rsplit("=", 1) for each in described.used or ()), dict[str, Decimal])
    except ValueError:
        sys.exit("error: --used must read <budget>=<amount>")
    if not all(amount.is_finite() and 0 <= amount <= MAX_AMOUNT for amount in used.values()):
        sys.exit("error: --used must read <budget>=<amount>")
    return Given(now, described.labels or labels, used, described.result)


def _with_given(principal: Principal, subject: Subject, described: Described) -> tuple[Principal, Subject]:
    given = described.who | ({"kind": "agent"} if "owner" in described.who else {})
    try:
        who = msgspec.convert(asdict(as_who(principal)) | given, Who)
    except (ValueError, Invalid) as error:
        sys.exit(f"error: {visible(str(error))}")
    return who.as_principal(), subject._replace(hints=Hints.of(**asdict(subject.hints) | described.hints))


def _arguments(text: str | None) -> Arguments:
    try:
        return parse_arguments(("{}" if text is None else text).encode(errors="replace"))
    except (ValueError, RpcError) as error:
        sys.exit(f"error: --args must be a JSON object: {visible(str(error))}")
