"""Goes between principals' ids and what people are called."""

from collections.abc import Iterator

from msgspec import Struct

from gateway.api.search import has_words
from gateway.auth.identities import KnownPrincipal
from gateway.console.visit import Visit

MAX_KNOWN = 1000

_FIELDS = (
    "principal",
    "owner",
    "handler_owner",
    "author",
    "by",
    "decided_by",
    "created_by",
    "connected_by",
    "disabled_by",
    "actor",
    "target",
    "holder",
)
_CONTAINERS = ("items", "votes")


async def known_principals(visit: Visit) -> list[KnownPrincipal]:
    return list((await visit.call("GET /v1/principals", limit=MAX_KNOWN)).items)


def id_for(typed: str, known: list[KnownPrincipal]) -> str:
    """That of the one person whose name or email has these words, unless they are an id themselves."""
    called = [each.id for each in known if has_words(typed, (each.name, each.email))]
    return called[0] if len(called) == 1 and all(each.id != typed for each in known) else typed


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
