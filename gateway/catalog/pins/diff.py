"""How two definitions differ, for a person to read."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from operator import eq
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import astuple

from gateway.base.escaping import spelled_out
from gateway.protocol.fields import encode, opened, read
from gateway.protocol.tools import HINT_KEYS, INCIDENTAL_KEYS, SET_KEYWORDS, Hints

MAX_DEPTH = 24
MAX_COMPARED_PAIRS = 250_000  # of words; beyond that, all between the first and last difference is marked
_LEAST_RISK = Hints(read_only=True, destructive=False, idempotent=True, open_world=False)
_WORD = re.compile(r"\w+|\s+|.", re.ASCII | re.DOTALL)

Marked = list[tuple[str, bool]]  # pieces of a text, each with whether the other text lacks it


class FieldDiff(Struct, frozen=True):
    path: str  # such as inputSchema.properties.id.description. Empty for instructions
    before: str | None  # text as it is, and any other value as JSON. None if it is absent
    after: str | None

    @property
    def has_invisible(self) -> bool:
        return any(hidden for _, hidden in spelled_out(f"{self.path} {self.after}" if self.after else ""))

    def marked(self) -> tuple[Marked, Marked]:
        old, new = _WORD.findall(self.before or ""), _WORD.findall(self.after or "")
        start = len(list(takewhile(bool, map(eq, old, new))))
        end = len(list(takewhile(bool, map(eq, reversed(old[start:]), reversed(new[start:])))))
        inner = old[start : len(old) - end], new[start : len(new) - end]
        is_short = len(inner[0]) * len(inner[1]) <= MAX_COMPARED_PAIRS
        same = SequenceMatcher(None, *inner).get_matching_blocks() if is_short else []
        kept = [block for block in same if len("".join(inner[0][block.a : block.a + block.size])) > 3]
        return (
            _marked(
                old, [(0, start), *((start + block.a, block.size) for block in kept), (len(old) - end, end)]
            ),
            _marked(
                new, [(0, start), *((start + block.b, block.size) for block in kept), (len(new) - end, end)]
            ),
        )


def differences(before: Raw, after: Raw) -> list[FieldDiff]:
    return list(_differences("", _compared(before), _compared(after), MAX_DEPTH))


def loosened(before: Raw, after: Raw) -> tuple[str, ...]:
    """By their effect: a tool that turns read-only also stops being destructive."""
    rows = zip(HINT_KEYS, _hints(before), _hints(after), astuple(_LEAST_RISK), strict=True)
    return tuple(key for key, old, new, mildest in rows if old != new == mildest)


def in_words(annotations: tuple[str, ...]) -> str:
    """What a tool with these loosened now claims."""
    claims = ("is read-only", "is not destructive", "is safe to repeat", "does not reach outside")
    made = [claim for key, claim in zip(HINT_KEYS, claims, strict=True) if key in annotations]
    return " and ".join(filter(None, (", ".join(made[:-1]), *made[-1:])))


def _hints(definition: Raw) -> tuple[bool, ...]:
    annotations = opened(opened(definition).get("annotations"))
    return astuple(Hints.of(*(read(annotations.get(key), bool) for key in HINT_KEYS)))


def _compared(definition: Raw) -> Any:
    said = msgspec.json.decode(definition)
    if isinstance(said, dict):
        return {key: value for key, value in said.items() if key not in INCIDENTAL_KEYS}
    return UNSET if said is None else said


def _differences(path: str, before: Any, after: Any, depth: int) -> Iterator[FieldDiff]:
    present = [side for side in (before, after) if side is not UNSET]
    if depth and all(isinstance(side, dict) for side in present) and any(present):
        old, new = before or {}, after or {}
        for key in {**old, **new}:
            place = f"{path}.{key}" if path else key
            yield from _differences(place, old.get(key, UNSET), new.get(key, UNSET), depth - 1)
    elif depth and all(isinstance(side, list) and side and isinstance(side[0], dict) for side in present):
        for number, pair in enumerate(zip_longest(before or [], after or [], fillvalue=UNSET)):
            yield from _differences(f"{path}[{number}]", pair[0], pair[1], depth - 1)
    elif _canonical(path, before) != _canonical(path, after):
        as_text = all(isinstance(side, str) for side in present)  # or "1" and 1 would look alike
        yield FieldDiff(path, _shown(before, as_text), _shown(after, as_text))


def _canonical(path: str, value: Any) -> object:
    if isinstance(value, list) and path.rpartition(".")[2] in SET_KEYWORDS:
        return sorted(map(encode, value))
    return value if value is UNSET else encode(value)


def _shown(value: Any, as_text: bool) -> str | None:
    return (
        None
        if value is UNSET
        else value
        if as_text
        else msgspec.json.format(encode(value), indent=0).decode()
    )


def _marked(words: list[str], same: list[tuple[int, int]]) -> Marked:
    pieces, position = [], 0
    for start, size in same:
        pieces += [("".join(words[position:start]), True), ("".join(words[start : start + size]), False)]
        position = start + size
    return [piece for piece in pieces if piece[0]]
