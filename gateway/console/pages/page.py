"""What a page is made of."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from gateway.console.visit import Visit

Values = dict[str, Any]


class FormResult(Struct, frozen=True):
    """What a form has done, going by its route's answer. In the past tense, since the page may change."""

    text: str
    tone: Literal["good", "warn", "bad"] = "good"
    secret: str | None = None  # for the person to copy


Action = Callable[[Visit], Awaitable[FormResult]]


class Export(Struct, frozen=True):
    """All that a page's route lists, as a file."""

    query: Callable[[Visit], Awaitable[Values]]
    columns: tuple[str, ...]


class ConsolePage(Struct, frozen=True):
    path: str
    template: str
    needs: str  # the route without which it is not offered
    load: Callable[[Visit], Awaitable[Values]]
    actions: dict[str, Action] = {}
    title: str | None = None  # in the navigation
    section: str | None = None  # the title that it falls under, if it has none
    export: Export | None = None
    form_may_leave: bool = False  # one of its forms sends the browser to another site


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
