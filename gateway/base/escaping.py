"""Shows other people's text so that nothing in it is hidden, and nothing steers the terminal or the eye."""

import json
import re
import unicodedata
from itertools import groupby

import msgspec

# Letters and marks that draw nothing, which `isprintable` lets through.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_NOT_PLAIN = re.compile(r"[^ -~]")
_NOT_PLAIN_IN_JSON = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|[^ -~\n]")

_JOINERS, _PRESENTATIONS, _DIRECTION_MARKS = "\u200c\u200d", "\ufe0e\ufe0f", "\u200e\u200f\u061c"
_EMOJI = range(0x1F000, 0x1FB00)  # Python takes those newer than itself for unprintable
# The flags of England, Scotland and Wales are spelled in tag characters, which can hide any text.
_FLAGS = [
    "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in f"gb{country}\x7f")
    for country in ("eng", "sct", "wls")
]
_FLAG_OR_NOT_PLAIN = re.compile("|".join([*_FLAGS, _NOT_PLAIN.pattern]))


def is_hidden(character: str) -> bool:
    return not character.isprintable() or _BLANK.match(character) is not None


def visible(text: str) -> str:
    return _NOT_PLAIN.sub(lambda match: _shown(match[0]), text)


def spelled_out(text: str) -> list[tuple[str, bool]]:
    """Its pieces, each with whether it stands for invisible characters. Line breaks and tabs stay."""
    runs = groupby(text, lambda character: character not in "\n\t" and _draws_nothing(character))
    return [("".join(map(_shown, run) if hidden else run), hidden) for hidden, run in runs]


def readable(text: str) -> str:
    """For prose. The invisible characters that emoji and scripts are written with stay, where they belong."""

    def respell(match: re.Match[str]) -> str:
        start, end = match.span()
        is_ordinary = match[0] in _FLAGS or _belongs(
            text[max(start - 1, 0) : start], match[0], text[end : end + 1]
        )
        return match[0] if is_ordinary else _shown(match[0])

    return _FLAG_OR_NOT_PLAIN.sub(respell, text)


def _belongs(before: str, character: str, after: str) -> bool:
    if character in _PRESENTATIONS:
        return _is_script(before) or after == "\u20e3"  # as in a keycap
    if character in _JOINERS:
        is_inside = before != "" and (before in _PRESENTATIONS or not _draws_nothing(before))
        return is_inside and (_is_script(before) or _is_script(after))
    if character in _DIRECTION_MARKS:
        return _is_script(before) or _is_script(after)
    return ord(character) in _EMOJI or unicodedata.category(character) == "Zs"


def _is_script(character: str) -> bool:
    return not character.isascii() and not _draws_nothing(character)


def _draws_nothing(character: str) -> bool:
    return is_hidden(character) and ord(character) not in _EMOJI


def visible_json(document: bytes | msgspec.Raw) -> str:
    """Indented, with every number as it was written. An escape remains only for what cannot be seen."""

    def respell(match: re.Match[str]) -> str:
        if not match[0].startswith("\\u"):
            return match[0] if match[0].startswith("\\") else _shown(match[0])
        character: str = json.loads(f'"{match[0]}"')
        return "\\" + character if character in '"\\' else _shown(character)

    return _NOT_PLAIN_IN_JSON.sub(respell, msgspec.json.format(bytes(document)).decode(errors="replace"))


def _shown(character: str) -> str:
    return json.dumps(character)[1:-1].replace("\x7f", "\\u007f") if is_hidden(character) else character
