"""A rule's `when`: a CEL expression that is true, false, or cannot be evaluated."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from msgspec import Struct

from gateway.policy.arguments import Arguments

FIELDS = {
    "principal": ("id", "kind", "owner", "groups", "roles"),
    "tool": ("name", "read_only", "destructive", "idempotent", "open_world"),
}
MAX_VALUES = 20_000  # in the arguments that a condition reads

_TEXT = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_PLAIN_TEXT = r"""(?:"[^"\\]*"|'[^'\\]*')"""
_STEP = rf"(?:\s*\.\s*[A-Za-z_]\w*\b(?!\s*\()|\[(?:{_PLAIN_TEXT}|\d+)\])"
_PATH = rf"(?<![\w.])args({_STEP}*)"
_LITERAL = rf"{_TEXT}|true\b|false\b|null\b|-?\d[\d.]*(?:[eE][-+]?\d+|u)?"
# Those that begin with text skip it: nothing in it is code.
_COMMENT = re.compile(rf"({_TEXT})|//.*")
_READS = re.compile(rf"{_TEXT}|{_PATH}")
_FIELD = re.compile(rf"{_TEXT}|(?<![\w.])(principal|tool)\.(\w+)")
_EQUALS = re.compile(
    rf"{_PATH}[\s)]*(?:[=!]=[\s(]*({_LITERAL})|in\s*\[((?:\s*(?:{_LITERAL})\s*,)*\s*(?:{_LITERAL})?)\s*\])"
)
_EQUALLED = re.compile(rf"({_LITERAL})[\s)]*[=!]=[\s(]*{_PATH}(?!\s*[.(\[\w])")
_NAMES = re.compile(
    rf"(?<=[\w\])])\[({_PLAIN_TEXT})\]|({_PLAIN_TEXT})\s*in\b(?!\s*principal)|{_TEXT}"
    r"|(?<![\w.])(?:principal|tool)\.\w+|\.\s*([A-Za-z_]\w*)\b(?!\s*\()"
)
_KINDS = {
    str: "text",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    list: "a list",
    dict: "an object",
}

Facts = Mapping[str, Any]  # principal, tool and upstream, as far as they are known


class Unknown(Struct, frozen=True):
    """A condition could not be evaluated."""

    why: str

    def __bool__(self) -> bool:
        raise TypeError("an unknown outcome is neither true nor false")


class Condition:
    def __init__(self, source: str) -> None:
        try:
            self._program = _environment().compile(source)
        except RuntimeError as error:
            cause = re.search(r"<input>:\d+:(\d+): (.*)", str(error).replace(" (in container '')", ""))
            raise ValueError(f"{cause[2]}, at column {cause[1]}" if cause else "is not CEL") from None
        if self._program.return_type().name() not in ("BOOL", "DYN"):
            raise ValueError("must be true or false; compare it with something")
        source = _COMMENT.sub(lambda match: match[1] or "", source)
        for variable, name in _FIELD.findall(source):
            if variable and name not in FIELDS[variable]:
                raise ValueError(f"'{variable}' has no '{name}'; use one of: {', '.join(FIELDS[variable])}")
        paths = [_steps(match[1]) for match in _READS.finditer(source) if match[1] is not None]
        self.reads_args = bool(paths)
        self._args_alone = not re.search("principal|tool|upstream", source)
        self.reads_principal = "principal" in source
        # The arguments that it can see. None if it takes them as a whole.
        self.keys = {path[0] for path in paths} if all(paths) else None
        self._names = {
            plain or (indexed or tested)[1:-1] for indexed, tested, plain in _NAMES.findall(source)
        }
        self._folded = {name.casefold() for name in self._names}
        self._compared: dict[tuple[str, ...], set[str]] = {}
        compared = [(path, one or many) for path, one, many in _EQUALS.findall(source)]
        for path, literals in compared + [(path, one) for one, path in _EQUALLED.findall(source)]:
            if kinds := {_kind(literal) for literal in re.findall(_LITERAL, literals) if literal != "null"}:
                self._compared.setdefault(_steps(path), set()).update(kinds)

    def evaluate(self, facts: Facts, arguments: Arguments | None = None) -> bool | Unknown:
        """Without arguments, it is true or false only if it would be so whatever they were."""
        if arguments is not None and self.reads_args:
            read = arguments if self.keys is None else {k: arguments[k] for k in self.keys if k in arguments}
            if doubt := self._doubt(arguments, read):
                return Unknown(doubt)
            facts = {"args": read} if self._args_alone else {**facts, "args": read}
        try:
            result = self._program.eval(data=facts)
        except (RuntimeError, ValueError) as error:
            return Unknown(_cause(str(error)))
        value = result.value()
        if isinstance(value, bool):  # the wrapper itself is truthy even for false and for errors
            return value
        return Unknown(_cause(value) if result.type().name() == "ERROR" else "it is neither true nor false")

    def _doubt(self, arguments: Arguments, read: Arguments) -> str | None:
        """A way in which an upstream might act on another value than the one that CEL would judge."""
        for path, kinds in self._compared.items():  # "true" == true is false, but a server may coerce it
            value: Any = read
            for step in path:
                if isinstance(value, list) and step.isdigit():
                    value = value[int(step)] if int(step) < len(value) else None
                else:
                    value = value.get(step) if isinstance(value, dict) else None
            if value is not None and _KINDS[type(value)] not in kinds:
                wanted = " or ".join(sorted(kinds))
                return f"{'.'.join(('args', *path))} is {_KINDS[type(value)]}, not {wanted}"
        values: list[Any] = [dict.fromkeys(arguments), *read.values()]
        for value in values:  # which grows
            if len(values) > MAX_VALUES:
                return f"the arguments that it reads hold more than {MAX_VALUES} values"
            if isinstance(value, str) and "\0" in value:  # CEL, like C, would stop reading there
                return "an argument holds a NUL character"
            if isinstance(value, list):
                values += value
            elif isinstance(value, dict):
                for key in value:  # Go's decoder, for one, ignores the case of keys
                    if "\0" in key or (key.casefold() in self._folded and key not in self._names):
                        return f"the arguments spell a key as {key[:60]!r}"
                values += value.values()
        return None


@lru_cache(maxsize=4096)
def compiled(source: str) -> Condition:
    """Raises ValueError, saying what is wrong with it."""
    return Condition(source)


@cache
def _environment() -> Any:
    from cel_expr_python import cel  # tens of megabytes, which a gateway with no conditions is spared
    from cel_expr_python.ext import ext_strings

    record = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    variables = {"args": record, "principal": record, "tool": record, "upstream": cel.Type.STRING}
    return cel.NewEnv(variables=variables, extensions=[ext_strings.ExtStrings()])


def _steps(path: str) -> tuple[str, ...]:
    steps = re.findall(_STEP, path)
    return tuple(
        step[1:-1].strip("\"'") if step.startswith("[") else step.replace(".", "").strip() for step in steps
    )


def _kind(literal: str) -> str:
    return _KINDS[str if literal[0] in "\"'" else bool if literal[0] in "tf" else int]


def _cause(error: str) -> str:
    """In our own words, since CEL's may quote an argument."""
    if missing := re.search(r'Key not found in map : "(\w{1,60})"', error):
        return f"there is no '{missing[1]}'"
    return "a value has the wrong type" if "overload" in error else "a value is not what it expects"
