"""One of an upstream's four lists, checked, renamed and ready to be merged."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.protocol.definitions import has_repeated_key, normalized
from gateway.protocol.errors import quoted
from gateway.protocol.fields import Fields, fields_of, opened, raw, read
from gateway.protocol.measure import nests_deeper_than
from gateway.protocol.shapes import boxed_schema
from gateway.protocol.tools import ToolTraits, definition_digest, tool_traits
from gateway.protocol.uris import APP_SCHEME, uris_in
from gateway.protocol.versions import Era

MAX_DEPTH = 200  # of an item. Much deeper, and taking its digest would overflow the stack


class ListKind(Struct, frozen=True, eq=False):
    method: str
    field: str  # of the result
    key: str  # of an item
    feature: Literal["tools", "prompts", "resources"]  # the capability, and the name in `list_changed`

    def unknown(self, name: str) -> str:
        return f"Unknown {self.field.removesuffix('s')}: {quoted(name)}"


TOOLS = ListKind("tools/list", "tools", "name", "tools")
PROMPTS = ListKind("prompts/list", "prompts", "name", "prompts")
RESOURCES = ListKind("resources/list", "resources", "uri", "resources")
TEMPLATES = ListKind("resources/templates/list", "resourceTemplates", "uriTemplate", "resources")
KINDS = (TOOLS, PROMPTS, RESOURCES, TEMPLATES)


class ListItem(Struct, frozen=True):
    name: str  # the upstream's own name, or URI
    exposed: str
    unprefixed: str  # at the upstream's own endpoint: its name, unless an override gives it another
    definitions: dict[Era, Raw]  # under the exposed name, as each era's clients need it
    traits: ToolTraits | None = None
    pages: tuple[str, ...] = ()  # of MCP Apps: the one that it is, or those that it names
    for_apps: bool = True  # whether its server's apps may call it
    governed: bool = True  # if not, it is the gateway's own, and outside the rules
    fixed: Fields = {}  # arguments that the gateway sets
    for_models: bool = True  # if not, only its server's apps are meant to call it

    def with_digest(self) -> "ListItem":
        traits = self.traits and replace(self.traits, digest=definition_digest(self.definitions["modern"]))
        return replace(self, traits=traits)

    def definition(self, era: Era, *, prefixed: bool) -> Raw:
        if prefixed or self.unprefixed == self.exposed:
            return self.definitions[era]
        return raw(opened(self.definitions[era]) | fields_of(name=self.unprefixed))


@dataclass(eq=False)
class Listing:
    by_name: dict[str, ListItem] = field(default_factory=dict)
    by_exposed: dict[str, ListItem] = field(default_factory=dict)
    by_unprefixed: dict[str, ListItem] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()  # by an override
    withheld: dict[str, str] = field(default_factory=dict)  # name: why
    unaccepted: frozenset[str] = frozenset()  # those of them that differ from their pins
    withheld_exposed: dict[str, str] = field(default_factory=dict)  # exposed name: name
    pages: dict[str, list[ListItem]] = field(default_factory=dict)  # by URI
    warning: str | None = None  # about the list as a whole
    needs_connection: bool = False  # it stands in for the server's own, until the caller has an account there

    def add(self, item: ListItem) -> None:
        self.by_name[item.name] = self.by_exposed[item.exposed] = self.by_unprefixed[item.unprefixed] = item
        for uri in item.pages:
            self.pages.setdefault(uri, []).append(item)

    def withhold(self, name: str, exposed: str, reason: str) -> None:
        self.withheld[name], self.withheld_exposed[exposed] = reason, name

    def with_only(self, items: Iterable[ListItem]) -> "Listing":
        listing = Listing(
            withheld=dict(self.withheld),
            unaccepted=self.unaccepted,
            withheld_exposed=dict(self.withheld_exposed),
            warning=self.warning,
            needs_connection=self.needs_connection,
        )
        for item in items:
            listing.add(item)
        return listing


EMPTY = Listing()


def build_listing(
    kind: ListKind, items: Sequence[Raw], rename: Callable[[str], str], *, tasks: bool
) -> Listing:
    """`tasks` says that the server may answer any call with a task, which legacy clients learn per tool."""
    listing = Listing()
    for number, item in enumerate(items, start=1):
        fields = opened(item)
        name = read(fields.get(kind.key), str)
        if not name:
            listing.withheld[f"(item {number})"] = f"it has no {kind.key}"
            continue
        exposed = rename(name) if kind.key == "name" else name
        if exposed in listing.by_exposed:
            listing.withheld[f"{name} (item {number})"] = "an earlier item has the same name"
            continue
        try:
            listing.add(_entry(kind, item, fields, name, exposed, tasks))
        except (ValueError, RecursionError) as error:
            listing.withhold(name, exposed, str(error)[:300])
    return listing


def _entry(kind: ListKind, item: Raw, fields: Fields, name: str, exposed: str, tasks: bool) -> ListItem:
    if nests_deeper_than(bytes(item), MAX_DEPTH):
        raise ValueError(f"it is nested deeper than {MAX_DEPTH} levels")
    # Decoded whole, since invalid text in one item would spoil the list that it is merged into.
    whole = msgspec.json.decode(item, type=dict[str, Any])
    if not isinstance(whole.get("name"), str):
        raise ValueError("it has no name")
    # What a repeated key first had would reach a model unseen by any check.
    fields = normalized(opened(raw(whole)) if has_repeated_key(item) else fields)
    traits = tool_traits(raw(fields)) if kind is TOOLS else None
    if exposed != name:
        fields["name"] = raw(exposed)
    for_legacy: Fields = {}
    if traits and traits.boxed:
        for_legacy["outputSchema"] = boxed_schema(fields["outputSchema"])
    if traits and tasks and "execution" not in fields:
        for_legacy["execution"] = raw({"taskSupport": "optional"})
    modern, meta = raw(fields), fields.get("_meta", raw({}))
    uris = uris_in(meta) if kind is TOOLS else [name] * (kind is RESOURCES)
    visibility = read(opened(opened(meta).get("ui")).get("visibility"), list[Any])
    return ListItem(
        name,
        exposed,
        name,
        {"modern": modern, "legacy": raw(fields | for_legacy) if for_legacy else modern},
        traits,
        tuple(dict.fromkeys(uri for uri in uris if uri.startswith(APP_SCHEME))),
        for_apps=visibility is None or "app" in visibility,
        for_models=visibility is None or "model" in visibility,
    )
