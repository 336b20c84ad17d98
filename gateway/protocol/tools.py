"""Reads a tool's definition: whether clients can take it, and what the gateway must know to call it."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from gateway.protocol.fields import opened, read
from gateway.protocol.headers import MirroredParam

JsonType = Literal["object", "array", "string", "number", "integer", "boolean", "null"]
_HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110, 5.6.2
# These differ by prefix, era or request, and do not say what the tool does.
_INCIDENTAL_KEYS = ("name", "icons", "execution", "_meta")
_SET_KEYWORDS = ("enum", "required", "type")
MAX_DESCRIPTION = 4000
_HINT_KEYS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")


class _Schema(Struct, rename="camel"):
    """The keywords that give a JSON Schema its structure, in the forms that draft 7 or 2020-12 allows."""

    type: JsonType | list[JsonType] | UnsetType = UNSET
    required: list[str] = []
    enum: list[Any] = []
    description: str | None = None
    header: Any = field(default=UNSET, name="x-mcp-header")
    properties: "dict[str, _Schema | bool]" = {}
    pattern_properties: "dict[str, _Schema | bool]" = {}
    dependent_schemas: "dict[str, _Schema | bool]" = {}
    definitions: "dict[str, _Schema | bool]" = {}
    defs: "dict[str, _Schema | bool]" = field(default={}, name="$defs")
    all_of: "list[_Schema | bool]" = []
    any_of: "list[_Schema | bool]" = []
    one_of: "list[_Schema | bool]" = []
    prefix_items: "list[_Schema | bool]" = []
    items: "_Schema | bool | list[_Schema | bool]" = True
    contains: "_Schema | bool" = True
    additional_properties: "_Schema | bool" = True
    property_names: "_Schema | bool" = True
    not_: "_Schema | bool" = field(default=True, name="not")
    if_: "_Schema | bool" = field(default=True, name="if")
    then: "_Schema | bool" = True
    else_: "_Schema | bool" = field(default=True, name="else")


class _Execution(Struct, rename="camel"):
    task_support: Literal["forbidden", "optional", "required"] = "forbidden"


class _Tool(Struct, rename="camel"):
    input_schema: _Schema
    output_schema: _Schema | None = None
    title: str | None = None
    description: str | None = None
    annotations: dict[str, Any] | None = None
    execution: _Execution | None = None


class Hints(Struct, frozen=True, array_like=True):
    """A tool's annotations, with the specification's defaults for those that it leaves out."""

    read_only: bool = False
    destructive: bool = True
    idempotent: bool = False
    open_world: bool = True

    @classmethod
    def of(cls, read_only: object, destructive: object, idempotent: object, open_world: object) -> "Hints":
        reads = read_only is True
        return cls(
            reads,
            not reads and destructive is not False,
            reads or idempotent is True,
            open_world is not False,
        )

    def as_annotations(self) -> dict[str, bool]:
        return dict(zip(_HINT_KEYS, msgspec.structs.astuple(self), strict=True))


class ToolTraits(Struct, frozen=True):
    mirrored: tuple[MirroredParam, ...] = ()
    task_support: str = "forbidden"  # as a legacy server declares it
    boxed: bool = False  # see Result.boxed
    hints: Hints = Hints()


_decode = msgspec.json.Decoder(_Tool).decode
_canonical = msgspec.json.Encoder(order="sorted").encode


def tool_traits(definition: Raw) -> ToolTraits:
    """Raises ValueError, saying why, for a definition that would make a client drop its whole list."""
    tool = _decode(definition)
    if tool.input_schema.type != "object":
        raise ValueError('the root of inputSchema must have "type": "object"')
    mirrored = tuple(_mirrored(tool.input_schema, ()))
    if len({param.header.lower() for param in mirrored}) < len(mirrored):
        raise ValueError("two arguments have the same x-mcp-header")
    return ToolTraits(
        mirrored,
        (tool.execution or _Execution()).task_support,
        boxed=tool.output_schema is not None and tool.output_schema.type != "object",
        hints=Hints.of(*map((tool.annotations or {}).get, _HINT_KEYS)),
    )


def definition_digest(definition: Raw | None) -> str | None:
    """The same for two definitions that say the same, whatever the order of their keys."""
    if definition is None:
        return None
    fields = msgspec.json.decode(definition)
    said = {key: value for key, value in fields.items() if key not in _INCIDENTAL_KEYS and value is not None}
    return hashlib.sha256(_canonical(_with_sets_sorted(said))).hexdigest()[:32]


def _with_sets_sorted(node: Any, key: str | None = None) -> Any:
    """A server that builds these from a set lists them in another order each time that it starts."""
    if isinstance(node, dict):
        return {name: _with_sets_sorted(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return sorted(node, key=_canonical) if key in _SET_KEYWORDS else list(map(_with_sets_sorted, node))
    return node


def description_of(definition: Raw | None) -> str | None:
    """As much of it as an approver is shown."""
    description = read(opened(definition).get("description"), str)
    return description and description[:MAX_DESCRIPTION]


def schema_of(kind: type) -> Any:
    """The JSON Schema of a type, without the references that some clients cannot follow."""
    (root,), named = msgspec.json.schema_components([kind], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {**named[node["$ref"]], **node} if "$ref" in node else node
        return {key: inlined(value) for key, value in node.items() if key not in ("$ref", "title")}

    return inlined(root)


def _mirrored(schema: _Schema, path: tuple[str, ...] | None) -> Iterator[MirroredParam]:
    """`path` is None once the walk has left the plain chain of `properties`."""
    if schema.header is not UNSET:
        if not path:
            raise ValueError("x-mcp-header is only allowed on a property reached through `properties`")
        if not isinstance(schema.header, str) or not _HEADER_TOKEN.fullmatch(schema.header):
            raise ValueError(f"the x-mcp-header of '{'.'.join(path)}' is not a legal header name")
        if schema.type not in ("string", "integer", "boolean"):
            raise ValueError(f"'{'.'.join(path)}' has x-mcp-header but is no string, integer or boolean")
        yield MirroredParam(f"Mcp-Param-{schema.header}", path)
    for name, child in schema.properties.items():
        if isinstance(child, _Schema):
            yield from _mirrored(child, None if path is None else (*path, name))
    for value in msgspec.structs.astuple(schema):
        if value is not schema.properties:
            members = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            )
            for child in members:
                if isinstance(child, _Schema):
                    yield from _mirrored(child, None)
