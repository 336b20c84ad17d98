"""What a condition reads, and what it takes that to be, as its syntax tree shows."""

from collections import defaultdict
from collections.abc import Mapping
from types import EllipsisType

from gateway.policy.syntax import (
    Apply,
    Comprehension,
    Constant,
    ListLiteral,
    MapLiteral,
    Node,
    Select,
    Variable,
)

# A variable, and the keys and indexes that lead on from it. `...` is each item of a list, or key of a map.
Path = tuple[str | int | EllipsisType, ...]
_Scope = Mapping[str, Path | None]  # macros' variables, each with what it stands for, if that is a path


class Usage:
    def __init__(self, tree: Node) -> None:
        self.paths: set[Path] = set()  # each as far as it goes: `args.a.b` does not read all of `args.a`
        self.selected: set[tuple[str, str]] = set()  # each variable and field written as `variable.field`
        self.keys: defaultdict[Path, set[str]] = defaultdict(set)  # those that it looks for in a map
        self.computed_keys: set[str] = set()  # those that it looks for in a map that has no path
        self.types: defaultdict[Path, set[type]] = defaultdict(set)  # of the literals compared with a path
        self.divides_untyped = False  # a number that may be whole or not
        self._visit(tree, {})

    def _visit(self, node: Node, scope: _Scope) -> None:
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
                over = self._path(collection, scope)
                for part in loop:
                    self._visit(part, {**scope, variable: over and (*over, ...)})

    def _path(self, node: Node, scope: _Scope) -> Path | None:
        match node:
            case Variable(name):
                return scope.get(name, (name.removeprefix("."),))
            case Select(operand, key):
                if (path := self._path(operand, scope)) and len(path) == 1:
                    self.selected.add((str(path[0]), key))
                return path and (*path, key)
            case Apply("_[_]", (operand, Constant(str() | int() | float() as index))):
                path = self._path(operand, scope)
                return path and (*path, index if isinstance(index, str) else int(index))
        return None

    def _read(self, path: Path) -> None:
        self.paths.add(path)
        for depth, step in enumerate(path[1:], start=1):
            if isinstance(step, str):
                self.keys[path[:depth]].add(step)

    def _look_up(self, key: str, operand: Node, scope: _Scope) -> None:
        if (path := self._path(operand, scope)) is None:
            self.computed_keys.add(key)
            self._visit(operand, scope)
        else:
            self._read((*path, key))

    def _note_operator(self, node: Apply, scope: _Scope) -> None:
        match node:
            case Apply("_==_" | "_!=_", (left, right)):
                self._compare(left, (right,), scope)
                self._compare(right, (left,), scope)
            case Apply("@in", (item, ListLiteral(choices))):
                self._compare(item, choices, scope)
            case Apply("@in", (item, MapLiteral(entries))):
                self._compare(item, tuple(key for key, _ in entries), scope)
            case Apply("@in", (item, collection)):
                self._expect_items(collection, item, scope)
            case Apply("_/_", operands):
                self.divides_untyped |= any(map(_is_untyped, operands))

    def _compare(self, node: Node, others: tuple[Node, ...], scope: _Scope) -> None:
        if (path := self._path(node, scope)) is None or not all(map(_is_literal, others)):
            return
        for other in others:
            if ... not in path:
                self._expect(path, other)
            elif path[-1] is ... and isinstance(other, Constant) and isinstance(other.value, str):
                self.keys[path[:-1]].add(other.value)  # as in `args.exists(key, key == "force")`

    def _expect_items(self, collection: Node, item: Node, scope: _Scope) -> None:
        if (path := self._path(collection, scope)) and ... not in path and _is_literal(item):
            self._expect((*path, ...), item)

    def _expect(self, path: Path, literal: Node) -> None:
        match literal:
            case Constant(bool() | int() | float() | str() as value):
                self.types[path].add(type(value))
            case ListLiteral(items):
                self.types[path].add(list)
                for index, item in enumerate(items):
                    self._expect((*path, index), item)
            case MapLiteral(entries):
                self.types[path].add(dict)
                for key, item in entries:
                    if isinstance(key, Constant) and isinstance(key.value, str):
                        self.keys[path].add(key.value)
                        self._expect((*path, key.value), item)


def _is_literal(node: Node) -> bool:
    return isinstance(node, Constant | ListLiteral | MapLiteral)


def _is_untyped(number: Node) -> bool:
    """The compiler takes `args.n * 2` for a whole number, but it is a fraction if `args.n` is."""
    match number:
        case Apply("_+_" | "_-_" | "_*_", operands):
            fraction = any(isinstance(each, Constant) and isinstance(each.value, float) for each in operands)
            return not fraction and any(map(_is_untyped, operands))
    return number.dynamic
