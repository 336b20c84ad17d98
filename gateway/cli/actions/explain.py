"""What `mcp-gateway policy explain` does."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.activity.events import Event
from gateway.base.escaping import visible
from gateway.base.principal import Principal
from gateway.cli.access import DEFAULT_CONFIG, GatewayAccess
from gateway.cli.actions.call_facts import CallFacts, worded
from gateway.cli.actions.policy import UNGOVERNED, chosen
from gateway.cli.actions.recorded import as_recorded, find_event
from gateway.cli.api_client import run
from gateway.cli.failures import one_line_errors
from gateway.cli.output import print_json, print_rows
from gateway.policy.arguments import Arguments, parse_arguments
from gateway.policy.examples import Explanation, explain_plan, rejudge, subject_of
from gateway.policy.files import load_rulebook
from gateway.policy.model import Category, Who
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


class _Call(Struct, frozen=True):
    principal: Principal
    subject: Subject
    arguments: Arguments
    event: Event | None = None
    shown_by: tuple[Subject, ...] = ()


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
    found = explain_plan(rulebook, rulebook.fresh_plan(call.subject, call.principal), call.arguments)
    tool = next((tool for tool in call.shown_by if rulebook.plan(tool, call.principal).usable), None)
    if tool and found.effect == "deny" and found.rule is None:
        found = replace(
            found, effect="allow", listed=True, reason=f"no rule matches, and it is the page of {tool.name}."
        )
    if as_json:
        _print_json(found, call)
    else:
        _print(
            found,
            call,
            f"The rules are those of {', '.join(map(str, paths)) or config}, and the default is {effect}.",
        )


def _recorded(described: Described, event_id: str, rulebook: Rulebook, access: GatewayAccess) -> _Call:
    event = run(access, lambda client: find_event(client, event_id))
    if (then := as_recorded(event)) is None or event.tool in UNGOVERNED:
        sys.exit(f"error: policy did not judge {visible(event.id)}, whose outcome is {event.outcome}")
    principal, subject = _with_given(*then, described)
    args, kept = described.args, msgspec.json.decode(event.arguments)
    if args is None and rejudge(rulebook.fresh_plan(subject, principal), kept) is None:
        sys.exit("error: a rule reads arguments that the event has masked or left out; give them with --args")
    if args is None and isinstance(kept, dict):
        args = bytes(event.arguments).decode()
    return _Call(principal, subject, _arguments(args), event)


async def _looked_up(described: Described, settings: Settings | None, access: GatewayAccess) -> _Call:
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
    return _Call(principal, subject, arguments, shown_by=facts.shown_by)


def _with_given(principal: Principal, subject: Subject, described: Described) -> tuple[Principal, Subject]:
    given = described.who | ({"kind": "agent"} if "owner" in described.who else {})
    try:
        who = msgspec.convert(asdict(_as_who(principal)) | given, Who)
    except (ValueError, Invalid) as error:
        sys.exit(f"error: {visible(str(error))}")
    return who.as_principal(), subject._replace(hints=Hints.of(**asdict(subject.hints) | described.hints))


def _as_who(principal: Principal) -> Who:
    return msgspec.convert(principal, Who, from_attributes=True)


def _arguments(text: str | None) -> Arguments:
    try:
        return parse_arguments(("{}" if text is None else text).encode(errors="replace"))
    except (ValueError, RpcError) as error:
        sys.exit(f"error: --args must be a JSON object: {visible(str(error))}")


def _print_json(found: Explanation, call: _Call) -> None:
    hints = call.subject.hints.as_annotations() if call.subject.category == "tools" else None
    then = call.event and {"outcome": call.event.outcome, "rule": call.event.rule}
    known = {"principal": _as_who(call.principal), "annotations": hints, "recorded": then}
    print_json(msgspec.to_builtins(asdict(found) | known))


def _print(found: Explanation, call: _Call, source: str) -> None:
    by = f"the rule '{found.rule}'" if found.rule else "the default, since no rule matches"
    if found.unevaluated:
        verdict = f"{found.unevaluated}, so it is decided by {by}."
    elif found.reason and not found.rule:
        verdict = found.reason
    else:
        verdict = f"decided by {by}. {found.reason or ''}".strip()
    lines = [
        f"{found.effect}: {verdict}",
        source,
        f"The caller is {call.principal.id}, {worded(call.principal)}.",
    ]
    if found.as_person:
        lines.append(
            f"The rules are stricter for its person, so they are shown as for {call.principal.owner}."
        )
    if call.subject.category == "tools":
        hints = [name for name, holds in asdict(call.subject.hints).items() if holds]
        lines.append(f"The tool is {call.subject.name}: {', '.join(hints) or 'not destructive'}.")
    if event := call.event:
        lines.append(f"At the time, its outcome was {event.outcome}, by {event.rule or 'the default'}.")
    if not found.listed:
        lines.append("No arguments could change that, so this caller is not shown it.")
    print(*map(visible, lines), "", sep="\n")
    rows = msgspec.to_builtins(found.rules)
    print_rows(rows, ("rule", "effect", "outcome", "why"), False, "There are no rules.")
