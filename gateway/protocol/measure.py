"""Measures a JSON document without building its values, which can take fifty times its size in memory."""

_ALL_AS_COMMAS = bytes.maketrans(b"[{", b",,")
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")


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
