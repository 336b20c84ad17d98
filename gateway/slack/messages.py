"""A decision as a Slack message, and the form that asks why it is denied. There is no I/O here."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw, Struct

from gateway.approvals.decision import Decision
from gateway.approvals.voting import MAX_REASON
from gateway.auth.identities import KnownPrincipal
from gateway.base.escaping import visible_json
from gateway.base.mrkdwn import code_block, link
from gateway.policy.arguments import parse_arguments
from gateway.slack.blocks import Block, button, formatted, local_time, plain, section

Redact = Callable[[str, Raw], Any]  # a tool's arguments, as they may be kept or sent on
KnownById = Mapping[str, KnownPrincipal]

MAX_ARGUMENT_BYTES = 3000  # Slack takes that many characters in a section
REASON = "reason"  # the form's block and its field
_TITLES = {
    "running": "Approved",
    "awaiting_input": "Approved",
    "completed": "Approved",
    "failed": "Approved, and failed",
    "outcome_unknown": "Outcome unknown",
    "denied": "Denied",
    "expired": "Expired",
    "cancelled": "Cancelled",
    "approved": "Approved, not run",
}
_ENDINGS = {
    "approved": "It has not run yet. It runs when its requester collects it.",
    "running": "It is running.",
    "awaiting_input": "It is running, and has a question for its requester.",
    "failed": "It ended in an error.",
    "outcome_unknown": "It may have run. Check at the server before it is tried again.",
    "denied": "It did not run.",
    "expired": "Nobody decided in time.",
    "cancelled": "It was not carried out.",
}
_QUEUED = "It was queued for its handler. The console shows whether it has arrived."
_OUTCOMES: dict[str | None, str] = {
    "ok": "It ran, and succeeded.",
    "tool_error": "It ran, and the tool reported an error.",
    "denied": "It reached its server, but the answer was withheld from the agent.",
}


class MessageBody(Struct, frozen=True):
    text: str  # for a notification
    blocks: list[Block]


def shown_arguments(held: Decision, redact: Redact) -> str | None:
    """None unless all of them fit, with nothing that would have to be masked."""
    if len(held.arguments) > MAX_ARGUMENT_BYTES * 6:  # each character may be written as an escape
        return None
    is_whole = redact(held.tool, held.arguments) == parse_arguments(held.arguments)
    shown = code_block(visible_json(held.arguments))
    return shown if is_whole and len(shown.encode()) <= MAX_ARGUMENT_BYTES else None


def people_in(held: Decision) -> set[str | None]:
    return {held.principal, held.owner, *(vote.by for vote in held.votes)}


def message_for(
    held: Decision, arguments: str | None, people: KnownById, mask: Callable[[str], str]
) -> MessageBody:
    """Others' words go only into plain text and code."""
    title, is_pending = _title(held), held.status == "pending_approval"
    facts = [f"Asked by: {_person(held.principal, people)}"]
    facts += [f"Its person: {_person(held.owner, people)}"] if held.owner else []
    facts += [f"Rule: {held.rule}"]
    blocks = [
        {"type": "header", "block_id": held.id, "text": plain(title)},
        section(f"Tool: {held.tool}"),
        section(*facts),
    ]
    blocks += [section(f"Reason: {held.reason}")] if held.reason else []
    if held.unevaluated:
        blocks.append(section("The rule could not read these arguments, so it held the call."))
    if held.labels:
        blocks.append(
            section(f"It had read content labelled: {', '.join(each.name for each in held.labels)}")
        )
    if arguments is not None:
        blocks.append({"type": "section", "text": formatted(arguments), "expand": True})
    elif is_pending:
        blocks.append(
            section("Its arguments are too long or too sensitive to show here. Decide in the console.")
        )
    if is_pending and held.trust_would_cover:
        blocks.append(
            section(f"After {held.trust_after} approved in a row, calls like this one pass unheld.")
        )
    # A voter's reason may quote the arguments.
    votes = _votes(held, people, mask if arguments is not None else lambda _: "")
    blocks += [section(*lines) for lines in (votes, list(map(mask, _state(held, people)))) if lines]
    if is_pending and arguments is not None:
        buttons = [button("approve", "primary", held.id), button("deny", "danger", held.id)]
        blocks.append({"type": "actions", "elements": buttons})
    footer = [_time_left(held)] * is_pending + [link(held.review_url, "Open in the console"), f"`{held.id}`"]
    blocks.append({"type": "context", "elements": [formatted(" · ".join(footer))]})
    return MessageBody(plain(f"{title}: {held.tool}")["text"], blocks)


def denial_form(held: Decision, channel: str) -> Block:
    field = {"type": "plain_text_input", "action_id": REASON, "multiline": True, "max_length": MAX_REASON}
    return {
        "type": "modal",
        "callback_id": "deny",
        "private_metadata": f"{held.id} {channel}",
        "title": plain("Deny this call"),
        "submit": plain("Deny"),
        "close": plain("Cancel"),
        "blocks": [
            section(f"Tool: {held.tool}", f"Asked by: {held.principal}"),
            {
                "type": "input",
                "block_id": REASON,
                "label": plain("Why? The agent and this conversation see it."),
                "element": field,
            },
        ],
    }


def _title(held: Decision) -> str:
    if held.status == "pending_approval":
        return "Confirmation needed" if held.confirmer else "Approval needed"
    if held.is_uncollected:
        return "Approved, not collected"
    if held.was_never_collected:
        return "Approved, never collected"
    return _TITLES["failed" if held.has_failed else held.status]


def _votes(held: Decision, people: KnownById, mask: Callable[[str], str]) -> list[str]:
    """A denial comes first, since a long list is cut."""
    return [
        f"{'Approved' if vote.verdict == 'approve' else 'Denied'} by {_person(vote.by, people)}"
        + (f": {reason}" if (reason := mask(vote.reason or "")) else "")
        for vote in sorted(held.votes, key=lambda vote: vote.verdict == "approve")
    ]


def _state(held: Decision, people: KnownById) -> list[str]:
    if held.status == "pending_approval":
        missing = [each for each in held.deciders if each.approvals < each.quorum]
        return [
            f"Waiting for: {_person(each.confirmer, people) if each.confirmer else each.in_words()}"
            + (f" ({each.approvals} so far)" if each.approvals else "")
            for each in missing
        ]
    if held.status == "completed":
        return [_QUEUED if held.handler_id else _OUTCOMES.get(held.outcome, "It ran.")]
    if held.note and held.status in ("approved", "expired", "cancelled"):
        return [f"{held.note}."]
    if held.status == "expired" and held.decided_by:
        return ["It was not finished in time."]
    return [_ENDINGS[held.status]]


def _time_left(held: Decision) -> str:
    minutes = math.ceil((held.expires_at - held.created_at).total_seconds() / 60)
    span = f"{minutes} min" if minutes < 120 else f"{minutes // 60} h"
    return f"Time left: {span} from when it was asked, until {local_time(held.expires_at)}"


def _person(name: str, people: KnownById) -> str:
    """A provider may let people choose their names, so the id is always there."""
    known = people.get(name)
    called = known and (known.name or known.email)
    return f"{called[:100]} ({name})" if called else name
