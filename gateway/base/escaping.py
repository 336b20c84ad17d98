"""Shows other people's text so that nothing in it is hidden, and nothing steers the terminal or the eye."""

import json
import re

import msgspec

# Letters and marks that draw nothing, which `isprintable` lets through.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_NOT_PLAIN = re.compile(r"[^ -~]")
_NOT_PLAIN_IN_JSON = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|[^ -~\n]")


def is_hidden(character: str) -> bool:
    return not character.isprintable() or _BLANK.match(character) is not None


def visible(text: str) -> str:
    return _NOT_PLAIN.sub(lambda match: _shown(match[0]), text)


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
