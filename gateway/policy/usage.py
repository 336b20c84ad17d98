"""What a condition reads, and what it takes that to be, as its syntax tree shows."""

import math
from collections import defaultdict
from collections.abc import Mapping
from types import EllipsisType

import msgspec

from gateway.policy.syntax import (
    Apply,
    Comprehension,
    Constant,
    Expr,
    ListLiteral,
    MapLiteral,
    Select,
    Variable,
)

# A variable, and the keys and indexes that lead on from it. `...` is each item of a list, or key of a map.
Path = tuple[str | int | EllipsisType, ...]
_Scope = Mapping[str, Path | None]  # macros' variables, each with what it stands for, if that is a path
_INFINITE = (math.inf, -math.inf)
_LITERALS = (Constant, ListLiteral, MapLiteral)


class Usage:
    def __init__(self, tree: Expr) -> None:
        self.paths: set[Path] = set()  # each as far as it goes: `args.a.b` does not read all of `args.a`
        self.selected: set[tuple[str, str]] = set()  # each variable and field written as `variable.field`
        self.keys: defaultdict[Path, set[str]] = defaultdict(set)  # those that it looks for in a map
        self.computed_keys: set[str] = set()  # those that it looks for in a map that has no path
        self.types: defaultdict[Path, set[type]] = defaultdict(set)  # of the literals compared with a path
        self.divides_untyped = False  # a number that may be whole or not
        self.time_zones: set[str] = set()  # those that it spells out
        self.folders: set[str] = set()  # likewise, for `path.within`
        self._visit(tree, {})

    def _visit(self, node: Expr, scope: _Scope) -> None:
        if (path := self._path(node, scope)) is not None:
            self._read(path)
            return
        match node:
            case Select(operand, key) | Apply("_[_]", (operand, Constant(str(key)))):
                self._look_up(key, operand, scope)
            case Apply("@in", (Constant(str(key)) as item, operand)):
                self._look_up(key, operand, scope)
                self._expect_items(operand, item, scope)
            case Apply(_, operands):
                self._note_operator(node, scope)
                for operand in operands:
                    self._visit(operand, scope)
            case ListLiteral(items):
                for element in items:
                    self._visit(element, scope)
            case MapLiteral(entries):
                for part in (part for entry in entries for part in entry):
                    self._visit(part, scope)
            case Comprehension(variable, collection, loop, around):
                for part in (collection, *around):
                    self._visit(part, scope)
                written = (each.value for each in _members_of(collection) if isinstance(each, Constant))
                # The loop may look these up.
                self.computed_keys.update(key for key in written if isinstance(key, str))
                over = self._path(collection, scope)
                for part in loop:
                    self._visit(part, {**scope, variable: over and (*over, ...)})

    def _path(self, node: Expr, scope: _Scope) -> Path | None:
        match node:
            case Variable(name):
                return scope.get(name, (name.removeprefix("."),))
            case Select(operand, key):
                if (path := self._path(operand, scope)) and len(path) == 1:
                    self.selected.add((str(path[0]), key))
                return path and (*path, key)
            case Apply("_[_]", (operand, Constant(str() | int() | float() as index))) if (
                index not in _INFINITE
            ):
                path = self._path(operand, scope)
                return path and (*path, index if isinstance(index, str) else int(index))
        return None

    def _read(self, path: Path) -> None:
        self.paths.add(path)
        for depth, step in enumerate(path[1:], start=1):
            if isinstance(step, str):
                self.keys[path[:depth]].add(step)

    def _look_up(self, key: str, operand: Expr, scope: _Scope) -> None:
        if (path := self._path(operand, scope)) is None:
            self.computed_keys.add(key)
            self._visit(operand, scope)
        else:
            self._read((*path, key))

    def _note_operator(self, node: Apply, scope: _Scope) -> None:
        match node:
            case Apply("_==_" | "_!=_", (left, right)):
                self._compare(left, _values_of(right), scope)
                self._compare(right, _values_of(left), scope)
            case Apply("@in", (item, collection)):
                self._compare(item, _members_of(collection), scope)
                self._expect_items(collection, item, scope)
            case Apply("_/_", operands):
                self.divides_untyped |= any(map(_is_untyped, operands))
            case Apply("path.within", (_, Constant(str(folder)))):
                self.folders.add(folder)
            case Apply(function, (_, Constant(str(zone)))) if function.startswith("get"):
                self.time_zones.add(zone)

    def _compare(self, node: Expr, others: list[Expr], scope: _Scope) -> None:
        if not all(isinstance(other, _LITERALS) for other in others):
            return
        for path in filter(None, (self._path(value, scope) for value in _values_of(node))):
            for other in others:
                self._expect(path, other, typed=... not in path)
                if path[-1] is ... and isinstance(other, Constant) and isinstance(other.value, str):
                    self.keys[path[:-1]].add(other.value)  # as in `args.exists(key, key == "force")`

    def _expect_items(self, collection: Expr, item: Expr, scope: _Scope) -> None:
        """A list may hold things of several types, and none of the others could be taken for a mere word."""
        is_word = isinstance(item, Constant) and isinstance(item.value, str) and not _spells_value(item.value)
        for path in filter(None, (self._path(value, scope) for value in _values_of(collection))):
            self._expect((*path, ...), item, typed=... not in path and not is_word)

    def _expect(self, path: Path, literal: Expr, *, typed: bool) -> None:
        match literal:
            case Constant(bool() | int() | float() | str() as value):
                kind: type = type(value)
            case ListLiteral(items):
                kind = list
                for index, item in enumerate(items):
                    self._expect((*path, index), item, typed=typed)
            case MapLiteral(entries):
                kind = dict
                for key, item in entries:
                    if isinstance(key, Constant) and isinstance(key.value, str):
                        self.keys[path].add(key.value)
                        self._expect((*path, key.value), item, typed=typed)
            case _:
                return
        if typed:
            self.types[path].add(kind)


def _values_of(node: Expr) -> list[Expr]:
    """What it may evaluate to, unchanged: `has(args.a) ? args.a : false` is `args.a` or `false`."""
    match node:
        case Apply("_?_:_", (_, one, other)):
            return _values_of(one) + _values_of(other)
        case Apply("dyn", (inner,)):
            return _values_of(inner)
    return [node]


def _members_of(collection: Expr) -> list[Expr]:
    """What `in` or a macro would find in it. One that is not written out stands for its own members."""
    members = []
    for value in _values_of(collection):
        match value:
            case ListLiteral(items):
                members += [each for item in items for each in _values_of(item)]
            case MapLiteral(entries):
                members += [key for key, _ in entries]
            case Apply("_+_", operands):
                members += [each for operand in operands for each in _members_of(operand)]
            case _:
                members.append(value)
    return members


def _spells_value(text: str) -> bool:
    """Whether a number or a boolean, turned into text, could be it."""
    try:
        return isinstance(msgspec.json.decode(text.lower()), int | float)
    except ValueError:
        return False


def _is_untyped(number: Expr) -> bool:
    """The compiler takes `args.n * 2` for a whole number, but it is a fraction if `args.n` is."""
    match number:
        case Apply("_+_" | "_-_" | "_*_", operands):
            fraction = any(isinstance(each, Constant) and isinstance(each.value, float) for each in operands)
            return not fraction and any(map(_is_untyped, operands))
    return number.dynamic
