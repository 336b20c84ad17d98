"""Commands that only carry stdio to a URL. The gateway goes to that URL itself."""

import argparse
import re
from pathlib import PureWindowsPath

from msgspec.structs import replace

from gateway.cli.mcp_clients.entries import ServerEntry
from gateway.cli.mcp_clients.sign_ins import OAuthEntry

_BRIDGES = ("mcp-remote", "mcp-proxy", "supergateway")
_LAUNCHING = ("cmd", "c", "npx", "bunx", "npm", "pnpm", "pnpx", "yarn", "dlx", "exec", "uvx", "pipx", "run")
_SIGN_IN_FLAGS = ("--static-oauth-client", "--auth-timeout", "--authorize-param", "--resource")
_URL = re.compile(r"(?i)https?://")


def without_bridge(server: ServerEntry) -> ServerEntry:
    for number, word in enumerate(server.words):
        program = PureWindowsPath(re.split(r"(?<=\w)(?:@|==)", word)[0]).stem.lower()
        if program in _BRIDGES and server.words[number - 1] not in ("-p", "--package", "--from"):
            return _direct(server, program, server.words[number + 1 :]) or server
        if program not in (*_LAUNCHING, *_BRIDGES) and not word.startswith("-"):
            break
    return server


def _direct(server: ServerEntry, bridge: str, arguments: list[str]) -> ServerEntry | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--header", action="append", default=[])
    parser.add_argument("--headers", "-H", action="append", nargs=2, default=[])
    for flag in ("--transport", "--sse", "--streamableHttp", "--oauth2Bearer"):
        parser.add_argument(flag, default="")
    for flag in ("--allow-http", "--no-oauth", "--debug", "--silent"):
        parser.add_argument(flag, action="store_true")
    try:
        given, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return None
    url = given.sse or given.streamableHttp or (rest[0] if rest and bridge != "supergateway" else "")
    if not _URL.match(url) and not (bridge == "mcp-remote" and url.startswith("${")):
        return None  # it serves a command, or runs the other way
    env, used = server.env, {"API_ACCESS_TOKEN"}

    def expanded(match: re.Match[str]) -> str:
        used.add(match[1])
        return env.get(match[1], match[0])

    pairs = [*(text.partition(":")[::2] for text in given.header), *given.headers]
    headers = {name.strip(): re.sub(r"\$\{(\w+)\}", expanded, value.strip()) for name, value in pairs}
    if token := given.oauth2Bearer or (bridge == "mcp-proxy" and env.get("API_ACCESS_TOKEN")):
        headers["Authorization"] = f"Bearer {token}"
    unused = [word.partition("=")[0] for word in rest if word.startswith("--")]
    return replace(
        server,
        sign_in=OAuthEntry() if any(flag.startswith(_SIGN_IN_FLAGS) for flag in unused) else None,
        url=re.sub(r"\$\{(\w+)\}", expanded, url),
        is_sse=bool(given.sse) or given.transport in ("sse", "sse-only"),
        headers=headers,
        unused=[*server.unused, *unused, *(name for name in env if name not in used)],
    )
