"""Lists that come in pages."""

import base64
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from gateway.base.errors import InvalidRequest

T = TypeVar("T")


Limit = Annotated[int, Meta(ge=1, le=1000)]


class PageQuery(Struct, forbid_unknown_fields=True):
    limit: Limit = 100
    cursor: str | None = None

    def position(self) -> str | None:
        return position_in(self.cursor)


class Listed(Struct, Generic[T]):
    items: list[T]
    next_cursor: str | None


def listed(items: list[T], position: str | None = None) -> Listed[T]:
    return Listed(items, None if position is None else base64.urlsafe_b64encode(position.encode()).decode())


def position_in(cursor: str | None) -> str | None:
    try:
        return bytes.decode(base64.b64decode(cursor, b"-_", validate=True)) if cursor else None
    except ValueError:
        raise bad_cursor() from None


def bad_cursor() -> InvalidRequest:
    return InvalidRequest(
        "The cursor is not one that this route gave out, or what it names is gone; start again"
    )
