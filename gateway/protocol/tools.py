"""Reads a tool's definition: whether clients can take it, and what the gateway must know to call it."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from gateway.protocol.fields import opened, read
from gateway.protocol.headers import MirroredParam

JsonType = Literal["object", "array", "string", "number", "integer", "boolean", "null"]
_HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # RFC 9110, 5.6.2
# These differ by prefix, era or request, and do not say what the tool does.
INCIDENTAL_KEYS = ("name", "icons", "execution", "_meta")
SET_KEYWORDS = ("enum", "required", "type")
MAX_DESCRIPTION = 4000
HINT_KEYS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")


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


_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "definitions", "$defs"})
_NESTING = frozenset(_Schema.__struct_encode_fields__) - {
    "type",
    "required",
    "enum",
    "description",
    "x-mcp-header",
}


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
        return dict(zip(HINT_KEYS, msgspec.structs.astuple(self), strict=True))


class ToolTraits(Struct, frozen=True):
    mirrored: tuple[MirroredParam, ...] = ()
    task_support: str = "forbidden"  # as a legacy server declares it
    boxed: bool = False  # see Result.boxed
    hints: Hints = Hints()
    digest: str | None = None  # if set, a process that defines the tool otherwise must not be called


_decode = msgspec.json.Decoder(_Tool).decode
_canonical = msgspec.json.Encoder(order="sorted").encode


def tool_traits(definition: Raw) -> ToolTraits:
    """Raises ValueError, saying why, for a definition that would make a client drop its whole list."""
    try:
        tool = _decode(definition)
    except msgspec.ValidationError as error:
        fields = msgspec.json.decode(definition)
        faults = (_fault(fields[key], key) for key in ("inputSchema", "outputSchema") if fields.get(key))
        raise ValueError(next(filter(None, faults), None) or _worded(error, "")) from None
    if tool.input_schema.type != "object":
        raise ValueError('the root of inputSchema must have "type": "object"')
    mirrored = tuple(_mirrored(tool.input_schema, (), plain=True))
    taken: dict[str, MirroredParam] = {}
    for param in mirrored:
        if (first := taken.setdefault(param.header.lower(), param)) is not param:
            raise ValueError(
                f"'{'.'.join(first.path)}' and '{'.'.join(param.path)}' have the same x-mcp-header"
            )
    return ToolTraits(
        mirrored,
        (tool.execution or _Execution()).task_support,
        boxed=tool.output_schema is not None and tool.output_schema.type != "object",
        hints=Hints.of(*map((tool.annotations or {}).get, HINT_KEYS)),
    )


def definition_digest(definition: Raw | None) -> str | None:
    """The same for two definitions that say the same, whatever the order of their keys."""
    if definition is None:
        return None
    fields = msgspec.json.decode(definition)
    said = {key: value for key, value in fields.items() if key not in INCIDENTAL_KEYS and value is not None}
    return hashlib.sha256(_canonical(_with_sets_sorted(said))).hexdigest()[:32]


def _with_sets_sorted(node: Any, key: str | None = None) -> Any:
    """A server that builds these from a set lists them in another order each time that it starts."""
    if isinstance(node, dict):
        return {name: _with_sets_sorted(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return sorted(node, key=_canonical) if key in SET_KEYWORDS else list(map(_with_sets_sorted, node))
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
        # A property may have either name too, and its value is no text.
        own = {key for key in ("$ref", "title") if isinstance(node.get(key), str)}
        return {key: inlined(value) for key, value in node.items() if key not in own}

    return inlined(root)


def _fault(schema: Any, path: str) -> str | None:
    """What is wrong with the innermost part that is. msgspec's own path leaves out a property's name."""
    try:
        msgspec.convert(schema, _Schema | bool)
    except msgspec.ValidationError as error:
        members = schema.items() if isinstance(schema, dict) else ()
        inner = (_fault(child, f"{path}.{key}") for key, child in _subschemas(members))
        return next(filter(None, inner), None) or _worded(error, path)
    return None


def _worded(error: msgspec.ValidationError, path: str) -> str:
    fault, _, place = str(error).partition(" - at `$")
    place = (path + place.removesuffix("`")).removeprefix(".")
    return f"in {place}: {fault}" if place else fault


def _subschemas(members: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for keyword, value in members:
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from ((f"{keyword}.{name}", child) for name, child in value.items())
        elif keyword in _NESTING and isinstance(value, list):
            yield from ((f"{keyword}[{index}]", child) for index, child in enumerate(value))
        elif keyword in _NESTING and keyword not in _BY_NAME:
            yield keyword, value


def _mirrored(schema: _Schema, path: tuple[str, ...], *, plain: bool) -> Iterator[MirroredParam]:
    """`plain` is false once the walk has left the chain of `properties`."""
    if schema.header is not UNSET:
        name = ".".join(path) or "inputSchema"
        if not path or not plain:
            raise ValueError(f"'{name}' has x-mcp-header but is no property reached through `properties`")
        if not isinstance(schema.header, str) or not _HEADER_TOKEN.fullmatch(schema.header):
            raise ValueError(f"the x-mcp-header of '{name}' is not a legal header name")
        if schema.type not in ("string", "integer", "boolean"):
            raise ValueError(f"'{name}' has x-mcp-header but is no string, integer or boolean")
        yield MirroredParam(f"Mcp-Param-{schema.header}", path)
    for name, child in schema.properties.items():
        if isinstance(child, _Schema):
            yield from _mirrored(child, (*path, name), plain=plain)
    members = zip(_Schema.__struct_encode_fields__, msgspec.structs.astuple(schema), strict=True)
    for place, child in _subschemas(member for member in members if member[0] != "properties"):
        if isinstance(child, _Schema):
            yield from _mirrored(child, (*path, place), plain=False)
