"""One server's entry in any client's file, brought to one shape."""

import re
import shlex
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field

from gateway.cli.mcp_clients import sign_ins
from gateway.cli.mcp_clients.sign_ins import OAuthEntry
from gateway.settings.document import Invalid

Scalar = str | int | float | bool | None
_COSMETIC = ("description", "source", "name", "id", "version", "gallery")


class ServerEntry(Struct):
    """Its texts still have the client's variables, and its secrets."""

    enabled: bool
    url: str = ""
    is_sse: bool = False
    headers: dict[str, str] = {}
    words: list[str] = []  # the command and its arguments
    env: dict[str, str] = {}
    inherited: list[str] = []  # the variables that it gets if they are set
    cwd: str = ""
    timeout: float | None = None
    sign_in: OAuthEntry | None = None
    unused: list[str] = []  # what the gateway has no setting for


class _Variable(Struct):
    name: str
    source: str = "local"


class _Entry(Struct):
    """The keys of all the clients, which do not collide."""

    type: str = ""
    transport_type: str = field(default="", name="transportType")
    command: str | list[str] | None = None
    args: list[Scalar] | None = None
    env: dict[str, Scalar] | None = None
    environment: dict[str, Scalar] | None = None
    env_vars: list[str | _Variable] = []
    cwd: str | None = None
    url: str | None = None
    http_url: str | None = field(default=None, name="httpUrl")
    server_url: str | None = field(default=None, name="serverUrl")
    headers: dict[str, Scalar] | None = None
    http_headers: dict[str, Scalar] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str | None = None
    tool_timeout_sec: float | None = None
    timeout: float | dict[str, float] | None = None
    disabled: bool = False
    enabled: bool = True


def read_entry(given: Any) -> ServerEntry:
    """Raises msgspec.ValidationError or Invalid."""
    fields = _flattened(msgspec.convert(given, dict[str, Any]))
    entry = msgspec.convert(fields, _Entry, strict=False)
    url = entry.http_url or entry.url or entry.server_url or ""
    if not url and not entry.command:
        is_extension = "settings" in fields
        raise Invalid(because="an editor's extension runs it" if is_extension else "it has no command or URL")
    headers = _texts((entry.headers or {}) | entry.http_headers)
    headers |= {key: f"${{env:{variable}}}" for key, variable in entry.env_http_headers.items()}
    if entry.bearer_token_env_var:
        headers["Authorization"] = f"Bearer ${{env:{entry.bearer_token_env_var}}}"
    variables = [_Variable(each) if isinstance(each, str) else each for each in entry.env_vars]
    command = entry.command if isinstance(entry.command, list) else _words(entry.command or "")
    timeout = _seconds(entry)
    sign_in = sign_ins.sign_in_of(fields) if url else None
    taken = (*_Entry.__struct_encode_fields__, *_COSMETIC, *(sign_ins.KEYS if sign_in else ()))
    unused = [key for key in fields if key not in taken and fields[key]]
    unused += [f"the remote variable {each.name}" for each in variables if each.source.lower() != "local"]
    return ServerEntry(
        enabled=entry.enabled and not entry.disabled,
        url=url,
        is_sse=(entry.type or entry.transport_type).lower() == "sse" and not entry.http_url,
        headers=headers,
        words=[*command, *map(_text, entry.args or ())],
        env=_texts((entry.env or {}) | (entry.environment or {})),
        inherited=[each.name for each in variables if each.source.lower() == "local"],
        cwd=entry.cwd or "",
        timeout=timeout,
        sign_in=sign_in,
        unused=unused + ["timeout"] * bool(entry.timeout and not timeout),
    )


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """Cline nests an entry under `transport`, and earlier VS Code and Zed under `config` and `command`."""
    for key in ("transport", "config", "command"):
        if isinstance(inner := fields.get(key), dict):
            inner = {"command" if name == "path" else name: value for name, value in inner.items()}
            fields = {name: value for name, value in fields.items() if name != key} | inner
    return fields


def _seconds(entry: _Entry) -> float | None:
    """`timeout` is in milliseconds for some clients, and for others in seconds, up to 3,600."""
    given = entry.timeout
    if entry.tool_timeout_sec and entry.tool_timeout_sec > 0:
        return entry.tool_timeout_sec
    if isinstance(given, dict):
        return given.get("execution", 0) / 1000 or None
    if not given or given < 0 or entry.type.lower() in ("local", "remote"):  # opencode's is for its lists
        return None
    return given / 1000 if given > 3600 else given if given < 1000 else None


def _words(command: str) -> list[str]:
    """Cursor takes a whole command line as the command. A path with a space in it stays whole."""
    if re.match(r"[\w.-]+ |\S*/[\w.-]+ -|\S*/(npx|uvx|node|python3?) ", command):
        with suppress(ValueError):
            return shlex.split(command)
    return [command]


def _texts(values: dict[str, Scalar]) -> dict[str, str]:
    return {key: _text(value) for key, value in values.items() if value is not None}


def _text(value: Scalar) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
