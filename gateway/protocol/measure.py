"""Measures a JSON document without building its values, which can take fifty times its size in memory."""

from collections.abc import Iterator

_ALL_AS_COMMAS = bytes.maketrans(b"[{", b",,")
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_PUNCTUATION = bytes(range(256)).translate(None, b',[]{}"')


def punctuation(document: bytes, step: int) -> Iterator[bytes]:
    """A step at a time, all that the measures below look at. They give the same for it as for the whole."""
    start = 0
    while start < len(document):
        piece = document[start : start + step]
        start += step
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += piece.endswith(b"\\") and document[start : start + 1] in (b"\\", b'"')  # it is escaped
        yield piece.translate(None, _NOT_PUNCTUATION)


def _outline(document: bytes, marks: bytes, spelling: bytes) -> bytes:
    """Only `marks`, respelled, and the quotes that tell which of them stand inside a string."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(range(256)).translate(None, marks + b'"')
    return unescaped.translate(spelling, others).replace(b'""', b"")


def holds_more_than(document: bytes, limit: int) -> bool:
    """Values are counted by the comma or opening bracket before each."""
    outline = _outline(document, b",[{", _ALL_AS_COMMAS)
    if outline.count(b'"') > 4 * limit + 2:  # a value has four at most, with its key
        return True
    return sum(map(len, outline.split(b'"')[::2])) > limit


def nests_deeper_than(document: bytes, limit: int) -> bool:
    """`document` must be valid JSON."""
    if document.count(b"{") + document.count(b"[") <= limit:
        return False
    brackets = b"".join(_outline(document, b"[]{}", _BRACES_AS_BRACKETS).split(b'"')[::2])
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")  # peels the innermost level
        if not brackets:
            return False
    return True
