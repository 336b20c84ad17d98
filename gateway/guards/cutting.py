"""Cuts the texts of a message, longest first, until it fits."""

from collections.abc import Sequence

from msgspec import Raw

from gateway.guards.messages import OBJECT, TEXT, decode_object, kind_of, rewritten
from gateway.protocol.fields import Fields, encode, raw, read

_TEXT_KEYS = ("text", "message", "statusMessage", "data")
MAX_REPEATED = 8
_NOTE = "\n[The gateway has cut this text, which had {size:,} bytes. Ask for less at a time.]"


class _Cutter:
    """With no share, it only measures."""

    def __init__(self, share: int | None, repeated: Sequence[Raw] = ()) -> None:
        self.texts: list[Raw] = []
        self._repeated = repeated
        self._share = share

    def may_change(self, value: Raw) -> bool:
        return True

    def rewrite(self, key: str, value: Raw) -> Raw:
        if key == "structuredContent" and self._repeated and kind_of(value) == OBJECT:
            # Many servers repeat a result's text there, as {"content": ...} or {"result": ...}.
            fields = decode_object(value)
            return raw(
                {name: self._cut(each) if each in self._repeated else each for name, each in fields.items()}
            )
        return self._cut(value) if key in _TEXT_KEYS and kind_of(value) == TEXT else value

    def _cut(self, value: Raw) -> Raw:
        self.texts.append(value)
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
    rewritten(fields, found := _Cutter(None))
    longest = sorted(found.texts, key=len)[-MAX_REPEATED:]
    fields = rewritten(fields, measured := _Cutter(None, longest))
    sizes = sorted(map(len, measured.texts))
    room = max_bytes - (len(encode(fields)) - sum(sizes))
    for shorter, size in enumerate(sizes):
        if size > (share := room // (len(sizes) - shorter)):
            try:
                return rewritten(fields, _Cutter(share, longest))
            except OverflowError:  # not even the notes fit
                return None
        room -= size
    return fields if room >= 0 else None
