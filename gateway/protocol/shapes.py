"""Rewrites modern results into what a legacy revision can express."""

from typing import Any

import msgspec
from msgspec import Raw

from gateway.protocol.call import Result
from gateway.protocol.fields import Fields, is_object, opened, raw, read, with_meta, without
from gateway.protocol.versions import SERVER_INFO_KEY

# The revision that introduced each kind of content.
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_HAS_EVERY_KIND = max(_CONTENT_SINCE.values())
_BOX = "result"
_NULL = raw(None)
_DATA_KEYWORDS = ("const", "enum", "default", "examples")


def legacy_result(result: Result, version: str) -> Fields:
    fields = without(result.fields, "ttlMs", "cacheScope")
    if "_meta" in fields:
        fields = with_meta(fields, SERVER_INFO_KEY, None)
    output = fields.get("structuredContent")
    if output is not None and (result.boxed or not (is_object(output) or output == _NULL)):
        fields["structuredContent"] = raw({_BOX: output})
    if version < _HAS_EVERY_KIND:
        if blocks := read(fields.get("content"), list[Raw]):
            fields["content"] = raw([_content(block, version) for block in blocks])
        if messages := read(fields.get("messages"), list[Fields]):
            fields["messages"] = raw(
                [m | {"content": _content(m["content"], version)} if "content" in m else m for m in messages]
            )
    return fields


def _content(block: Raw, version: str) -> Raw:
    fields = opened(block)
    kind = read(fields.get("type"), str) or ""
    if _CONTENT_SINCE.get(kind, "") <= version:
        return block
    name, uri, media, about = (read(fields.get(k), str) for k in ("name", "uri", "mimeType", "description"))
    if kind == "audio":
        text = f"[Audio ({media}) left out: protocol revision {version} cannot carry it]"
    else:
        text = f"Resource {name}: {uri}" + (f" ({media})" if media else "") + (f"\n{about}" if about else "")
    kept = {key: fields[key] for key in ("annotations", "_meta") if key in fields}
    return raw({"type": "text", "text": text, **kept})


def boxed_schema(schema: Raw) -> Raw:
    """An object schema whose one property is `schema`, with its local references still pointing into it."""
    inner = msgspec.json.decode(schema)
    dialect = {"$schema": inner.pop("$schema")} if "$schema" in inner else {}
    return raw({**dialect, "type": "object", "properties": {_BOX: _rebased(inner)}, "required": [_BOX]})


def _rebased(node: Any, *, names: bool = False) -> Any:
    """`names` marks an object whose keys are property names rather than keywords."""
    if isinstance(node, list):
        return [_rebased(item) for item in node]
    if not isinstance(node, dict) or (not names and "$id" in node):  # an $id is its own base
        return node
    rebased = {}
    for key, value in node.items():
        if names:
            value = _rebased(value)
        elif key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            value = f"#/properties/{_BOX}{value[1:]}"
        elif key not in _DATA_KEYWORDS:
            value = _rebased(value, names=key in ("properties", "$defs", "definitions"))
        rebased[key] = value
    return rebased
