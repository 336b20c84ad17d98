"""A pattern, and a check of what it matches. Patterns are RE2, so a search takes linear time."""

from collections.abc import Callable, Iterator
from typing import Any

import re2

Span = tuple[int, int]  # in UTF-8 bytes
# Is given the text and where the candidate is. Returns what to mask, or None for a false alarm.
Confirm = Callable[[bytes, int, int], Span | None]

# The start of a word, also after an escape such as \n in text that holds JSON, or a terminal's colour.
START = r"(?:\\[bfnrt]|\x1b\[[0-9;]*m|\b)"
SPACE = r"[ \x{A0}\x{2009}\x{202F}]"


def compile_pattern(pattern: str) -> Any:
    """Raises ValueError, saying what is wrong with it."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None


class Detector:
    """The candidate is the pattern's last group that took part, or with `whole` all of its match."""

    def __init__(
        self, pattern: str, confirm: Confirm | None = None, *, hint: str | None = None, whole: bool = False
    ) -> None:
        # It matches wherever the pattern does, even in text that still has JSON's one-letter escapes.
        self.hint = hint or pattern
        self._search = compile_pattern(pattern).search
        self._confirm = confirm
        self._whole = whole

    def candidates(self, text: bytes) -> Iterator[tuple[Span, Span | None]]:
        """Each, with what its check makes of it."""
        position = 0
        while position < len(text) and (match := self._search(text, position)):
            start, end = match.span(0 if self._whole else match.lastindex)
            found = self._confirm(text, start, end) if self._confirm else (start, end)
            yield (start, end), found if start < end else None
            # A false alarm that has several words may overlap a real find.
            position = max(found[1] if found else _next_word(text, start, end), start + 1)


def _next_word(text: bytes, start: int, end: int) -> int:
    space = text.find(b" ", start, end)
    return end if space < 0 else space
