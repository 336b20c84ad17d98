"""The syntax tree of a compiled CEL expression.

The CEL library gives it only as a serialized `cel.expr.CheckedExpr`, and ships no classes for that.
The field numbers here are those of `syntax.proto` and `checked.proto` in the CEL specification.
"""

import struct
from typing import Any

from msgspec import Struct

_Message = dict[int, list[Any]]  # the values of each field, by its number


class Expr(Struct, frozen=True, kw_only=True):
    dynamic: bool  # its type is known only once it is evaluated


class Constant(Expr, frozen=True):
    value: bool | int | float | str | bytes | None


class Variable(Expr, frozen=True):
    name: str  # with a dot in front, it is the global one, even if a macro's variable has that name


class Select(Expr, frozen=True):
    operand: Expr
    field: str


class Apply(Expr, frozen=True):
    """A function or an operator, which CEL names like `_==_`. A method's receiver is its first operand."""

    function: str
    operands: tuple[Expr, ...]


class ListLiteral(Expr, frozen=True):
    items: tuple[Expr, ...]


class MapLiteral(Expr, frozen=True):
    entries: tuple[tuple[Expr, Expr], ...]


class Comprehension(Expr, frozen=True):
    """What a macro such as `exists` expands to."""

    variable: str
    collection: Expr
    loop: tuple[Expr, ...]  # the parts that see the variable
    around: tuple[Expr, ...]  # the accumulator's first value, and the result


def tree_of(serialized: bytes) -> Expr:
    checked = _read(_read(serialized)[2][0])  # inside a `google.protobuf.Any`
    types = {entry[1][0]: _read(entry[2][0]) for entry in map(_read, checked.get(3, ()))}

    def node(encoded: bytes) -> Expr:
        expression = _read(encoded)
        dynamic = 1 in types.get(expression.pop(2)[0], ())
        ((kind, (content,)),) = expression.items()
        parts = _read(content)
        match kind:
            case 3:
                return Constant(_constant(parts), dynamic=dynamic)
            case 4:
                return Variable(parts[1][0].decode(), dynamic=dynamic)
            case 5:
                select = Select(node(parts[1][0]), parts[2][0].decode(), dynamic=dynamic)
                return Apply("has", (select,), dynamic=False) if 3 in parts else select
            case 6:
                operands = map(node, parts.get(1, []) + parts.get(3, []))
                return Apply(parts[2][0].decode(), tuple(operands), dynamic=dynamic)
            case 7:
                return ListLiteral(tuple(map(node, parts.get(1, ()))), dynamic=dynamic)
            case 8:
                entries = [_read(entry) for entry in parts.get(2, ())]
                if 1 in parts:  # it builds a protocol buffer message of that name
                    values = (node(entry[4][0]) for entry in entries)
                    return Apply(parts[1][0].decode(), tuple(values), dynamic=dynamic)
                return MapLiteral(tuple((node(e[3][0]), node(e[4][0])) for e in entries), dynamic=dynamic)
            case 9:
                collection, first, goes_on, step, result = (node(parts[n][0]) for n in (2, 4, 5, 6, 7))
                variable = parts[1][0].decode()
                return Comprehension(variable, collection, (goes_on, step), (first, result), dynamic=dynamic)
        raise ValueError("uses a part of CEL that the gateway cannot examine")

    return node(checked[4][0])


def _read(encoded: bytes) -> _Message:
    """To a message that declares no fields, every field is an unknown one."""
    from google.protobuf import empty_pb2, unknown_fields  # it takes a while to import

    message: _Message = {}
    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(encoded))
    for field in fields:
        message.setdefault(field.field_number, []).append(field.data)
    return message


def _constant(parts: _Message) -> Any:
    ((kind, (data,)),) = parts.items()
    match kind:
        case 1:
            return None
        case 2:
            return bool(data)
        case 3 | 5:  # both arrive as the 64 bits of an unsigned integer
            return struct.unpack("q" if kind == 3 else "d", struct.pack("Q", data))[0]
        case 6:
            return data.decode()
    return data
