"""Cuts a byte stream into lines of bounded length."""

from msgspec import Struct

# Enough of either end of a JSON-RPC message to find its id.
EDGE_BYTES = 256


class Oversized(Struct, frozen=True):
    """Stands in for something past the limit, of which only the two ends were kept."""

    edges: bytes

    @classmethod
    def of(cls, data: bytes | bytearray) -> "Oversized":
        return cls(bytes(data[:EDGE_BYTES] + data[-EDGE_BYTES:]))


class LineSplitter:
    """Lines end with LF, CRLF or CR, wherever the chunks happen to break."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._overflowed = False
        self._after_cr = False

    @property
    def unfinished(self) -> int:
        """How many bytes it holds."""
        return len(self._partial)

    def discard(self) -> None:
        """Treat the unfinished line as one past the limit."""
        if self._partial:
            self._overflowed = True
            self._extend(b"")

    def feed(self, chunk: bytes) -> list[bytearray | Oversized]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *ended, rest = chunk.split(b"\n")
        lines: list[bytearray | Oversized] = []
        for piece in ended:
            self._extend(piece)
            lines.append(Oversized.of(self._partial) if self._overflowed else self._partial)
            self._partial, self._overflowed = bytearray(), False
        self._extend(rest)
        return lines

    def _extend(self, piece: bytes) -> None:
        self._partial += piece
        if self._overflowed or len(self._partial) > self._limit:
            self._overflowed = True
            del self._partial[EDGE_BYTES:-EDGE_BYTES]
