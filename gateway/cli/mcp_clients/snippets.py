"""What each client needs in its own configuration to reach the gateway. None holds a key."""

import json
from enum import StrEnum
from typing import Any, NamedTuple

# Not MCP_GATEWAY_KEY: that is the approver's own, and an agent must never be given it.
VARIABLE = "MCP_GATEWAY_AGENT_KEY"
# Longer than an upstream's usual `timeout` together with `approvals.hold`. A client that gives up first tells
# its model that the call failed, while the call goes on.
TIMEOUT_SECONDS = 360

_OPENAI_AGENTS = """\
import os

from agents.mcp import MCPServerStreamableHttp

server = MCPServerStreamableHttp(
    name={name},
    params={{
        "url": {url},
        "headers": {{"Authorization": "Bearer " + os.environ["{variable}"]}},
        "timeout": 30,
        "sse_read_timeout": {timeout},
    }},
    client_session_timeout_seconds={timeout},  # it would give up after 5
    max_retry_attempts=0,  # a retry may run a tool twice
)
# async with server:
#     agent = Agent(name="assistant", mcp_servers=[server])"""

_LANGCHAIN = """\
import os

from langchain_mcp_adapters.client import MultiServerMCPClient

client = MultiServerMCPClient({{
    {name}: {{
        "transport": "streamable_http",
        "url": {url},
        "headers": {{"Authorization": "Bearer " + os.environ["{variable}"]}},
        "timeout": 30,
        "sse_read_timeout": {timeout},
    }},
}})
# tools = await client.get_tools()"""


class ClientName(StrEnum):
    CLAUDE_DESKTOP = "claude-desktop"
    CLAUDE_CODE = "claude-code"
    CURSOR = "cursor"
    VSCODE = "vscode"
    CODEX = "codex"
    GEMINI = "gemini"
    OPENAI_AGENTS = "openai-agents"
    LANGCHAIN = "langchain"


_BROWSER = "It opens your browser when it connects. Sign in there, and press Allow."
_HEADLESS = f"Code cannot open a browser, so set {VARIABLE} to a personal key, from My access in the console."
_SIGN_IN = {
    ClientName.CLAUDE_DESKTOP: f"{_BROWSER} The mcp-remote bridge needs Node.",
    ClientName.CLAUDE_CODE: "Then type /mcp in Claude Code, choose {name}, sign in, and press Allow.",
    ClientName.CURSOR: "Then press Connect beside it in Cursor's MCP settings, sign in, and press Allow.",
    ClientName.VSCODE: _BROWSER,
    ClientName.CODEX: "Then run `codex mcp login {name}`, sign in, and press Allow.",
    ClientName.GEMINI: "Then type `/mcp auth {name}` in Gemini CLI, sign in, and press Allow.",
    ClientName.OPENAI_AGENTS: _HEADLESS,
    ClientName.LANGCHAIN: _HEADLESS,
}


class Snippet(NamedTuple):
    file: str
    text: str
    then: str = f"Set {VARIABLE} to an agent key where you start the client."


def snippet_for(client: ClientName, name: str, url: str, *, oauth: bool = False) -> Snippet:
    snippet = _snippet(client, name, url, oauth)
    return snippet._replace(then=_SIGN_IN[client].format(name=name)) if oauth else snippet


def _snippet(client: ClientName, name: str, url: str, oauth: bool) -> Snippet:
    def remote(key: str, **more: str) -> dict[str, Any]:
        headers = {} if oauth else {"headers": {"Authorization": f"Bearer ${{{key}}}"}}
        return {name: {**more, "url": url, **headers}}

    def text(**document: Any) -> str:
        return json.dumps(document, indent=2)

    match client:
        case ClientName.CLAUDE_CODE:
            return Snippet(".mcp.json, in your project", text(mcpServers=remote(VARIABLE, type="http")))
        case ClientName.CURSOR:
            return Snippet("~/.cursor/mcp.json", text(mcpServers=remote(f"env:{VARIABLE}")))
        case ClientName.VSCODE:
            asked = {"type": "promptString", "id": "agent-key", "description": "Agent key", "password": True}
            content = text(
                **({} if oauth else {"inputs": [asked]}), servers=remote("input:agent-key", type="http")
            )
            return Snippet(".vscode/mcp.json", content, "VS Code asks for an agent key when it connects.")
        case ClientName.CODEX:
            lines = (
                f"[mcp_servers.{name}]",
                f"url = {json.dumps(url)}",
                f'bearer_token_env_var = "{VARIABLE}"',
            )
            return Snippet("~/.codex/config.toml", "\n".join(lines[:2] if oauth else lines))
        case ClientName.GEMINI:
            return Snippet("~/.gemini/settings.json", text(mcpServers=remote(VARIABLE, type="http")))
        case ClientName.OPENAI_AGENTS | ClientName.LANGCHAIN:
            template = _LANGCHAIN if client == ClientName.LANGCHAIN else _OPENAI_AGENTS
            values = {"name": json.dumps(name), "url": json.dumps(url), "timeout": TIMEOUT_SECONDS}
            return Snippet("your agent's Python code", template.format(variable=VARIABLE, **values))
        case ClientName.CLAUDE_DESKTOP:  # its file takes only commands, and splits an argument at a space
            arguments = ["-y", "mcp-remote", url]
            arguments += [] if oauth else ["--header", "Authorization:${AUTHORIZATION}"]
            arguments += ["--allow-http"] * url.startswith("http:")
            bridge: dict[str, Any] = {"command": "npx", "args": arguments}
            bridge |= {} if oauth else {"env": {"AUTHORIZATION": "Bearer AGENT_KEY"}}
            then = "Replace AGENT_KEY with an agent key. The mcp-remote bridge needs Node."
            return Snippet("claude_desktop_config.json", text(mcpServers={name: bridge}), then)
