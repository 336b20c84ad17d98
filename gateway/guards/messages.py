"""Tells what a server has to say in a message from what MCP itself needs of it, which no guard may change."""

from typing import Protocol

import msgspec
from msgspec import Raw

from gateway.protocol.fields import Fields, opened, raw, read, without

OBJECT, LIST, TEXT = b'{["'

# Where they hold a single value.
_PROTOCOL_KEYS = frozenset(
    [
        "type",
        "role",
        "mimeType",
        "blob",
        "size",
        "priority",
        "lastModified",
        "isError",
        "resultType",
        "requestState",
        "ttlMs",
        "cacheScope",
        "code",
        "taskId",
        "status",
        "createdAt",
        "lastUpdatedAt",
        "pollIntervalMs",
        "progressToken",
        "progress",
        "total",
        "hasMore",
        "level",
        "method",
        "mode",
        "elicitationId",
        "maxTokens",
        "temperature",
        "includeContext",
        "toolUseId",
    ]
)
_PROTOCOL_META = ("io.modelcontextprotocol/", "mcp-gateway/")
# They hold more of MCP's own structures. Under any other key, all is the server's.
_NESTED = frozenset(
    ["content", "contents", "messages", "resource", "annotations", "completion", "params", "result", "error"]
)
_BINARY = ("image", "audio")

decode_object = msgspec.json.Decoder(Fields).decode
decode_list = msgspec.json.Decoder(list[Raw]).decode


class Rewriter(Protocol):
    def may_change(self, value: Raw) -> bool: ...

    def rewrite(self, key: str, value: Raw) -> Raw:
        """`value` is any JSON."""


def kind_of(value: Raw) -> int:
    return memoryview(value)[0]


def content_of(fields: Fields) -> Fields:
    """Without its ids, states and counts. Progress that has no message leaves nothing."""
    content = {key: value for key, value in fields.items() if not _is_protocols(key, value)}
    is_bare = "_meta" in content and all(key.startswith(_PROTOCOL_META) for key in opened(content["_meta"]))
    return without(content, "_meta") if is_bare else content


def rewritten(fields: Fields, rewriter: Rewriter) -> Fields:
    """Raises ValueError or RecursionError if it cannot be read."""
    is_binary = "data" in fields and read(fields.get("type"), str) in _BINARY
    return {
        key: value
        if _is_protocols(key, value) or (is_binary and key == "data")
        else _rewritten_value(key, value, rewriter)
        for key, value in fields.items()
    }


def _is_protocols(key: str, value: Raw) -> bool:
    return key in _PROTOCOL_KEYS and kind_of(value) not in (OBJECT, LIST)


def _rewritten_value(key: str, value: Raw, rewriter: Rewriter) -> Raw:
    kind = kind_of(value)
    if kind not in (OBJECT, LIST) or key not in (*_NESTED, "inputRequests", "_meta"):
        return rewriter.rewrite(key, value)
    if not rewriter.may_change(value):
        return value
    if kind == LIST:
        return raw([_rewritten_value(key, item, rewriter) for item in decode_list(value)])
    fields = decode_object(value)
    if key == "inputRequests":
        return raw({name: _rewritten_value("params", asked, rewriter) for name, asked in fields.items()})
    if key == "_meta":
        kept = {name: each for name, each in fields.items() if name.startswith(_PROTOCOL_META)}
        return raw(kept | opened(rewriter.rewrite(key, raw(without(fields, *kept)))))
    return raw(rewritten(fields, rewriter))
