"""The ways in which an upstream might act on another value than the one that a condition would judge."""

from collections.abc import Collection
from typing import Any

from gateway.policy.arguments import Arguments
from gateway.policy.usage import Path, Usage

MAX_VALUES = 20_000  # in the arguments that a condition reads
_TOO_MANY = f"the arguments that it reads hold more than {MAX_VALUES} values"
_KINDS = {
    str: "text",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class _Spellings:
    """Go's JSON decoder, for one, ignores the case of keys."""

    def __init__(self, wanted: Collection[str], accepted: Collection[str]) -> None:
        self.folded = {key.casefold() for key in wanted}
        self._accepted = accepted

    def check(self, mapping: Arguments) -> str | None:
        for key in mapping:
            if key not in self._accepted and key.casefold() in self.folded:
                return f"the arguments spell a key as {key[:60]!r}"
        return None


class AmbiguityCheck:
    def __init__(self, usage: Usage) -> None:
        keys = {path[1:]: names for path, names in usage.keys.items() if path[0] == "args"}
        self.names = usage.computed_keys.union(*keys.values())  # every key that the condition spells out
        self._anywhere = _Spellings(usage.computed_keys, self.names)
        self._spellings = [(path, _Spellings(names, names)) for path, names in keys.items()]
        self._kinds = [
            (path[1:], {_KINDS[each] for each in types})
            for path, types in usage.types.items()
            if path[0] == "args"
        ]

    def doubt(self, arguments: Arguments, read: Arguments) -> str | None:
        """`read` is the part of `arguments` that the condition can see."""
        if found := self._in_any_value(arguments, read):
            return found
        for path, spellings in self._spellings:
            for value in _values_at(path, arguments) if path else (arguments,):
                if isinstance(value, dict) and (found := spellings.check(value)):
                    return found
        for path, kinds in self._kinds:  # "true" == true is false, but a server may coerce it
            for value in _values_at(path, arguments):
                if value is not None and _KINDS[type(value)] not in kinds:
                    return f"{_written(path)} is {_KINDS[type(value)]}, not {' or '.join(sorted(kinds))}"
        return None

    def _in_any_value(self, arguments: Arguments, read: Arguments) -> str | None:
        if doubt := self._in_keys(arguments):
            return doubt
        values = list(read.values())
        for value in values:  # which grows
            if (kind := type(value)) is str:
                if "\0" in value:  # CEL, like C, would stop reading there
                    return "an argument holds a NUL character"
            elif kind is list or kind is dict:
                if kind is dict and (doubt := self._in_keys(value)):
                    return doubt
                values += value.values() if kind is dict else value
                if len(values) + len(arguments) - len(read) >= MAX_VALUES:
                    return _TOO_MANY
        return _TOO_MANY if len(arguments) >= MAX_VALUES else None

    def _in_keys(self, mapping: Arguments) -> str | None:
        if "\0" in "".join(mapping):
            return "an argument's key holds a NUL character"
        return self._anywhere.check(mapping) if self._anywhere.folded else None


def _values_at(path: Path, arguments: Arguments) -> list[Any]:
    values: list[Any] = [arguments]
    for step in path:
        if isinstance(step, str):
            values = [value[step] for value in values if isinstance(value, dict) and step in value]
        else:
            chosen = slice(None) if step is ... else slice(step, step + 1)
            values = [item for value in values if isinstance(value, list) for item in value[chosen]]
    return values


def _written(path: Path) -> str:
    steps = (f".{step}" if isinstance(step, str) else f"[{'…' if step is ... else step}]" for step in path)
    return "args" + "".join(steps)
