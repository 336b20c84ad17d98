"""A pattern, and a check of what it matches. Patterns are RE2, so a search takes linear time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import re2

Span = tuple[int, int]  # in UTF-8 bytes
# Is given the text and where the candidate is. Returns what to mask, or None for a false alarm.
Confirm = Callable[[bytes, int, int], Span | None]

# The start of a word, also after an escape such as \n in text that holds JSON, or a terminal's colour.
START = r"(?:\\[bfnrt]|\x1b\[[0-9;]*m|\b)"
SPACE = r"[ \x{A0}\x{2009}\x{202F}]"


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False
    return options


def compile_pattern(pattern: str) -> Any:
    """Raises ValueError, saying what is wrong with it."""
    try:
        return re2.compile(pattern.encode(), _options())
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None


class Detector:
    """The candidate is the pattern's one group that took part, or with `whole` all of its match."""

    def __init__(
        self, pattern: str, confirm: Confirm | None = None, *, hint: str | None = None, whole: bool = False
    ) -> None:
        # It matches any text with a find, even one that still has JSON's one-letter escapes.
        self.hint = hint or pattern
        self._pattern = compile_pattern(pattern)
        self._confirm = confirm
        self._groups = range(1) if whole else range(1, self._pattern.groups + 1)

    def candidates(self, text: bytes) -> Iterator[tuple[Span, Span | None]]:
        """Each, with what its check makes of it."""
        matches = self._pattern.finditer(text)
        while match := next(matches, None):
            start, end = max(map(match.span, self._groups))
            if start == end:
                continue
            found = self._confirm(text, start, end) if self._confirm else (start, end)
            yield (start, end), found
            # A false alarm of several words may overlap a real find.
            if (reached := found[1] if found else text.find(b" ", start + 1, end)) not in (end, -1):
                matches = self._pattern.finditer(text, reached)


class Prefilter:
    """Tells in one pass which of several patterns occur in a text."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._set = re2.Set.SearchSet(_options())
        for pattern in patterns:
            self._set.Add(pattern)
        self._set.Compile()

    def matching(self, text: Any) -> Sequence[int]:
        """Their places. `text` is any buffer of UTF-8."""
        return self._set.Match(text) or ()
