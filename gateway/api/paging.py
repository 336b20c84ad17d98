"""Lists that come in pages."""

import base64
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from gateway.base.errors import InvalidRequest

T = TypeVar("T")


class PageQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None

    def position(self) -> str | None:
        try:
            return bytes.decode(base64.b64decode(self.cursor, b"-_", validate=True)) if self.cursor else None
        except ValueError:
            raise bad_cursor() from None


class Listed(Struct, Generic[T]):
    items: list[T]
    next_cursor: str | None


def listed(items: list[T], position: str | None = None) -> Listed[T]:
    return Listed(items, None if position is None else base64.urlsafe_b64encode(position.encode()).decode())


def bad_cursor() -> InvalidRequest:
    return InvalidRequest("The cursor is not one that this route gave out")
