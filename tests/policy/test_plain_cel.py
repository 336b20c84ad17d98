"""Over generated conditions and arguments, a verdict is plain CEL's, or unknown for a documented reason.

The generator notes what it writes, so the reasons are checked without the gateway's own analysis.
"""

import json
import random
from collections import Counter

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from gateway.policy.arguments import parse_arguments
from gateway.policy.conditions import Condition, Unknown

RECORD = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
PLAIN = cel.NewEnv(variables={"args": RECORD, "principal": RECORD}, extensions=[ext_strings.ExtStrings()])
FACTS = {"principal": {"id": "ada", "groups": ["prod"]}}
TEXTS = ["prod", "7", "don't", 'say "args.n"', "http://a", "back\\slash", "", "principal.id == 1"]
# Each argument's usual values. Any may also be left out, or take another's.
USUAL = {
    "env": TEXTS,
    "tool": TEXTS,
    "n": [0, 7, -3, 7.0, 19.99],
    "dry-run": [True, False],
    "ids": [[], [7], [0, 7]],
    "order": [{"id": 7}, {"id": 0, "env": "prod"}],
}
LITERALS = {"text": TEXTS, "number": [0, 7, -3, 7.5], "boolean": [True, False]}
PATHS = {
    "text": [("env",), ("tool",), ("order", "env")],
    "number": [("n",), ("order", "id"), ("ids", 0)],
    "boolean": [("dry-run",)],
}


def kind_of(value):
    return {str: "text", int: "number", float: "number", bool: "boolean"}.get(type(value), "other")


class Writer:
    """Writes one condition, in any of CEL's spellings."""

    def __init__(self, chance):
        self.pick, self.paths, self.compared = chance.choice, set(), {}
        self.source = self.condition(chance.randrange(4))

    def gap(self):
        return self.pick(["", "", " ", "\n ", " // args.n == 'it\n"])

    def literal(self, value):
        if not isinstance(value, str):
            return self.pick([json.dumps(value), hex(value)] if type(value) is int else [json.dumps(value)])
        forms = [json.dumps(value), "'" + "".join(f"\\x{ord(letter):02x}" for letter in value) + "'"]
        for quote in ("'", '"', "'" * 3, '"' * 3):
            if quote not in value and not value.endswith(quote[0]):
                forms += [f"r{quote}{value}{quote}", quote + value.replace("\\", "\\\\") + quote]
        return self.pick(forms)

    def path(self, steps):
        self.paths.add(steps)
        written = self.pick(["args", "args", "(args)", ".args"])
        for step in steps:
            forms = [f"[{self.gap()}{self.literal(step)}{self.gap()}]"]
            if isinstance(step, str):
                forms += [f"{self.gap()}.`{step}`", *[f".{self.gap()}{step}"] * step.isalpha()]
            written += self.pick(forms)
        return written

    def comparison(self):
        kind = self.pick(list(PATHS))
        steps = self.pick(PATHS[kind])
        self.compared[steps] = kind
        path, one, two = self.path(steps), *(self.literal(self.pick(LITERALS[kind])) for _ in range(2))
        return self.pick([f"{path} == {one}", f"({one}) != ({path})", f"{path} in [{one},{self.gap()}{two}]"])

    def computed(self):
        def some(kind):
            return self.path(self.pick(PATHS[kind]))

        def text():
            return self.literal(self.pick(TEXTS))

        def has():
            self.paths.add((key := self.pick(list(USUAL)),))
            return self.pick(
                [f"has(args.`{key}`)", f"has(args.`{key}`) == true", f"{self.literal(key)} in args"]
            )

        variable = self.pick(["item", "args", "principal"])
        return self.pick(
            [
                has,
                has,
                lambda: f"size({self.path(self.pick([('ids',), ('env',)]))}) == {self.pick([0, 1, 4])}",
                lambda: f"string({some('number')}) == {text()}",
                lambda: f"7 == int({self.path(self.pick([('env',), ('n',)]))})",
                lambda: f"{some('number')} > {self.pick([0, 7.5])}",
                lambda: f"{some('text')}.contains({text()})",
                lambda: f"{some('text')} + 'x' != {text()}",
                lambda: f"{some('text')} in principal.groups",
                lambda: f"{self.path(('ids',))}.exists({variable}, {variable} == 7)",
                lambda: f"size(args) == {self.pick([4, 5, 6])}",
                lambda: f"principal.id == {text()}",
            ]
        )()

    def condition(self, depth):
        if not depth:
            return self.pick([self.comparison, self.computed])()
        shape = self.pick(["{} || {}", "{} && {}", "!({})", "({}) ? ({}) : ({})", "({}) == ({})"])
        return f"({shape.format(*(self.condition(depth - 1) for _ in range(shape.count('{}'))))})"


def arguments_for(chance):
    arguments = {key: chance.choice(values) for key, values in USUAL.items() if chance.random() < 0.9}
    key = chance.choice(list(USUAL))
    odd = chance.choice([*chance.choice(list(USUAL.values())), None, ["7"], {"id": "7"}, {"ID": 7}, "prod\0"])
    return arguments | chance.choice([{}, {}, {key: odd}, {key: odd}, {key.upper(): odd}])


def value_at(steps, value):
    for step in steps:
        if isinstance(value, list) and isinstance(step, int):
            value = dict(enumerate(value))
        value = value.get(step) if isinstance(value, dict) else None
    return value


def ambiguities(writer, arguments):
    """The reasons for which the verdict must be unknown, whatever plain CEL says."""
    for steps, kind in writer.compared.items():
        if (value := value_at(steps, arguments)) is not None and kind_of(value) != kind:
            yield "type"
    for steps in writer.paths:
        for depth, step in enumerate(steps):
            parent = value_at(steps[:depth], arguments)
            if isinstance(parent, dict) and isinstance(step, str) and step.upper() in parent:
                yield "case"
    read = [
        value
        for key, value in arguments.items()
        if "size(args)" in writer.source or any(key == steps[0] for steps in writer.paths)
    ]
    if "prod\0" in read:
        yield "NUL"


def test_a_verdict_is_plain_cels_or_unknown_for_a_documented_reason():
    chance, seen = random.Random(2026), Counter()
    for _ in range(1500):
        writer = Writer(chance)
        ours, plain = Condition(writer.source), PLAIN.compile(writer.source)
        foreseen = ours.evaluate(FACTS)
        for _ in range(8):
            arguments = arguments_for(chance)
            verdict = ours.evaluate(FACTS, parse_arguments(json.dumps(arguments).encode()))
            theirs = plain.eval(data=FACTS | {"args": arguments}).value()
            reason = next(ambiguities(writer, arguments), None if isinstance(theirs, bool) else "error")
            assert isinstance(verdict, Unknown) if reason else verdict is theirs, (writer.source, arguments)
            assert isinstance(foreseen, Unknown) or foreseen is theirs, (writer.source, arguments)
            seen[reason or verdict] += 1
    assert min(seen[each] for each in (True, False)) > 2000
    assert min(seen[each] for each in ("type", "case", "NUL", "error")) > 50


def test_arithmetic_is_that_of_numbers_however_they_are_written():
    chance = random.Random(2026)
    for symbol, apply in {"+": float.__add__, "-": float.__sub__, "*": float.__mul__}.items():
        condition = Condition(f"args.a {symbol} args.b > 10")
        for _ in range(200):
            a, b = (chance.choice([int, float])(chance.randrange(-80, 80) / 4) for _ in range(2))
            assert condition.evaluate({}, {"a": a, "b": b}) is (apply(float(a), float(b)) > 10)
