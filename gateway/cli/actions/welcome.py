"""What `mcp-gateway serve` prints once it is up. It is not logged, since it may hold keys."""

import json
import shlex

from gateway.auth.keys import FIRST_AGENT, FIRST_USER
from gateway.protocol.versions import NEWEST_LEGACY
from gateway.server.serving import Running
from gateway.settings.model import Settings


def welcome(settings: Settings, running: Running) -> str:
    url, keys = running.url + settings.server.path, running.first_keys
    lines = [f"MCP Gateway is listening at {url}", f"The console is at {running.url}/console", ""]
    if keys:
        lines += [
            "These keys are shown only once:",
            f"  user key   {keys.user}  ({FIRST_USER.id}, an admin and approver)",
            f"  agent key  {keys.agent}  ({FIRST_AGENT.id}, owned by {FIRST_USER.id})",
        ]
    elif settings.auth.tokens or settings.auth.jwt:
        lines += ["Set KEY to a token, or to a key."]
    else:
        lines += ["Set KEY to a key from the first start. If those are lost: mcp-gateway keys create --help"]
    if settings.auth.oauth.enabled:
        lines += [
            "",
            f"A client needs only that first URL. To sign in here: mcp-gateway login --url {running.url}",
        ]
    body = json.dumps({"jsonrpc": "2.0", "id": 1, **_sample_request(settings)}, separators=(",", ":"))
    lines += [
        "",
        "Try it:",
        f'  curl {shlex.quote(url)} -H "Authorization: Bearer {keys.agent if keys else "$KEY"}" \\',
        f"    -H 'Content-Type: application/json' -d {shlex.quote(body)}",
        "",
    ]
    return "\n".join(lines)


def _sample_request(settings: Settings) -> dict[str, object]:
    if settings.sessions.require:
        client = {"capabilities": {}, "clientInfo": {"name": "curl", "version": "1"}}
        return {"method": "initialize", "params": {"protocolVersion": NEWEST_LEGACY, **client}}
    for name, upstream in settings.upstreams.items():
        if upstream.args[-2:] == ("demo", "shop") and upstream.prefix is None:
            return {"method": "tools/call", "params": {"name": f"{name}__list_products", "arguments": {}}}
    return {"method": "tools/list"}
