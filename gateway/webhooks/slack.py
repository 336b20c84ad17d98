"""An event as a message for a Slack incoming webhook."""

from typing import Any

import msgspec

from gateway.approvals.decision import Decision
from gateway.base.escaping import readable, visible_json
from gateway.base.mrkdwn import code, code_block, escaped, link
from gateway.catalog.pins.diff import in_words
from gateway.protocol.fields import opened
from gateway.webhooks.envelope import TriggerEnvelope

MAX_ARGUMENT_CHARACTERS = 1500
_UNSHOWN = ("arguments", "before", "after")
_SUMMARIES = {
    "decision.resolved": ("The call to {} by {} is now {}.", "tool", "principal", "status"),
    "tool_call.completed": ("{} called {}: {}.", "principal", "tool", "outcome"),
    "trigger.dead": ("The trigger {} for {} is dead: {}.", "trigger_id", "handler_id", "note"),
}


def slack_message(envelope: TriggerEnvelope) -> dict[str, Any]:
    # Only what is shown is decoded: arguments and definitions may hold a number that Python cannot.
    data = {
        key: msgspec.json.decode(value) for key, value in opened(envelope.data).items() if key not in _UNSHOWN
    }
    if envelope.type in _SUMMARIES:
        sentence, *keys = _SUMMARIES[envelope.type]
        facts = {
            "Agent of": data.get("owner"),
            "Decided by": data.get("decided_by"),
            "Decision": envelope.decision_id,
        }
        more = (f" {name} {code(value)}." for name, value in facts.items() if value)
        text = sentence.format(*(code(data[key]) for key in keys)) + "".join(more)
    elif envelope.type == "tool.changed":
        text = _change(data)
    else:
        text = _request(msgspec.json.decode(envelope.data, type=Decision))
    return {"text": text, "unfurl_links": False, "unfurl_media": False}


def _request(held: Decision) -> str:
    arguments = visible_json(held.arguments)
    if len(arguments) > MAX_ARGUMENT_CHARACTERS:
        arguments = arguments[:MAX_ARGUMENT_CHARACTERS] + "\n… (the review page has all of it)"
    who = code(held.principal) + (f", an agent of {code(held.owner)}," if held.owner else "")
    deciders = " and ".join(code(each.in_words()) for each in held.deciders)
    lines = [
        f"*Approval needed:* {who} wants to call {code(held.tool)}",
        f"Rule {code(held.rule)}" + (f": {escaped(readable(held.reason))}" if held.reason else ""),
        code_block(arguments),
        f"{link(held.review_url, 'Review it')} before {held.expires_at:%Y-%m-%d %H:%M} UTC.",
        f"Decision {code(held.id)}, for {deciders}.",
    ]
    return "\n".join(lines)


def _change(data: dict[str, Any]) -> str:
    text = f"The instructions of {code(data['upstream'])} have changed."
    if data["tool"] is not None:
        text = f"The {data['kind']} {code(data['tool'])} was {data['change']}."
    if data["loosened"]:
        text += f" *It now says that it {in_words(data['loosened'])}.*"
    if data["status"] != "pending":
        return text
    state = "The change is withheld." if data["withheld"] else "The change is already being served."
    return f"{text} {state} {link(data['review_url'], 'Review it')}"
