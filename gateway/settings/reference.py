"""The JSON Schema and the Markdown reference of the configuration, generated from its types."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from gateway.settings.document import DURATION, Duration, Pem, is_struct, meta_of, unwrap
from gateway.settings.model import Settings

_VARIABLE = {"type": "string", "pattern": r"\$\{"}


def json_schema() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "MCP Gateway configuration", **_schema(Settings)}


def markdown_reference() -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|", *_rows(Settings, "")]
    return "\n".join(rows)


def _default(field: FieldInfo) -> Any:
    """As one would write it in the file."""
    return _written(field.default_factory() if callable(field.default_factory) else field.default)


def _written(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_written, value))
    if isinstance(value, Duration):
        units = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
        return next(f"{value // size:.0f}{unit}" for unit, size in units if value % size == 0)
    return value


def _schema(annotated: Any) -> dict[str, Any]:
    kind, nullable = unwrap(annotated)
    meta = meta_of(annotated)
    forms: list[dict[str, Any]]
    if kind is Any:
        forms = [{}]
    elif is_struct(kind):
        fields = msgspec.structs.fields(kind)
        properties = {field.encode_name: _schema(field.type) for field in fields}
        for field in fields:
            if not field.required and not is_struct(unwrap(field.type)[0]):
                properties[field.encode_name]["default"] = _default(field)
        required = [field.encode_name for field in fields if field.required]
        forms = [{"type": "object", "properties": properties, "additionalProperties": False}]
        forms[0] |= {"required": required} if required else {}
    elif get_origin(kind) is dict:
        forms = [{"type": "object", "additionalProperties": _schema(get_args(kind)[1])}]
    elif get_origin(kind) is tuple:
        forms = [{"type": "array", "items": _schema(get_args(kind)[0])}]
    elif get_origin(kind) is Literal:
        forms = [{"enum": list(get_args(kind))}, _VARIABLE]
    elif kind is Duration:
        text = {"type": "string", "pattern": f"^{DURATION}$"}
        forms = [text, {"type": "number", "exclusiveMinimum": 0}, _VARIABLE]
    elif kind in (str, Path, Pem):
        forms = [{"type": ["string", "number", "boolean"]}]  # any scalar is read as its text
    else:
        bounds = {key: n for key, n in (("minimum", meta.ge), ("maximum", meta.le)) if n is not None}
        forms = [{"type": "boolean" if kind is bool else "integer", **bounds}, _VARIABLE]
    if nullable:
        forms.append({"type": "null"})
    described = {"description": meta.description} if meta.description else {}
    return described | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _rows(struct: type[msgspec.Struct], prefix: str) -> Iterator[str]:
    for field in msgspec.structs.fields(struct):
        kind, _ = unwrap(field.type)
        key = prefix + field.encode_name
        member, suffix = kind, ""
        if get_origin(kind) is dict:
            member, suffix = get_args(kind)[1], ".<name>"
        elif get_origin(kind) is tuple:
            member, suffix = get_args(kind)[0], "[]"
        if meaning := meta_of(field.type).description:
            if get_origin(member) is Literal:
                meaning += " One of " + ", ".join(f"`{choice}`" for choice in get_args(member)) + "."
            value = None if field.required else _default(field)
            shown = f"`{value}`" if value and isinstance(value, str) else f"`{json.dumps(value)}`"
            default = "required" if field.required else "" if value is None else shown
            yield f"| `{key}` | {default} | {meaning} |"
        if is_struct(member):
            yield from _rows(member, f"{key}{suffix}.")
