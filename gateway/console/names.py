"""Finds the principals that a page mentions, so that it can show what people are called."""

from collections.abc import Iterator

from msgspec import Struct

_FIELDS = ("principal", "owner", "handler_owner", "author", "by", "decided_by", "created_by")
_CONTAINERS = ("items", "votes")


def principals_in(value: object) -> Iterator[str]:
    """`value` is what routes have answered."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from principals_in(item)
    elif isinstance(value, Struct):
        for field in _FIELDS:
            if isinstance(names := getattr(value, field, None), str):
                yield from names.split(", ")  # several may have decided
        for field in _CONTAINERS:
            yield from principals_in(getattr(value, field, None))
