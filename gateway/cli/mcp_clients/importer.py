"""Reads the MCP servers out of the configuration files of Claude, Cursor, VS Code and Codex."""

import re
import shlex
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyjson5
from msgspec import Struct
from msgspec.structs import replace

from gateway.cli.mcp_clients.variables import Respeller, Variables
from gateway.settings.document import ConfigError, Invalid
from gateway.settings.model import RESERVED_NAMES
from gateway.settings.upstream import OWN_HEADERS, UpstreamSettings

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


class _Place(Struct):
    """One list of servers in a file."""

    servers: dict[str, Any]
    folder: Path
    is_project: bool
    inputs: dict[str, str]
    disabled: list[Any]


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
        listed = [(place, was) for place in _places_in(_document(file), file) for was in place.servers]
        if not listed:
            raise ConfigError(f"{file}: it has no servers under mcpServers, servers or mcp_servers")
        for place, was in listed:
            try:
                self._add(
                    was, place, Respeller(self.variables, _legal_name(was), file, place.folder, place.inputs)
                )
            except (msgspec.ValidationError, Invalid) as error:
                key = "".join(f"{part}: " for part in getattr(error, "path", ()))
                self.notes.append(f"{was} is left out: {key}{error}")

    def _add(self, was: str, place: _Place, respeller: Respeller) -> None:
        given, base = place.servers[was], _legal_name(was)
        server = msgspec.convert(given, _Server, strict=False)
        if re.match(r"https?://(localhost|127\.0\.0\.1):3000/mcp\b", server.url or ""):
            raise Invalid(because="its URL is the one that the gateway will have")
        settings = _http(server, respeller) if server.url else _stdio(server, respeller, place)
        if server.tool_timeout_sec and server.tool_timeout_sec > 0:
            settings["timeout"] = f"{server.tool_timeout_sec:.10g}s"
        settings = {key: value for key, value in settings.items() if value}
        url = "https://example.com" if "${" in (server.url or "") else server.url
        UpstreamSettings(**{**settings, "url": url or None})
        found = Found(
            base, was, server.enabled and not server.disabled and was not in place.disabled, settings
        )
        if any(replace(earlier, name=base) == found for earlier in self.servers.values()):
            return
        names = (base, *(f"{base}-{n}" for n in range(2, len(self.servers) + 2)))
        found.name = next(name for name in names if name not in self.servers)
        self.servers[found.name] = found
        if not found.enabled:
            self.notes.append(f"{was} is disabled there, so it is commented out")
        others = [key for key in given if key not in _Server.__struct_fields__ and given[key]]
        if others := others + re.findall(r"\$(\$\{\w+:\w[^{}]*\})", str(settings)):
            self.notes.append(f"{was}: not carried over: {', '.join(others)}")


def _http(server: _Server, respeller: Respeller) -> dict[str, Any]:
    headers = {key: _text(value) for key, value in ((server.headers or {}) | server.http_headers).items()}
    headers |= {key: f"${{env:{variable}}}" for key, variable in server.env_http_headers.items()}
    if server.bearer_token_env_var:
        headers["Authorization"] = f"Bearer ${{env:{server.bearer_token_env_var}}}"
    return {
        "url": respeller.value(server.url or ""),
        "protocol": "sse" if server.type.lower() == "sse" else None,
        "headers": {
            key: respeller.value(value, key)
            for key, value in headers.items()
            if key.lower() not in OWN_HEADERS
        },
    }


def _stdio(server: _Server, respeller: Respeller, place: _Place) -> dict[str, Any]:
    env = {key: _text(value) for key, value in (server.env or {}).items() if value is not None}
    command, *inline = _words(server.command or "")
    # mcp-remote, for one, takes ${NAME} in its arguments from its own environment.
    own = [key for key, value in env.items() if "${" not in value or "mcp-remote" in str(server.args)]
    arguments = respeller.arguments([*inline, *map(_text, server.args or ())], own)
    # A client starts a project's server in that project, and the gateway would start it beside its own file.
    cwd = respeller.plain(server.cwd or ("." if place.is_project and place.folder.is_dir() else ""))
    return {
        "command": respeller.value(command) if " " in command else respeller.plain(command),
        "args": arguments,
        "env": {key: f"${{{key}:-}}" for key in server.env_vars}
        | {key: respeller.value(value, key, key) for key, value in env.items()},
        "cwd": cwd if not cwd or cwd.startswith(("$", "~")) else str(place.folder / cwd),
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


def _places_in(document: dict[str, Any], file: Path) -> Iterator[_Place]:
    folder = file.absolute().parent
    hidden = folder.name in (".vscode", ".cursor", ".codex")
    folder = folder.parent if hidden else folder
    is_project = (hidden or file.name == ".mcp.json") and folder != Path.home()
    sections = [(section, folder, is_project) for section in (document, document.get("mcp"))]
    sections += [(project, Path(path), True) for path, project in _mapping(document.get("projects")).items()]
    for section, home, in_project in sections:
        section = _mapping(section)
        prompts = map(_mapping, _listed(section.get("inputs")))
        inputs = {str(each.get("id")): str(each["default"]) for each in prompts if "default" in each}
        for key in ("mcpServers", "servers", "mcp.servers", "mcp_servers"):
            yield _Place(
                _mapping(section.get(key)),
                home,
                in_project,
                inputs,
                _listed(section.get("disabledMcpServers")),
            )


def _legal_name(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name.rpartition("/")[2]).encode("ascii", "ignore").decode().lower()
    legal = re.sub(r"[^a-z0-9_]+|__+", "-", plain)[:MAX_NAME].strip("-_") or "server"
    return f"{legal}-server" if legal in (*RESERVED_NAMES, "memory") else legal


def _words(command: str) -> list[str]:
    """Cursor takes a whole command line as the command. A path with a space in it stays whole."""
    if re.match(r"[\w.-]+ |\S*/[\w.-]+ -|\S*/(npx|uvx|node|python3?) ", command):
        with suppress(ValueError):
            return shlex.split(command)
    return [command]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Scalar) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
