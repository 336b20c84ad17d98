"""Reads a YAML file into typed structs, and says where and why when it cannot."""

import difflib
import os
import re
import stat
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

T = TypeVar("T")
KeyPath = tuple[str | int, ...]

MAX_FILE_BYTES, MAX_VALUE_FILE_BYTES = 4 << 20, 1 << 20
MAX_FREE_VALUES, MAX_DEPTH = 100_000, 64
DURATION = r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|)"
_UNIT_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECONDS = 100 * 365 * 86400
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIABLE = re.compile(r"\$(\$\{)|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\}|file:([^}]+)\})?")
_KNOWN_ELSEWHERE = {"mcpServers": "upstreams", "mcp_servers": "upstreams", "servers": "upstreams"}
_WRITTEN_AS = {Decimal: "a number such as 1000 or 12.50", datetime: "a time such as 2026-01-31T09:00:00Z"}
_NULL_TAG = "tag:yaml.org,2002:null"


class Duration(float):
    """Seconds."""


class Pem(str):
    """PEM text, which the file gives in place or as the path of another file."""


def parse_duration(text: str) -> Duration | None:
    match = re.fullmatch(DURATION, text)
    seconds = float(match[1]) * _UNIT_SECONDS[match[2]] if match else 0
    return Duration(seconds) if 0 < seconds <= _MAX_SECONDS else None


class ConfigError(Exception):
    """The message is for the operator, and never holds a secret."""


class Invalid(Exception):
    """Raised by a struct's own checks, naming the key at fault relative to that struct."""

    def __init__(self, *path: str | int, because: str) -> None:
        super().__init__(because)
        self.path = path


def beside(file: Path, written: str) -> Path:
    """A path as a file means it. A `~name` that is nobody's home folder stays as it is."""
    return file.absolute().parent / os.path.expanduser(written)  # noqa: PTH111  pathlib's raises for that


def read_document(
    file: Path,
    kind: type[T],
    environment: Mapping[str, str],
    only: tuple[str, ...] = (),
    files: set[Path] | None = None,
) -> T:
    """With `only`, the value under those keys is read as `kind`, and the rest may be anything.
    `files` gets each that a value is taken from, even if it cannot be read."""
    try:
        with file.open("rb") as stream:
            source = stream.read(MAX_FILE_BYTES + 1)
        if len(source) > MAX_FILE_BYTES:
            raise ConfigError(f"{file}: the file is larger than {MAX_FILE_BYTES >> 20} MiB")
        root = YAML(typ="safe", pure=True).compose(source)
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from None
    except MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        raise ConfigError(
            f"{file}:{error.problem_mark.line + 1}: not valid YAML: {error.problem}. Indent with spaces, "
            "and put single quotes around a value that has ${...}, a colon or a backslash, "
            "or starts with a quote, !, @ or *"
        ) from None
    except (YAMLError, RecursionError):
        raise ConfigError(f"{file}: not YAML text; save it as UTF-8") from None
    reader, empty = _Reader(file, environment, set() if files is None else files), MappingNode("", [])
    node = root or empty
    for depth, key in enumerate(only):
        node = reader.entries(node, only[:depth]).get(key, empty)
    result: T = reader.value(node, kind, only)
    return result


def unwrap(kind: Any) -> tuple[Any, bool]:
    """The type under any annotation, and whether it may be null."""
    if get_origin(kind) is Annotated:
        return unwrap(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return unwrap(next(arg for arg in get_args(kind) if arg is not NoneType))[0], True
    return kind, False


def meta_of(annotated: Any) -> msgspec.Meta:
    meta: msgspec.Meta = get_args(annotated)[1] if get_origin(annotated) is Annotated else msgspec.Meta()
    return meta


def is_struct(kind: Any) -> bool:
    return get_origin(kind) is None and issubclass(kind, msgspec.Struct)


class _Reader:
    """The wanted type decides how a scalar reads: `port: ${PORT}` is a number, and `token: 007` is text."""

    def __init__(self, file: Path, environment: Mapping[str, str], files: set[Path]) -> None:
        self._files = files
        self._file = file
        self._environment = environment
        self._lines: dict[KeyPath, int] = {(): 1}
        self._budget = MAX_FREE_VALUES

    def value(self, node: Node, annotated: Any, path: KeyPath) -> Any:
        kind, _ = unwrap(annotated)
        if kind is Any:
            return self._json(node, path)
        if is_struct(kind):
            return self._struct(node, kind, path)
        if get_origin(kind) is dict:
            entries = self.entries(node, path)
            return {key: self.value(child, get_args(kind)[1], (*path, key)) for key, child in entries.items()}
        if get_origin(kind) is tuple:
            if not isinstance(node, SequenceNode):
                raise self._error(path, "expected a list; write [a, b], or one '- item' per line")
            self._lines |= {(*path, i): child.start_mark.line + 1 for i, child in enumerate(node.value)}
            return tuple(
                self.value(child, get_args(kind)[0], (*path, i)) for i, child in enumerate(node.value)
            )
        if not isinstance(node, ScalarNode):
            raise self._error(path, "expected a single value, not a list or a mapping")
        if node.tag == _NULL_TAG and not node.value:
            raise self._error(path, 'has no value; write "" for empty text')
        return self._scalar(node.value, annotated, path)

    def _json(self, node: Node, path: KeyPath) -> Any:
        """A value of no declared type has the one that YAML gives it, or is text."""
        self._budget -= 1
        if self._budget < 0 or len(path) > MAX_DEPTH:  # aliases can multiply a small file without end
            raise self._error(path[:4], "holds too many values")
        if not isinstance(node, ScalarNode):
            return self.value(
                node, dict[str, Any] if isinstance(node, MappingNode) else tuple[Any, ...], path
            )
        if str(node.tag).rpartition(":")[2] in ("null", "bool", "int", "float"):
            return YAML(typ="safe", pure=True).load(node.value)
        return self._scalar(node.value, str, path)

    def _struct(self, node: Node, kind: type[msgspec.Struct], path: KeyPath) -> Any:
        fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
        if (
            isinstance(node, ScalarNode)
            and node.tag != _NULL_TAG
            and (main := getattr(kind, "SHORTHAND", None))
        ):
            return kind(**{main: self.value(node, fields[main].type, path)})
        values: dict[str, Any] = {}
        for key, child in self.entries(node, path).items():
            if key not in fields:
                # Inside braces, YAML takes what follows a sentence's comma for a key with no value.
                is_clause = child.tag == _NULL_TAG and isinstance(node, MappingNode) and node.flow_style
                if is_clause and (last := next(reversed(values), "")) == getattr(kind, "SENTENCE", None):
                    values[last] += f", {key}"
                    continue
                raise self._error((*path, key), f"unknown key; {_suggestion(key, list(fields))}")
            if child.tag == _NULL_TAG and key in getattr(kind, "NEVER_EMPTY", ()):
                raise self._error((*path, key), "is empty; list some, or remove the key to have all")
            if child.tag != _NULL_TAG:  # a key left empty keeps its default
                values[fields[key].name] = self.value(child, fields[key].type, (*path, key))
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise self._error((*path, key), "is required; add it")
        try:
            return kind(**values)
        except Invalid as error:
            raise self._error((*path, *error.path), str(error)) from None

    def entries(self, node: Node, path: KeyPath, depth: int = 0) -> dict[str, Node]:
        if node.tag == _NULL_TAG:
            return {}
        if not isinstance(node, MappingNode):
            raise self._error(path, "expected a mapping; write one 'key: value' per line, indented")
        merged: dict[str, Node] = {}
        own: dict[str, int] = {}
        for key_node, child in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise self._error(path, "a key must be plain text")
            if key == "<<":
                for source in child.value if isinstance(child, SequenceNode) else [child]:
                    self._budget -= 1
                    if depth > MAX_DEPTH or self._budget < 0:
                        raise self._error(path, "a mapping cannot be merged into itself, or this often")
                    merged = self.entries(source, path, depth + 1) | merged
                continue
            self._lines[*path, key] = line
            if key in own:
                raise self._error((*path, key), f"repeats the key on line {own[key]}; remove one of them")
            own[key], merged[key] = line, child
        self._lines |= {(*path, key): line for key, line in own.items()}
        return merged

    def _scalar(self, written: str, annotated: Any, path: KeyPath) -> Any:
        text = _VARIABLE.sub(lambda match: self._variable(match, path), written)
        kind, _ = unwrap(annotated)
        word = text.strip().lower()
        if kind is str:
            return text
        if kind is Path:
            return beside(self._file, text)
        if kind is Pem:
            try:
                return Pem(
                    text if "-----BEGIN" in text else self._scalar(written, Path, path).read_text("utf-8-sig")
                )
            except (OSError, ValueError):
                raise self._error(path, "expected PEM text, or the path of a readable PEM file") from None
        # Errors quote the value as written, so what a variable held stays out of them.
        if kind is bool:
            if word not in _BOOLEANS:
                raise self._error(path, f"expected true or false, not {written!r}")
            return _BOOLEANS[word]
        if kind is Duration:
            if (duration := parse_duration(word)) is None:
                raise self._error(
                    path, f"expected a duration above zero, such as 30s, 2m, 1h or 7d, not {written!r}"
                )
            return duration
        if kind in _WRITTEN_AS:
            try:
                return msgspec.convert(
                    text.strip(), Annotated[kind, msgspec.Meta(tz=True)] if kind is datetime else kind
                )
            except msgspec.ValidationError:
                raise self._error(path, f"expected {_WRITTEN_AS[kind]}, not {written!r}") from None
        if get_origin(kind) is Literal:
            choices = {choice.lower(): choice for choice in get_args(kind)}
            if word not in choices:
                raise self._error(path, f"{written!r} is not allowed; {_suggestion(word, get_args(kind))}")
            return choices[word]
        try:
            return msgspec.convert(int(word), Annotated[int, meta_of(annotated)])
        except msgspec.ValidationError as error:
            bound = str(error).replace("Expected `int`", "expected a whole number")
            raise self._error(path, f"{bound}, not {written!r}") from None
        except ValueError:
            raise self._error(path, f"expected a whole number in plain digits, not {written!r}") from None

    def _variable(self, match: re.Match[str], path: KeyPath) -> str:
        literal, name, default, file = match.groups()
        if literal:
            return literal
        if file:
            return self._text_of(file, path)
        if name is None:
            raise self._error(
                path, "write a variable as ${NAME}, ${NAME:-default} or ${file:PATH}, and a plain ${ as $${"
            )
        value = self._environment.get(name)
        if default is not None:
            return value or default
        if value is None:
            raise self._error(
                path,
                f"the variable {name} is not set; export it before the start, or add a default with :-",
            )
        return value

    def _text_of(self, written: str, path: KeyPath) -> str:
        try:
            self._files.add(file := beside(self._file, written.strip()))
            if (status := file.stat()).st_size > MAX_VALUE_FILE_BYTES or not stat.S_ISREG(status.st_mode):
                raise self._error(path, f"{written!r} must be a regular file of at most 1 MiB")
            return file.read_text("utf-8-sig").removesuffix("\n")
        except (OSError, ValueError, RuntimeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "expected a path to UTF-8 text"
            raise self._error(path, f"the file {written!r} cannot be read: {reason}") from None

    def _error(self, path: KeyPath, message: str) -> ConfigError:
        line = next(self._lines[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self._lines)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
        key = key if key.isprintable() else ascii(key)
        return ConfigError(f"{self._file}:{line}: {key + ': ' if key else ''}{message}")


def _suggestion(word: str, choices: list[str] | tuple[str, ...]) -> str:
    word = _KNOWN_ELSEWHERE.get(word, word)
    if close := difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7):
        return f"did you mean '{close[0]}'?"
    return f"use one of: {', '.join(choices)}"
