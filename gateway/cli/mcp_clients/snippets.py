"""What each client needs in its own configuration to reach the gateway. None holds a key."""

import json
from enum import StrEnum
from typing import Any, NamedTuple

# Not MCP_GATEWAY_KEY: that is the approver's own, and an agent must never be given it.
VARIABLE = "MCP_GATEWAY_AGENT_KEY"


class ClientName(StrEnum):
    CLAUDE_DESKTOP = "claude-desktop"
    CLAUDE_CODE = "claude-code"
    CURSOR = "cursor"
    VSCODE = "vscode"
    CODEX = "codex"


class Snippet(NamedTuple):
    file: str
    text: str
    then: str = f"Set {VARIABLE} to an agent key where you start the client."


def snippet_for(client: ClientName, name: str, url: str) -> Snippet:
    def remote(key: str, **more: str) -> dict[str, Any]:
        return {name: {**more, "url": url, "headers": {"Authorization": f"Bearer ${{{key}}}"}}}

    def text(**document: Any) -> str:
        return json.dumps(document, indent=2)

    match client:
        case ClientName.CLAUDE_CODE:
            return Snippet(".mcp.json, in your project", text(mcpServers=remote(VARIABLE, type="http")))
        case ClientName.CURSOR:
            return Snippet("~/.cursor/mcp.json", text(mcpServers=remote(f"env:{VARIABLE}")))
        case ClientName.VSCODE:
            asked = {"type": "promptString", "id": "agent-key", "description": "Agent key", "password": True}
            content = text(inputs=[asked], servers=remote("input:agent-key", type="http"))
            return Snippet(".vscode/mcp.json", content, "VS Code asks for an agent key when it connects.")
        case ClientName.CODEX:
            lines = (
                f"[mcp_servers.{name}]",
                f"url = {json.dumps(url)}",
                f'bearer_token_env_var = "{VARIABLE}"',
            )
            return Snippet("~/.codex/config.toml", "\n".join(lines))
        case ClientName.CLAUDE_DESKTOP:  # its file takes only commands, and splits an argument at a space
            arguments = ["-y", "mcp-remote", url, "--header", "Authorization:${AUTHORIZATION}"]
            arguments += ["--allow-http"] * url.startswith("http:")
            bridge = {"command": "npx", "args": arguments, "env": {"AUTHORIZATION": "Bearer AGENT_KEY"}}
            then = "Replace AGENT_KEY with an agent key. The mcp-remote bridge needs Node."
            return Snippet("claude_desktop_config.json", text(mcpServers={name: bridge}), then)
