"""Rewrites what one official client accepts in a definition, and the other drops a whole list over.

The list is merged, so one server's `"title": null` would cost a client every other server's tools too.
"""

import json

from msgspec import Raw

from gateway.protocol.fields import Fields, opened, raw, read
from gateway.protocol.tools import HINT_KEYS

_NULL, _TRUE, _FALSE = Raw(b"null"), Raw(b"true"), Raw(b"false")
_AS_SCHEMA = {b"true": raw({}), b"false": raw({"not": {}})}
_OPTIONAL = frozenset(
    {"title", "description", "icons", "annotations", "_meta", "mimeType", "size", "sizes", "theme"}
    | {"outputSchema", "execution", "taskSupport", "arguments", "required", "properties"}
    | {"audience", "priority", "lastModified"}
)


def normalized(definition: Fields) -> Fields:
    """What needs no change keeps its bytes."""
    fields = _without_nulls(definition)
    for key, change in _OBJECTS.items():
        if key in fields and (changed := change(before := opened(fields[key]))) != before:
            fields[key] = raw(changed)
    for key in ("arguments", "icons"):
        members = read(fields.get(key), list[Fields]) or []
        if (cleaned := list(map(_without_nulls, members))) != members:
            fields[key] = raw(cleaned)
    return fields


def has_repeated_key(definition: Raw) -> bool:
    repeats: list[bool] = []
    json.loads(
        bytes(definition), object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs))
    )
    return any(repeats)


def _without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value != _NULL or key not in _OPTIONAL}


def _annotations(fields: Fields) -> Fields:
    """Policy takes a hint that is no boolean for absent, and so must a client."""
    kept = _without_nulls(fields).items()
    return {key: value for key, value in kept if key not in HINT_KEYS or value in (_TRUE, _FALSE)}


def _schema(fields: Fields) -> Fields:
    fields = _without_nulls(fields)
    properties = opened(fields.get("properties"))
    if _TRUE in properties.values() or _FALSE in properties.values():
        fields["properties"] = raw(
            {name: _AS_SCHEMA.get(bytes(each), each) for name, each in properties.items()}
        )
    return fields


_OBJECTS = {
    "annotations": _annotations,
    "execution": _without_nulls,
    "inputSchema": _schema,
    "outputSchema": _schema,
}
