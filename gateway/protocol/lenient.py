"""Reads a server's messages, putting up with what either official client does.

By the time that a result arrives its tool has run, so a small fault in it is mended, not refused.
"""

import codecs
import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw

from gateway.protocol.errors import INVALID_REQUEST, Rejection
from gateway.protocol.fields import Fields, encode, is_object, opened, raw, read, without
from gateway.protocol.lines import EDGE_BYTES, Oversized
from gateway.protocol.messages import Message, Response, parse, parse_one

PIECE_BYTES = 1 << 20
MAX_REWRITTEN_BYTES = 4 << 20  # for NaN, which only a slow parser takes
MAX_BATCH = 1000

_HIGH, _LOW = rb"[dD][89abAB]..", rb"[dD][c-fC-F].."
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


def read_messages(data: bytes | bytearray) -> Sequence[Message]:
    """One, or those of a batch. Raises Rejection."""
    if not data.isascii():
        data = _valid_utf8(data)
    try:
        found = parse(data)
    except Rejection:
        found = parse(_mended(data))
    if not isinstance(found, list):
        return (_numbered(found),)
    if len(found) > MAX_BATCH:
        raise Rejection(INVALID_REQUEST, f"A batch has more than {MAX_BATCH} messages")
    if len(data) > MAX_REWRITTEN_BYTES:
        return [_numbered(parse_one(member)) for member in found]
    return [_numbered(parse_one(_mended(bytes(member)))) for member in found]


def is_broken_response(data: bytes | bytearray | Oversized) -> bool:
    """For what cannot be read. Anything else is a log line, which may well quote a request and its id."""
    if isinstance(data, Oversized):
        start = data.edges[:EDGE_BYTES].removeprefix(b"data:")
    elif (fields := read(Raw(data), Fields)) is not None:
        is_message = "jsonrpc" in fields or fields.keys() <= {"id", "result", "error"}
        return is_message and "id" in fields and "method" not in fields
    else:
        start = bytes(data[:EDGE_BYTES])
    ahead = start.partition(b'"result"')[0].partition(b'"error"')[0]
    opening = start.lstrip().removeprefix(b"[")
    return opening.startswith(b"{") and not opening.startswith(b"{'") and b'"method"' not in ahead


def _numbered(message: Message) -> Message:
    """The gateway's ids are numbers, and some servers give them back as text."""
    if isinstance(message, Response) and isinstance(message.id, str):
        with suppress(ValueError):
            message.id = int(message.id)
    return message


def _valid_utf8(data: bytes | bytearray) -> bytes | bytearray:
    """Payloads pass undecoded, so nothing else would notice. In pieces, since text can be four times as
    large as its bytes."""
    pieces = (bytes(data[start : start + PIECE_BYTES]) for start in range(0, len(data), PIECE_BYTES))
    try:
        deque(codecs.iterdecode(pieces, "utf-8"), maxlen=0)
    except UnicodeDecodeError:
        return data.decode(errors="replace").encode()
    return data


def _mended(data: bytes | bytearray) -> bytes:
    # JavaScript writes half a surrogate pair when it cuts text inside an emoji.
    text = _LONE_SURROGATE.sub(rb"\\ufffd", data.removeprefix(codecs.BOM_UTF8).replace(b"\\\\", b"\\u005c"))
    if len(text) <= MAX_REWRITTEN_BYTES and (b"NaN" in text or b"Infinity" in text):
        with suppress(ValueError, RecursionError):  # Python writes these; they become null
            text = encode(json.loads(text, parse_float=Raw, parse_int=Raw, parse_constant=lambda _: None))
    fields = read(Raw(text), Fields)
    return text if fields is None else encode(_mended_envelope(fields))


def _mended_envelope(fields: Fields) -> Fields:
    if read(fields.get("id"), str) is None and (number := _integer(fields.get("id"))) is not None:
        fields["id"] = raw(number)
    error = opened(fields.get("error"))
    if code := _integer(error.get("code")):
        return without(fields, "result") | {"error": raw(error | {"code": raw(code)})}
    return without(fields, "error") if "result" in fields and is_object(fields["result"]) else fields


def _integer(value: Raw | None) -> int | None:
    """Also from 7.0 and "7"."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(value or b"", type=int, strict=False)
    return None
