"""Puts other people's text into a Slack message, where it can then neither mention, link nor format."""

from gateway.base.escaping import visible


def escaped(text: str) -> str:
    """Enough for a `plain_text` object."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def code(value: object) -> str:
    return f"`{_in_code(visible(str(value)))}`"


def code_block(text: str) -> str:
    return f"```{_in_code(text)}```"


def link(url: str, label: str) -> str:
    return f"<{escaped(url)}|{label}>"


def _in_code(text: str) -> str:
    """Slack has no escape for a backtick, so it is spelled as JSON would."""
    return escaped(text).replace("`", "\\u0060")
