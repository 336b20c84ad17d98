"""Cuts the texts of a message, longest first, until it fits."""

from msgspec import Raw

from gateway.guards.messages import TEXT, kind_of, rewritten
from gateway.protocol.fields import Fields, encode, raw, read

_TEXT_KEYS = ("text", "message", "statusMessage", "data")
_NOTE = "\n[The gateway has cut this text, which had {size:,} bytes. Ask for less at a time.]"


class _Cutter:
    """With no share, it only measures."""

    def __init__(self, share: int | None) -> None:
        self.sizes: list[int] = []
        self._share = share

    def may_change(self, value: Raw) -> bool:
        return True

    def rewrite(self, key: str, value: Raw) -> Raw:
        if key not in _TEXT_KEYS or kind_of(value) != TEXT:
            return value
        self.sizes.append(len(value))
        if self._share is None or len(value) <= self._share:
            return value
        note = _NOTE.format(size=len((read(value, str) or "").encode()))
        end = self._share - len(encode(note)) + 1
        if end < 1:
            raise OverflowError
        # The cut may fall within a character or its escape.
        while read(start := Raw(bytes(memoryview(value)[:end]) + b'"'), str) is None:
            end -= 1
        return raw(f"{read(start, str)}{note}")


def cut_to(fields: Fields, max_bytes: int) -> Fields | None:
    """None if what cannot be cut, such as an image or structured content, is too much by itself."""
    measured = _Cutter(None)
    fields = rewritten(fields, measured)
    room = max_bytes - (len(encode(fields)) - sum(measured.sizes))
    for shorter, size in enumerate(sorted(measured.sizes)):
        if size > (share := room // (len(measured.sizes) - shorter)):
            try:
                return rewritten(fields, _Cutter(share))
            except OverflowError:  # not even the notes fit
                return None
        room -= size
    return fields if room >= 0 else None
