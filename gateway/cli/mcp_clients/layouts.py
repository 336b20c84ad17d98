"""Finds the lists of MCP servers in a client's configuration file, wherever that client keeps them."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyjson5
from msgspec import Struct

from gateway.settings.document import ConfigError

MAX_FILE_BYTES = 64 << 20  # Claude Code keeps its history in the same file
SERVER_KEYS = ("mcpServers", "servers", "mcp.servers", "mcp_servers", "context_servers")
_CLIENT_FOLDERS = (".vscode", ".cursor", ".codex", ".gemini", ".zed", ".roo", ".opencode", ".devcontainer")
_PROJECT_FILES = (".mcp.json", ".devcontainer.json", "opencode.json", "opencode.jsonc")
_DEFINING_KEYS = {"command", "url"}
# Two clients' spellings of ${env:NAME}. A $ inside a word is more likely part of a password.
_GEMINI_VARIABLE = re.compile(r"(?<![\w$])\$([A-Z_][A-Z0-9_]*\b|(?<=^\$)[a-z_]+$)")
_OPENCODE_VARIABLE = re.compile(r"(?<!\$)(\{(?:env|file):[^{}]+\})")


class ServerList(Struct):
    """One list of servers in a file."""

    servers: dict[str, Any]
    file: Path
    project: Path | None  # None: it is for whichever project is open
    inputs: dict[str, str]  # the defaults of VS Code's prompts
    disabled: set[str]


def places_in(file: Path) -> tuple[list[ServerList], list[str]]:
    """Also the file's own settings that restrict its servers, and that the gateway does not take over."""
    document = _document(file)
    found = [place for place in _places(document, file) if place.servers]
    if not found:
        raise ConfigError(f"{file}: it has no servers under {', '.join(SERVER_KEYS)} or mcp")
    is_opencode = file.name.startswith("opencode")
    keys = ("tools", "permission") if is_opencode else ("excludeTools", "context_server_timeout")
    return found, [key for key in keys if document.get(key)]


def _places(document: dict[str, Any], file: Path) -> Iterator[ServerList]:
    project, mcp = _project_of(file.parent.resolve() / file.name), _mapping(document.get("mcp"))
    is_gemini = "gemini" in file.absolute().parent.name or file.name == "gemini-extension.json"
    vscode = _mapping(document.get("settings") or _mapping(document.get("customizations")).get("vscode"))
    sections = [(section, project) for section in (document, mcp, vscode, vscode.get("mcp"))]
    sections += [(section, Path(path)) for path, section in _mapping(document.get("projects")).items()]
    for section, folder in sections:
        section = _mapping(section)
        prompts = map(_mapping, _listed(section.get("inputs")))
        inputs = {str(each.get("id")): str(each["default"]) for each in prompts if "default" in each}
        for key in SERVER_KEYS:
            servers = _respelled(_mapping(section.get(key)), is_gemini)
            disabled = set(map(str, _listed(section.get("disabledMcpServers"))))
            yield ServerList(
                servers, file, folder, inputs, disabled | _off_in_gemini(servers, document, file)
            )
    # opencode has them directly under `mcp`, and a Claude Code plugin at the top of its file.
    for section in (mcp, {} if document.keys() & {*SERVER_KEYS, "mcp"} else document):
        servers = {
            name: entry
            for name, entry in section.items()
            if name not in SERVER_KEYS and _mapping(entry).keys() & _DEFINING_KEYS
        }
        if section is mcp or len(servers) == len(section):
            yield ServerList(_respelled(servers, False), file, project, {}, set())


def _project_of(file: Path) -> Path | None:
    folder = file.parent
    if folder.name in _CLIENT_FOLDERS:
        folder = folder.parent
    elif file.name not in _PROJECT_FILES and file.suffix != ".code-workspace":
        return None
    return None if folder == Path.home().resolve() or folder.parent.name == ".config" else folder


def _off_in_gemini(servers: dict[str, Any], document: dict[str, Any], file: Path) -> set[str]:
    mcp, switches = _mapping(document.get("mcp")), {}
    allowed = _listed(mcp.get("allowed") or document.get("allowMCPServers")) or servers
    excluded = _listed(mcp.get("excluded") or document.get("excludeMCPServers"))
    if servers and file.absolute().parent.name == ".gemini":
        with suppress(ConfigError):
            switches = _document(Path.home() / ".gemini" / "mcp-server-enablement.json")
    return {
        name
        for name in servers
        if name in excluded
        or name not in allowed
        or _mapping(switches.get(name.lower().strip())).get("enabled") is False
    }


def _respelled(value: Any, is_gemini: bool) -> Any:
    if isinstance(value, dict):
        return {key: _respelled(item, is_gemini) for key, item in value.items()}
    if isinstance(value, list):
        return [_respelled(item, is_gemini) for item in value]
    if not isinstance(value, str):
        return value
    return _GEMINI_VARIABLE.sub(r"${env:\1}", value) if is_gemini else _OPENCODE_VARIABLE.sub(r"$\1", value)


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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
