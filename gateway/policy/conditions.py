"""CEL expressions: a `when` is true or false and a `cost` is a number, unless it cannot be evaluated."""

import operator
from collections.abc import Mapping
from decimal import ROUND_CEILING, Decimal
from functools import cache, lru_cache
from typing import Any, ClassVar

from msgspec import Struct

from gateway.policy.ambiguity import AmbiguityCheck
from gateway.policy.arguments import Arguments
from gateway.policy.functions import AMBIGUOUS_PATH, AMBIGUOUS_URL, path_within, url_host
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
# Amounts within these bounds add up exactly in Decimal's 28 digits.
MAX_AMOUNT, SMALLEST_AMOUNT = Decimal(10**15), Decimal("1e-9")

Variables = Mapping[str, Any]  # values of the variables besides `args`, as far as they are known


class Unknown(Struct, frozen=True):
    """A condition could not be evaluated."""

    why: str

    def __bool__(self) -> bool:
        raise TypeError("an unknown outcome is neither true nor false")


class Expression:
    TYPES: ClassVar[tuple[str, ...]]
    OTHERWISE: ClassVar[str]

    def __init__(self, source: str) -> None:
        try:
            checked = _environment(mixed_arithmetic=False).compile(source)
        except RuntimeError as error:
            raise ValueError(_compiler_message(str(error))) from None
        if checked.return_type().name() not in (*self.TYPES, "DYN"):
            raise ValueError(self.OTHERWISE)
        serialized = checked.serialize()
        usage = Usage(tree_of(serialized))
        _check_names(usage)
        # The compiler takes no new overloads of an operator, but the interpreter does.
        self._program = _environment(mixed_arithmetic=True).deserialize(serialized)
        self._ambiguity = AmbiguityCheck(usage)
        variables = {path[0] for path in usage.paths}
        self.reads_args = "args" in variables
        self.reads_principal = "principal" in variables
        self.reads_labels, self.reads_now = "labels" in variables, "now" in variables
        self.varies = self.reads_labels or self.reads_now  # between calls with the same arguments
        self.label_names = usage.keys.get(("labels",), set())  # those that it spells out
        self._reads_facts = bool(variables - {"args"})
        # The arguments that it can see. None if it takes them as a whole.
        self.keys = None if ("args",) in usage.paths else usage.keys.get(("args",), set())
        self.warning = _DIVISION if usage.divides_untyped else None

    def _value(self, facts: Variables, arguments: Arguments | None) -> object:
        """Where arguments or facts are missing, it is Unknown unless they would make no difference."""
        if arguments is not None and self.reads_args:
            read = arguments if self.keys is None else {k: arguments[k] for k in self.keys if k in arguments}
            if doubt := self._ambiguity.doubt(arguments, read):
                return Unknown(doubt)
            facts = {**facts, "args": read} if self._reads_facts else {"args": read}
        try:
            result = self._program.eval(None, facts)
        except (RuntimeError, ValueError) as error:
            return Unknown(self._cause(str(error)))
        value = result.value()  # the wrapper itself is truthy even for false and for errors
        failed = isinstance(value, str) and result.type().name() == "ERROR"
        return Unknown(self._cause(value)) if failed else value

    def _cause(self, error: str) -> str:
        """In our own words, since CEL's may quote an argument."""
        _, missing, key = error.partition("Key not found in map : ")
        if missing:
            key = key.strip('"')
            return f"there is no {key!r}" if key in self._ambiguity.names else "a key is missing"
        if ambiguous := [cause for cause in (AMBIGUOUS_PATH, AMBIGUOUS_URL) if cause in error]:
            return ambiguous[0]
        return "a value has the wrong type" if "overload" in error else "a value is not what it expects"


class Condition(Expression):
    TYPES, OTHERWISE = ("BOOL",), "must be true or false; compare it with something"

    def evaluate(self, facts: Variables, arguments: Arguments | None = None) -> bool | Unknown:
        value = self._value(facts, arguments)
        return value if isinstance(value, (bool, Unknown)) else Unknown("it is neither true nor false")


class Cost(Expression):
    TYPES, OTHERWISE = ("INT", "UINT", "DOUBLE"), "must be a number"

    def evaluate(self, facts: Variables, arguments: Arguments) -> Decimal | Unknown:
        value = self._value(facts, arguments)
        if type(value) not in (int, float):
            return value if isinstance(value, Unknown) else Unknown("it is not a number")
        if type(value) is int and 0 <= value < MAX_AMOUNT:
            return Decimal(value)
        # A binary fraction holds 15 decimal digits, so this makes 59.97 of 19.99 * 3 again.
        amount = Decimal(f"{value:.15g}")
        if not amount.is_finite() or amount > MAX_AMOUNT:
            return Unknown("it is too large")
        if amount < 0:
            return Unknown("it is negative")
        return plain(abs(amount).quantize(SMALLEST_AMOUNT, ROUND_CEILING))


def plain(amount: Decimal) -> Decimal:
    """Without trailing zeros after the point, or an exponent for those before it."""
    return Decimal(f"{amount.normalize():f}")


@lru_cache(maxsize=4096)
def compiled_cost(source: str) -> Cost:
    return Cost(source)


@lru_cache(maxsize=4096)
def compiled(source: str) -> Condition:
    """Raises ValueError, saying what is wrong with it."""
    return Condition(source)


def _check_names(usage: Usage) -> None:
    for variable, name in sorted(usage.selected):
        if name not in FIELDS.get(variable, (name,)):
            raise ValueError(f"'{variable}' has no '{name}'; use one of: {', '.join(FIELDS[variable])}")
    for folder in sorted(usage.folders):
        if not folder.startswith("/"):
            raise ValueError(f"the folder {folder!r} must start with /")
    for zone in sorted(usage.time_zones):
        program = _environment(mixed_arithmetic=False).compile("timestamp(0).getHours(upstream)")
        if program.eval(data={"upstream": zone}).type().name() == "ERROR":
            raise ValueError(f"this machine has no time zone {zone!r}; write one as in 'Europe/Berlin'")


@cache
def _environment(*, mixed_arithmetic: bool) -> Any:
    from cel_expr_python import cel  # tens of megabytes, which a gateway with no conditions is spared
    from cel_expr_python.ext import ext_strings

    record, whole, fraction = cel.Type.Map(cel.Type.STRING, cel.Type.DYN), cel.Type.INT, cel.Type.DOUBLE
    text = cel.Type.STRING
    variables = {"args": record, "principal": record, "tool": record, "upstream": text}
    variables |= {"labels": cel.Type.List(text), "now": cel.Type.TIMESTAMP}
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
    functions += [
        cel.FunctionDecl(
            "path.within", [cel.Overload("within", cel.Type.BOOL, [text, text], impl=path_within)]
        ),
        cel.FunctionDecl("url.host", [cel.Overload("host", text, [text], impl=url_host)]),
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
