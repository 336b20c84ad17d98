"""An event as a message for a Slack incoming webhook."""

from typing import Any

import msgspec

from gateway.base.escaping import readable, visible, visible_json
from gateway.catalog.pins.diff import in_words
from gateway.webhooks.envelope import TriggerEnvelope

MAX_ARGUMENT_CHARACTERS = 1500
_SUMMARIES = {
    "decision.resolved": ("The call to {} by {} is now {}.", "tool", "principal", "status"),
    "tool_call.completed": ("{} called {}: {}.", "principal", "tool", "outcome"),
    "trigger.dead": ("The trigger {} for {} is dead: {}.", "trigger_id", "handler_id", "note"),
}


def slack_message(envelope: TriggerEnvelope) -> dict[str, Any]:
    data = msgspec.json.decode(envelope.data)
    if envelope.type in _SUMMARIES:
        sentence, *keys = _SUMMARIES[envelope.type]
        text = sentence.format(*(_code(data[key]) for key in keys))
    elif envelope.type == "tool.changed":
        text = _change(data)
    else:
        arguments = visible_json(msgspec.json.encode(data["arguments"]))
        if len(arguments) > MAX_ARGUMENT_CHARACTERS:
            arguments = arguments[:MAX_ARGUMENT_CHARACTERS] + "\n… (the review page has all of it)"
        until = data["expires_at"][:16].replace("T", " ")
        lines = [
            f"*Approval needed:* {_code(data['principal'])} wants to call {_code(data['tool'])}",
            f"Rule {_code(data['rule'])}"
            + (f": {_escaped(readable(data['reason']))}" if data["reason"] else ""),
            f"```{_escaped(arguments)}```",
            f"<{_escaped(data['review_url'])}|Review it> before {until} UTC.",
        ]
        text = "\n".join(lines)
    return {"text": text, "unfurl_links": False, "unfurl_media": False}


def _change(data: dict[str, Any]) -> str:
    text = f"The instructions of {_code(data['upstream'])} have changed."
    if data["tool"] is not None:
        text = f"The {data['kind']} {_code(data['tool'])} was {data['change']}."
    if data["loosened"]:
        text += f" *It now says that it {in_words(data['loosened'])}.*"
    if data["status"] != "pending":
        return text
    state = "The change is withheld." if data["withheld"] else "The change is already being served."
    return f"{text} {state} <{_escaped(data['review_url'])}|Review it>"


def _code(value: object) -> str:
    return f"`{_escaped(visible(str(value)))}`"


def _escaped(text: str) -> str:
    """So that it can neither mention nor link, nor leave its code span."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("`", "\\u0060")
