"""Tells a model that the server has lost the state which its earlier calls built up."""

from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol.call import Result
from gateway.protocol.fields import fields_of, raw, read, with_meta

RESET_KEY = "mcp-gateway/state-reset"


def with_reset_note(result: Result, upstream: str) -> Result:
    text = (
        f"Note from the gateway: the state of the server '{upstream}' was reset before this call. "
        "Whatever it held only in memory from earlier calls, such as open files or pages, is gone."
    )
    fields = with_meta(result.fields, RESET_KEY, raw(True))
    if (content := read(fields.get("content"), list[Raw])) is not None:
        fields |= fields_of(content=[*content, {"type": "text", "text": text}])
    return replace(result, fields=fields)
