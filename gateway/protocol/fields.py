"""A JSON object opened one level deep.

Values stay encoded, so what the gateway does not look at passes through byte for byte: unknown
fields, large integers, a 10 MiB result.
"""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gateway.protocol.errors import INVALID_PARAMS, RpcError

Fields = dict[str, Raw]
T = TypeVar("T")

encode = msgspec.json.Encoder().encode


class _Decoders(dict[Any, msgspec.json.Decoder[Any]]):
    def __missing__(self, kind: Any) -> msgspec.json.Decoder[Any]:
        return self.setdefault(kind, msgspec.json.Decoder(kind))


_decoders = _Decoders()


def raw(value: Any) -> Raw:
    return Raw(encode(value))


def fields_of(**values: Any) -> Fields:
    return {key: raw(value) for key, value in values.items() if value is not None}


def read(value: Raw | None, kind: type[T]) -> T | None:
    """The value, or None if it is absent or of another type."""
    if value is None:
        return None
    try:
        decoded: T = _decoders[kind].decode(value)
    except (ValueError, RecursionError):
        return None
    return decoded


def opened(value: Raw | None) -> Fields:
    return read(value, Fields) or {}


def require(params: Fields, key: str, kind: type[T]) -> T:
    """A parameter that the caller must have sent."""
    if key not in params:
        raise RpcError(INVALID_PARAMS, f"The parameter '{key}' is missing")
    try:
        decoded: T = _decoders[kind].decode(params[key])
    except ValueError as error:
        raise RpcError(INVALID_PARAMS, f"The parameter '{key}' is invalid: {str(error)[:200]}") from None
    return decoded


def without(fields: Fields, *keys: str) -> Fields:
    kept = fields.copy()
    for key in keys:
        kept.pop(key, None)
    return kept


def with_meta(fields: Fields, key: str, value: Raw | None) -> Fields:
    """A copy with one key of `_meta` set, or removed if the value is None."""
    if value is not None:
        return {**fields, "_meta": raw({**opened(fields.get("_meta")), key: value})}
    meta = opened(fields.get("_meta"))
    if meta.pop(key, None) is None:
        return fields
    return {**fields, "_meta": raw(meta)} if meta else without(fields, "_meta")


def is_object(value: Raw) -> bool:
    return memoryview(value)[0] == ord("{")


def size_of(fields: Fields) -> int:
    """The length of their JSON, without building it."""
    size = 1
    for key, value in fields.items():
        size += len(key) + len(value) + 4  # two quotes, a colon and a comma
    return size
