"""A rule's `when`: a CEL expression that is true, false, or cannot be evaluated."""

import operator
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from msgspec import Struct

from gateway.policy.ambiguity import AmbiguityCheck
from gateway.policy.arguments import Arguments
from gateway.policy.syntax import tree_of
from gateway.policy.usage import Usage

FIELDS = {
    "principal": ("id", "kind", "owner", "groups", "roles"),
    "tool": ("name", "read_only", "destructive", "idempotent", "open_world"),
}
# JSON has one kind of number, and CEL two that do not mix. Division is left out: it rounds whole numbers
# down, so a caller could choose the quotient by writing 550.0 for 550.
_MIXED_ARITHMETIC = {"_+_": operator.add, "_-_": operator.sub, "_*_": operator.mul}
_DIVISION = (
    "CEL's / drops the remainder of whole numbers, and fails on a whole number and a fraction; "
    "convert both sides, as in double(args.total) / double(args.count) > 10.0"
)

Facts = Mapping[str, Any]  # principal, tool and upstream, as far as they are known


class Unknown(Struct, frozen=True):
    """A condition could not be evaluated."""

    why: str

    def __bool__(self) -> bool:
        raise TypeError("an unknown outcome is neither true nor false")


class Condition:
    def __init__(self, source: str) -> None:
        try:
            checked = _environment(mixed_arithmetic=False).compile(source)
        except RuntimeError as error:
            raise ValueError(_compiler_message(str(error))) from None
        if checked.return_type().name() not in ("BOOL", "DYN"):
            raise ValueError("must be true or false; compare it with something")
        serialized = checked.serialize()
        usage = Usage(tree_of(serialized))
        for variable, name in sorted(usage.selected):
            if name not in FIELDS.get(variable, (name,)):
                raise ValueError(f"'{variable}' has no '{name}'; use one of: {', '.join(FIELDS[variable])}")
        # The compiler takes no new overloads of an operator, but the interpreter does.
        self._program = _environment(mixed_arithmetic=True).deserialize(serialized)
        self._ambiguity = AmbiguityCheck(usage)
        variables = {path[0] for path in usage.paths}
        self.reads_args = "args" in variables
        self.reads_principal = "principal" in variables
        self._reads_facts = not variables.isdisjoint((*FIELDS, "upstream"))
        # The arguments that it can see. None if it takes them as a whole.
        self.keys = None if ("args",) in usage.paths else usage.keys.get(("args",), set())
        self.warning = _DIVISION if usage.divides_untyped else None

    def evaluate(self, facts: Facts, arguments: Arguments | None = None) -> bool | Unknown:
        """Without arguments, it is true or false only if it would be so whatever they were."""
        if arguments is not None and self.reads_args:
            read = arguments if self.keys is None else {k: arguments[k] for k in self.keys if k in arguments}
            if doubt := self._ambiguity.doubt(arguments, read):
                return Unknown(doubt)
            facts = {**facts, "args": read} if self._reads_facts else {"args": read}
        try:
            result = self._program.eval(data=facts)
        except (RuntimeError, ValueError) as error:
            return Unknown(self._cause(str(error)))
        value = result.value()
        if isinstance(value, bool):  # the wrapper itself is truthy even for false and for errors
            return value
        failed = result.type().name() == "ERROR"
        return Unknown(self._cause(value) if failed else "it is neither true nor false")

    def _cause(self, error: str) -> str:
        """In our own words, since CEL's may quote an argument."""
        _, missing, key = error.partition("Key not found in map : ")
        if missing:
            key = key.strip('"')
            return f"there is no {key!r}" if key in self._ambiguity.names else "a key is missing"
        return "a value has the wrong type" if "overload" in error else "a value is not what it expects"


@lru_cache(maxsize=4096)
def compiled(source: str) -> Condition:
    """Raises ValueError, saying what is wrong with it."""
    return Condition(source)


@cache
def _environment(*, mixed_arithmetic: bool) -> Any:
    from cel_expr_python import cel  # tens of megabytes, which a gateway with no conditions is spared
    from cel_expr_python.ext import ext_strings

    record, whole, fraction = cel.Type.Map(cel.Type.STRING, cel.Type.DYN), cel.Type.INT, cel.Type.DOUBLE
    variables = {"args": record, "principal": record, "tool": record, "upstream": cel.Type.STRING}
    functions = [
        cel.FunctionDecl(
            name,
            [
                cel.Overload(f"{apply.__name__}_int_double", fraction, [whole, fraction], impl=apply),
                cel.Overload(f"{apply.__name__}_double_int", fraction, [fraction, whole], impl=apply),
            ],
        )
        for name, apply in (_MIXED_ARITHMETIC.items() if mixed_arithmetic else ())
    ]
    return cel.NewEnv(variables=variables, extensions=[ext_strings.ExtStrings()], functions=functions)


def _compiler_message(error: str) -> str:
    """Its first line, which reads `<status>: ERROR: <input>:<line>:<column>: <cause>`."""
    first = error.partition("\n")[0].replace(" (in container '')", "")
    _, placed, rest = first.partition("<input>:")
    if not placed:
        return "is nested too deeply" if "recursion" in first else "is not CEL"
    _line, column, cause = rest.split(":", 2)
    mixed = "(double, int)" in cause or "(int, double)" in cause
    return f"{cause.strip()}, at column {column}" + "; write both as fractions, as in 100.0" * mixed
