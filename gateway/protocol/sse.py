"""Server-sent events, written and read (WHATWG HTML, "Interpreting an event stream")."""

from typing import Any

from msgspec import Struct

from gateway.protocol.lines import LineSplitter, Oversized
from gateway.protocol.messages import one_line

CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\n\n"
# Python's `requests` takes text with no charset for Latin-1, and ends a line at each of these.
RESPONSE_TYPE = f"{CONTENT_TYPE}; charset=utf-8"
_OTHER_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_BOM = b"\xef\xbb\xbf"


def event(name: bytes, line: bytes) -> bytes:
    return b"".join((b"event: ", name, b"\ndata: ", line, b"\n\n"))


def frame(message: Any) -> bytes:
    line = one_line(message)
    if not line.isascii():
        for character, escaped in _OTHER_LINE_BREAKS.items():
            line = line.replace(character, escaped)
    return event(b"message", line)


class SseEvent(Struct, frozen=True):
    name: str
    data: bytearray | Oversized


class EventParser:
    def __init__(self, limit: int) -> None:
        self.last_id: str | None = None
        self.retry: float | None = None  # seconds that the server asks to wait before reconnecting
        self._limit = limit
        self._lines = LineSplitter(limit + len(_BOM + b"data: "))
        self._started = False
        self._name = ""
        self._id: str | None = None
        self._data: bytearray | Oversized | None = None

    @property
    def unfinished(self) -> int:
        """How many bytes it holds."""
        return self._lines.unfinished + (len(self._data) if isinstance(self._data, bytearray) else 0)

    def discard(self) -> None:
        """Treat the unfinished event as one past the limit."""
        self._lines.discard()
        if isinstance(self._data, bytearray):
            self._data = Oversized.of(self._data)

    def feed(self, chunk: bytes) -> list[SseEvent]:
        """The events that this chunk completes. Those with no data only move `last_id`."""
        events = []
        for line in self._lines.feed(chunk):
            if isinstance(line, Oversized):
                if line.edges.removeprefix(_BOM).startswith(b"data:"):
                    self._data = line
            elif line := line if self._started else line.removeprefix(_BOM):
                self._field(line)
            else:
                if self._data:
                    events.append(SseEvent(self._name or "message", self._data))
                if self._id is not None:
                    self.last_id = self._id or None
                self._name, self._id, self._data = "", None, None
            self._started = True
        return events

    def finish(self) -> list[SseEvent]:
        """The event that the stream ended in. It may be cut short, so `last_id` stays as it is."""
        last_id, events = self.last_id, self.feed(b"\n\n\n")
        self.last_id = last_id
        return events

    def _field(self, line: bytearray) -> None:
        colon = line.find(b":")
        colon = len(line) if colon < 0 else colon
        name = line[:colon]
        del line[: colon + (2 if line[colon + 1 : colon + 2] == b" " else 1)]  # in place: it may be large
        if name == b"data":
            self._add_data(line)
        elif name == b"event":
            self._name = line.decode(errors="replace")
        elif name == b"id" and b"\0" not in line:
            self._id = line.decode(errors="replace")
        elif name == b"retry" and line.isdigit() and len(line) < 10:
            self.retry = int(line) / 1000

    def _add_data(self, line: bytearray) -> None:
        if isinstance(self._data, Oversized):
            self._data = Oversized.of(self._data.edges + line)
            return
        if self._data is None:
            self._data = line
        else:
            self._data += b"\n" + line
        if len(self._data) > self._limit:
            self._data = Oversized.of(self._data)
