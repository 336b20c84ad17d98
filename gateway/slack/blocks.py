"""The pieces of Block Kit that the app's messages are made of."""

from datetime import datetime
from typing import Any

from gateway.base.escaping import readable
from gateway.base.mrkdwn import escaped

Block = dict[str, Any]

MAX_TEXT = 1400  # within Slack's 3,000, even if it counts each character twice


def button(action: str, style: str, value: str) -> Block:
    return {
        "type": "button",
        "action_id": action,
        "text": plain(action.title()),
        "style": style,
        "value": value,
    }


def section(*lines: str) -> Block:
    return {"type": "section", "text": plain(*lines)}


def plain(*lines: str) -> Block:
    """A line break inside a line could pass for another fact."""
    text = "\n".join(escaped(readable(" ".join(line[:MAX_TEXT].split()))) for line in lines)
    return {
        "type": "plain_text",
        "text": text if len(text) < MAX_TEXT else f"{text[:MAX_TEXT]}…",
        "emoji": False,
    }


def formatted(text: str) -> Block:
    """Without `verbatim`, Slack would make links and mentions of bare words."""
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def local_time(moment: datetime) -> str:
    return f"<!date^{moment.timestamp():.0f}^{{date_short_pretty}} {{time}}|{moment:%Y-%m-%d %H:%M} UTC>"
