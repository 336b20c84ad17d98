"""The HTTP headers that mirror a modern request's body (2026-07-28 Streamable HTTP, "Request Metadata")."""

import base64
import re
from collections.abc import Mapping, Sequence

from msgspec import Raw, Struct

from gateway.protocol.errors import HEADER_MISMATCH, Rejection
from gateway.protocol.fields import Fields, opened, read

VERSION = "MCP-Protocol-Version"
SESSION = "Mcp-Session-Id"
METHOD = "Mcp-Method"
NAME = "Mcp-Name"
PARAM_PREFIX = "mcp-param-"

# The parameter that `Mcp-Name` repeats, by method.
NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}

_OPEN, _CLOSE = "=?base64?", "?="
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")


class MirroredParam(Struct, frozen=True):
    """An argument marked `x-mcp-header`."""

    header: str
    path: tuple[str, ...]


def _is_wrapped(text: str) -> bool:
    return text.startswith(_OPEN) and text[len(_OPEN) :].endswith(_CLOSE)


def to_header(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip() and not _is_wrapped(text):
        return text
    return _OPEN + base64.b64encode(text.encode()).decode() + _CLOSE


def from_header(value: str) -> str | None:
    """The text that a header carries, or None if the header is malformed."""
    value = value.strip(" \t")
    if not _is_wrapped(value):
        return value if value.isascii() else None
    try:
        return base64.b64decode(value[len(_OPEN) : -len(_CLOSE)], validate=True).decode()
    except ValueError:
        return None


def mismatch(message: str) -> Rejection:
    return Rejection(HEADER_MISMATCH, f"Header mismatch: {message}")


def param_headers(mirrored: Sequence[MirroredParam], params: Fields) -> dict[str, str]:
    """The `Mcp-Param-*` headers of an outgoing `tools/call`."""
    texts = {param.header: _as_text(_argument(params, param)) for param in mirrored}
    return {header: to_header(text) for header, text in texts.items() if text is not None}


def check_param_headers(mirrored: Sequence[MirroredParam], params: Fields, sent: Mapping[str, str]) -> None:
    """`sent` has its names in lower case."""
    for param in mirrored:
        argument, value = _argument(params, param), sent.get(param.header.lower())
        expected, name = _as_text(argument), ".".join(param.path)
        if value is None:
            if expected is not None:
                raise mismatch(f"{param.header} is required, because the argument '{name}' is present")
            continue
        actual = from_header(value)
        if actual is None:
            raise mismatch(f"{param.header} is neither plain ASCII nor valid Base64")
        if read(argument, float) is not None:
            actual = _without_zero_fraction(actual)
        if actual != expected:
            raise mismatch(f"{param.header} differs from the argument '{name}'")


def _argument(params: Fields, param: MirroredParam) -> Raw | None:
    value = params.get("arguments")
    for key in param.path:
        value = opened(value).get(key)
    return value


def _as_text(value: Raw | None) -> str | None:
    if (text := read(value, str)) is not None:
        return text
    if (flag := read(value, bool)) is not None:
        return "true" if flag else "false"
    if (whole := read(value, int)) is not None:
        return str(whole)
    number = read(value, float)
    return None if number is None else str(int(number) if number.is_integer() else number)


def _without_zero_fraction(text: str) -> str:
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text
