"""A server on the official SDK that takes only oidc-provider's tokens, and tells each account who it is.

python -m tests.servers.protected_sdk ERA PORT ISSUER
"""

import logging
import sys

import httpx2
import mcp_types as types
import uvicorn
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.lowlevel import Server

from tests.servers.sdk.eras import http_app, refuse_legacy

ERA, PORT, ISSUER = sys.argv[1:]
URL = f"http://127.0.0.1:{PORT}/mcp"


class Introspection:
    http = httpx2.AsyncClient(auth=("gateway", "the-gateways-secret"), trust_env=False, timeout=30)

    async def verify_token(self, token):
        said = (await self.http.post(f"{ISSUER}/token/introspection", data={"token": token})).json()
        if not said["active"] or said.get("aud") != URL:
            return None
        facts = {"client_id": said["client_id"], "subject": said["sub"], "expires_at": said["exp"]}
        return AccessToken(token=token, scopes=said["scope"].split(), resource=URL, **facts)


def token_of(context):
    return context.request.user.access_token


async def list_tools(context, params):
    names = "whoami", f"notes_of_{token_of(context).subject}"
    return types.ListToolsResult(
        tools=[types.Tool(name=name, input_schema={"type": "object"}) for name in names]
    )


async def call_tool(context, params):
    token = token_of(context)
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=f"{token.subject} {token.expires_at}")]
    )


logging.disable(logging.WARNING)
server = Server("notes", version="1", on_list_tools=list_tools, on_call_tool=call_tool)
server.middleware.extend([refuse_legacy] * (ERA == "modern"))
auth = AuthSettings(
    issuer_url=ISSUER, resource_server_url=URL, required_scopes=["notes"], validate_token_resource=True
)
app = http_app(server, ERA, auth=auth, token_verifier=Introspection())
uvicorn.run(app, host="127.0.0.1", port=int(PORT), log_level="error", timeout_graceful_shutdown=1)
