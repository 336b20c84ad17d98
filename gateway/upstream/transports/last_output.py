"""The last lines that a child wrote outside the protocol, which usually say why it failed."""

import re
from collections import deque

from gateway.upstream.errors import UpstreamError

MAX_LINES = 20
MAX_CHARACTERS = 16 * 1024
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"(?i)^(?!\s).*(error|exception)\b.*:")


class LastOutput:
    """Lines are kept whole, since half of a secret could not be masked."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=MAX_LINES)

    def add(self, line: str) -> None:
        if line.strip():
            self._lines.append(_COLOUR.sub("", line))
        while sum(map(len, self._lines)) > MAX_CHARACTERS:
            self._lines.popleft()

    def explain(self, error: UpstreamError) -> None:
        if self._lines:
            # A stack or a version may follow the error itself.
            telling = next(
                (line for line in reversed(self._lines) if _ERROR.match(line[:200])), self._lines[-1]
            )
            error.detail, error.output = error.detail or f"It last said: {telling}", tuple(self._lines)
