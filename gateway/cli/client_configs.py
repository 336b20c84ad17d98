"""Reads the MCP servers out of the configuration files of Claude, Cursor, VS Code and Codex."""

import re
import tomllib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyjson5
from msgspec import Struct

from gateway.cli.variables import Variables
from gateway.settings.document import ConfigError, Invalid
from gateway.settings.model import RESERVED_NAMES
from gateway.settings.upstream import OWN_HEADERS, Upstream

MAX_FILE_BYTES = 64 << 20  # Claude Code keeps its history in the same file
MAX_NAME = 24
Scalar = str | int | float | bool | None


class _Server(Struct):
    """The keys of all the clients, which do not collide."""

    type: str = ""
    command: str | None = None
    args: list[Scalar] | None = None
    env: dict[str, Scalar] | None = None
    env_vars: list[str] = []
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, Scalar] | None = None
    http_headers: dict[str, Scalar] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str | None = None
    tool_timeout_sec: float | None = None
    disabled: bool = False
    enabled: bool = True


class Found(Struct):
    name: str
    was: str
    enabled: bool
    settings: dict[str, Any]


class Importer:
    def __init__(self) -> None:
        self.servers: dict[str, Found] = {}
        self.notes: list[str] = []
        self.variables = Variables()

    def read(self, file: Path) -> None:
        listed = list(_servers_in(_document(file), file))
        if not listed:
            raise ConfigError(f"{file}: it has no servers under mcpServers, servers or mcp_servers")
        for was, given, workspace in listed:
            self.variables.source, self.variables.workspace = file, workspace
            try:
                self._add(was, given)
            except (msgspec.ValidationError, Invalid) as error:
                key = "".join(f"{part}: " for part in getattr(error, "path", ()))
                self.notes.append(f"{was} is left out: {key}{error}")

    def _add(self, was: str, given: Any) -> None:
        server, base = msgspec.convert(given, _Server, strict=False), _legal_name(was)
        if re.match(r"https?://(localhost|127\.0\.0\.1):3000/mcp\b", server.url or ""):
            raise Invalid(because="its URL is the one that the gateway will have")
        settings = self._http(server, base) if server.url else self._stdio(server, base)
        if server.tool_timeout_sec and server.tool_timeout_sec > 0:
            settings["timeout"] = f"{server.tool_timeout_sec:.10g}s"
        settings = {key: value for key, value in settings.items() if value}
        url = "https://example.com" if "${" in (server.url or "") else server.url
        Upstream(**{**settings, "url": url or None})
        enabled = server.enabled and not server.disabled
        if any(
            (earlier.settings, earlier.enabled) == (settings, enabled) and earlier.was == was
            for earlier in self.servers.values()
        ):
            return
        names = (base, *(f"{base}-{n}" for n in range(2, len(self.servers) + 2)))
        name = next(name for name in names if name not in self.servers)
        self.servers[name] = Found(name, was, enabled, settings)
        if not enabled:
            self.notes.append(f"{was} is disabled there, so it is commented out")
        if others := [key for key in given if key not in _Server.__struct_fields__ and given[key]]:
            self.notes.append(f"{was}: not carried over: {', '.join(others)}")

    def _http(self, server: _Server, name: str) -> dict[str, Any]:
        headers = {key: _text(value) for key, value in ((server.headers or {}) | server.http_headers).items()}
        headers |= {key: f"${{{variable}}}" for key, variable in server.env_http_headers.items()}
        if server.bearer_token_env_var:
            headers["Authorization"] = f"Bearer ${{{server.bearer_token_env_var}}}"
        return {
            "url": self.variables.url(server.url or "", name),
            "protocol": "sse" if server.type.lower() == "sse" else None,
            "headers": {
                key: self.variables.value(value, name, key)
                for key, value in headers.items()
                if key.lower() not in OWN_HEADERS
            },
        }

    def _stdio(self, server: _Server, name: str) -> dict[str, Any]:
        variables = self.variables
        env = {key: f"${{{key}:-}}" for key in server.env_vars}
        env |= {key: _text(value) for key, value in (server.env or {}).items() if value is not None}
        command, *inline = _words(server.command or "") if not server.args else [server.command or ""]
        arguments = variables.arguments([*inline, *map(_text, server.args or ())], name)
        # The client started it in its project, and the gateway would start it beside its own file.
        relative = any(
            re.match(r"\.\.?(/|$)|[\w/-]+\.(py|[cm]?js|ts|sh)$", word) for word in (command, *arguments)
        )
        cwd = variables.plain(server.cwd or ("." if relative else ""), name)
        return {
            "command": variables.plain(command, name),
            "args": arguments,
            "env": {key: variables.value(value, name, key, name=key) for key, value in env.items()},
            "cwd": cwd if not cwd or cwd.startswith(("$", "~")) else str(variables.workspace / cwd),
        }


def _document(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            source = stream.read(MAX_FILE_BYTES + 1)
        if len(source) > MAX_FILE_BYTES:
            raise ConfigError(f"{file}: the file is larger than {MAX_FILE_BYTES >> 20} MiB")
        text = source.decode("utf-8-sig")
        return _mapping(tomllib.loads(text) if file.suffix.lower() == ".toml" else pyjson5.decode(text, 100))
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from None
    except pyjson5.Json5DecoderException as error:  # its own text holds all that it had read, secrets too
        near = re.search(r"near (\d+)", error.message or "")
        line = text.count("\n", 0, int(near[1]) if near else None) + 1
        raise ConfigError(
            f"{file}:{line}: not valid JSON; look for a missing comma, quote or bracket"
        ) from None


def _servers_in(document: dict[str, Any], file: Path) -> Iterator[tuple[str, Any, Path]]:
    """Each server's name, its entry, and the folder of its project."""
    folder = file.absolute().parent
    folder = folder.parent if folder.name in (".vscode", ".cursor", ".codex") else folder
    places = [(document, folder), (document.get("mcp"), folder)]
    places += [(project, Path(path)) for path, project in _mapping(document.get("projects")).items()]
    for place, workspace in places:
        for key in ("mcpServers", "servers", "mcp.servers", "mcp_servers"):
            for name, entry in _mapping(_mapping(place).get(key)).items():
                yield name, entry, workspace


def _legal_name(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name.rpartition("/")[2]).encode("ascii", "ignore").decode().lower()
    legal = re.sub(r"[^a-z0-9_]+|__+", "-", plain)[:MAX_NAME].strip("-_") or "server"
    return f"{legal}-server" if legal in (*RESERVED_NAMES, "memory") else legal


def _words(command: str) -> list[str]:
    """Cursor takes a whole command line as the command."""
    return command.split() if re.match(r"[\w.-]+ [^'\"]+$", command) else [command]


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Scalar) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
