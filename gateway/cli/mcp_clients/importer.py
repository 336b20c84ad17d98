"""Turns the MCP servers in clients' configuration files into upstreams."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.cli.mcp_clients.bridges import without_bridge
from gateway.cli.mcp_clients.entries import ServerEntry, read_entry
from gateway.cli.mcp_clients.layouts import ServerList, places_in
from gateway.cli.mcp_clients.sign_ins import OAuthEntry
from gateway.cli.mcp_clients.variables import WORKSPACE, Respeller, Variables
from gateway.settings.document import Invalid
from gateway.settings.model import RESERVED_NAMES
from gateway.settings.upstream import OWN_HEADERS, UpstreamSettings

MAX_NAME = 24
BRIDGE_NOTE = "if its bridge signed in through a browser, it now needs `connect: {oauth: {}}`"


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
        places, unused = places_in(file)
        if unused:
            self.notes.append(f"{file}: not carried over: {', '.join(unused)}")
        for place in places:
            for was in place.servers:
                try:
                    self._add(was, place)
                except (msgspec.ValidationError, Invalid) as error:
                    key = "".join(f"{part}: " for part in getattr(error, "path", ()))
                    self.notes.append(f"{was} is left out: {key}{error}")

    def _add(self, was: str, place: ServerList) -> None:
        written, base = read_entry(place.servers[was]), _legal_name(was)
        server = written if written.url else without_bridge(written)
        if re.match(r"https?://(localhost|127\.0\.0\.1):3000/mcp\b", server.url):
            raise Invalid(because="its URL is the one that the gateway will have")
        respeller = Respeller(self.variables, base, place.file, place.project, place.inputs)
        settings = _http(server, respeller) if server.url else _stdio(server, respeller, place)
        settings["timeout"] = server.timeout and f"{server.timeout:.10g}s"
        settings = {key: value for key, value in settings.items() if value}
        url = "https://example.com" if "${" in server.url else server.url
        UpstreamSettings(**{**settings, "url": url or None})
        if server.sign_in and "authorization" not in map(str.lower, server.headers):
            settings["connect"] = {"oauth": _oauth(server.sign_in, respeller)}
        found = Found(base, was, server.enabled and was not in place.disabled, settings)
        if any(replace(earlier, name=base) == found for earlier in self.servers.values()):
            return
        names = (base, *(f"{base}-{n}" for n in range(2, len(self.servers) + 2)))
        found.name = next(name for name in names if name not in self.servers)
        self.servers[found.name] = found
        if not found.enabled:
            self.notes.append(f"{was} is disabled there, so it is commented out")
        self.notes += [f"{was}: {note}" for note in _notes(server, settings, bridged=server is not written)]


def _notes(server: ServerEntry, settings: dict[str, Any], *, bridged: bool) -> list[str]:
    notes = []
    if unused := server.unused + re.findall(r"\$(\$\{\w+:[\w~./][^{}]*\})", str(settings)):
        notes.append(f"not carried over: {', '.join(unused)}")
    if f"${{{WORKSPACE}}}" in str(settings):
        notes.append(
            f"its file is for every project, so set {WORKSPACE} to the folder for ${{workspaceFolder}}"
        )
    elif "command" in settings and "cwd" not in settings and any(map(_is_relative, server.words)):
        notes.append("it has a relative path, and no project's folder to start in; give it a `cwd`")
    if bridged and not server.headers and "connect" not in settings:
        notes.append(BRIDGE_NOTE)
    if "client_id" in settings.get("connect", {}).get("oauth", ()):
        notes.append(
            "its OAuth client needs the redirect URI <public_url>/console/connect/<upstream>/callback"
        )
    return notes


def _is_relative(word: str) -> bool:
    return word == "." or word.startswith(("./", "../"))


def _http(server: ServerEntry, respeller: Respeller) -> dict[str, Any]:
    return {
        "url": respeller.value(server.url),
        "protocol": "sse" if server.is_sse else None,
        "headers": {
            key: respeller.value(value, key)
            for key, value in server.headers.items()
            if key.lower() not in OWN_HEADERS
        },
    }


def _oauth(sign_in: OAuthEntry, respeller: Respeller) -> dict[str, Any]:
    texts = {key: respeller.value(text, key) for key, text in sign_in.texts.items()}
    if "client_id" not in texts:
        texts.pop("client_secret", None)
    return texts | ({"scopes": sign_in.scopes} if sign_in.scopes else {})


def _stdio(server: ServerEntry, respeller: Respeller, place: ServerList) -> dict[str, Any]:
    command, *arguments = server.words
    # A program may take ${NAME} in its arguments from its own environment.
    own = [key for key, value in server.env.items() if "${" not in value or "mcp-remote" in str(arguments)]
    # A client starts a project's server in that project, and the gateway would start it beside its own file.
    cwd = respeller.plain(server.cwd or ("." if place.project and place.project.is_dir() else ""))
    folder = place.project or place.file.absolute().parent
    return {
        "command": respeller.value(command) if " " in command else respeller.plain(command),
        "args": respeller.arguments(command, arguments, own),
        "env": {key: f"${{{key}:-}}" for key in server.inherited}
        | {key: respeller.value(value, key, key) for key, value in server.env.items()},
        "cwd": cwd if not cwd or cwd.startswith(("$", "~")) else str(folder / cwd),
    }


def _legal_name(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name.rpartition("/")[2]).encode("ascii", "ignore").decode().lower()
    legal = re.sub(r"[^a-z0-9_]+|__+", "-", plain)[:MAX_NAME].strip("-_") or "server"
    return f"{legal}-server" if legal in (*RESERVED_NAMES, "memory") else legal
