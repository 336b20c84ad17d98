"""What an upstream's `tools` setting makes of its tools."""

from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec import Raw
from msgspec.structs import asdict, replace

from gateway.base.globs import matcher
from gateway.protocol.fields import Fields, fields_of, opened, raw, read, without
from gateway.protocol.tools import HINT_KEYS, Hints
from gateway.settings.tools import ToolOverride
from gateway.upstream.lists.listing import Listing, ListItem

NO_OVERRIDE = ToolOverride()
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    tuple: {"array"},
    dict: {"object"},
}
_MAX_DEPTH = 8  # of those within each other


class Overrides:
    def __init__(self, settings: Mapping[str, ToolOverride], rename: Callable[[str], str]) -> None:
        self._settings = settings
        self._rename = rename
        self._new_names = {override.name for override in settings.values() if override.name}

    def __bool__(self) -> bool:
        return bool(self._settings)

    def of(self, name: str) -> ToolOverride:
        """For each key, the entry with the tool's own name decides, or else the first glob that sets it."""
        merged = NO_OVERRIDE
        for glob in reversed(self._matching(name)):
            override = self._settings[glob]
            stated = {key: value for key, value in asdict(override).items() if value is not None}
            if override.is_writing:
                stated["read_only"] = False
            elif override.read_only:
                stated = {"destructive": None, "idempotent": None} | stated
            merged = replace(merged, **stated | {"arguments": merged.arguments | override.arguments})
        return replace(merged, destructive=False, idempotent=True) if merged.read_only else merged

    def allows_unlisted(self, name: str) -> bool:
        """Not if a server that ignores case or spaces could take it for a tool with other overrides."""
        loosely = {glob for glob in self._settings if matcher((glob,), True)(name.strip())}
        return not self.of(name).hide and name not in self._new_names and loosely <= {*self._matching(name)}

    def apply(self, listing: Listing) -> Listing:
        overrides = {name: self.of(name) for name in listing.by_name}
        served = listing.with_only(())
        served.hidden = tuple(name for name, override in overrides.items() if override.hide)
        shown = [
            self._changed(item, overrides[name])
            for name, item in listing.by_name.items()
            if not overrides[name].hide
        ]
        # Taken even while its tool is away, or the server could offer another under that name.
        taken = {self._rename(name) for name in self._new_names}
        for item in shown:
            if item.exposed in taken and not overrides[item.name].name:
                served.withheld[item.name] = "an override gives its name to another tool"
            else:
                served.add(item)
        for name in listing.withheld:
            if (override := self.of(name)).hide:
                served.unaccepted -= {name}
            elif override.name:
                served.withheld_exposed[self._rename(override.name)] = name
        return served

    def warnings(self, listing: Listing) -> Iterator[str]:
        """`listing` is the server's own."""
        names = [*listing.by_name, *listing.withheld]
        for glob, override in self._settings.items():
            if not (matched := [name for name in names if name == glob or matcher((glob,))(name)]):
                yield (
                    f"The override '{glob}' matches no tool that is listed to a client with no capabilities; "
                    "overrides use the server's own names"
                )
                continue
            tools = [listing.by_name[name] for name in matched if name in listing.by_name]
            for argument, value in override.arguments.items() if tools else ():
                types = {kind for tool in tools for kind in _types_of(tool, argument)}
                if types and types.isdisjoint(_JSON_TYPES.get(type(value), {"null"})):
                    wanted = " or ".join(sorted(types))
                    yield f"The override '{glob}' fixes '{argument}' to a value whose type is not {wanted}"
                if not any(argument in parameters_of(tool) for tool in tools):
                    yield f"The override '{glob}' fixes '{argument}', which none of its tools declares"

    def _matching(self, name: str) -> list[str]:
        globs = [glob for glob in self._settings if glob != name and matcher((glob,))(name)]
        return [name, *globs] if name in self._settings else globs

    def _changed(self, item: ListItem, override: ToolOverride) -> ListItem:
        if override == NO_OVERRIDE or item.traits is None:
            return item
        exposed = self._rename(override.name) if override.name else item.exposed
        own = opened(item.definitions["modern"])
        changes = fields_of(name=exposed, title=override.title, description=override.description)
        annotations = opened(own.get("annotations"))
        stated = fields_of(**_annotations(override), title=override.title if "title" in annotations else None)
        if stated:
            changes["annotations"] = raw(annotations := annotations | stated)
        if override.arguments:
            changes["inputSchema"] = raw(_without_parameters(_input_schema(item), override.arguments))
        return replace(
            item,
            exposed=exposed,
            unprefixed=override.name or item.name,
            definitions={era: raw(opened(each) | changes) for era, each in item.definitions.items()},
            traits=replace(
                item.traits, hints=Hints.of(*(read(annotations.get(key), bool) for key in HINT_KEYS))
            ),
            fixed=fixed_arguments(override),
        )


def fixed_arguments(override: ToolOverride) -> Fields:
    return {name: raw(value) for name, value in override.arguments.items()}


def unlisted_hints(override: ToolOverride) -> Hints:
    return Hints.of(*_annotations(override).values())


def parameters_of(tool: ListItem) -> set[str]:
    return _parameters(_input_schema(tool))


def _types_of(tool: ListItem, parameter: str) -> list[str]:
    declared = opened(opened(_input_schema(tool).get("properties")).get(parameter)).get("type")
    return [one] if (one := read(declared, str)) else read(declared, list[str]) or []


def _annotations(override: ToolOverride) -> dict[str, bool | None]:
    hints = override.read_only, override.destructive, override.idempotent, override.open_world
    return dict(zip(HINT_KEYS, hints, strict=True))


def _input_schema(tool: ListItem) -> Fields:
    return opened(opened(tool.definitions["modern"])["inputSchema"])


def _parameters(schema: Fields, depth: int = _MAX_DEPTH) -> set[str]:
    parts = [part for key in _COMBINATIONS for part in read(schema.get(key), list[Raw]) or () if depth]
    return set(opened(schema.get("properties"))).union(
        *(_parameters(opened(part), depth - 1) for part in parts)
    )


def _without_parameters(schema: Fields, names: Collection[str], depth: int = _MAX_DEPTH) -> Fields:
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = raw(without(opened(schema["properties"]), *names))
    if (required := read(schema.get("required"), list[str])) is not None:
        schema["required"] = raw([name for name in required if name not in names])
    for key in _COMBINATIONS if depth else ():
        if parts := read(schema.get(key), list[Fields]):
            schema[key] = raw([_without_parameters(part, names, depth - 1) for part in parts])
    return schema
