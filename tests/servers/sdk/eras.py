"""The SDK serves both eras. These leave a server only one."""

from mcp.shared.exceptions import MCPError
from starlette.responses import JSONResponse


async def refuse_legacy(context, call_next):
    if context.protocol_version < "2026":
        raise MCPError(
            code=-32022, message="Modern only", data={"supported": ["2026-07-28"], "requested": ""}
        )
    return await call_next(context)


def http_app(server, era, **options):
    app = server.streamable_http_app(**options)

    async def guarded(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        is_let_in = b"authorization" in headers or "auth" not in options
        if era == "legacy" and is_let_in and headers.get(b"mcp-protocol-version", b"") >= b"2026":
            error = {
                "jsonrpc": "2.0",
                "id": None,
                "error": {"code": -32600, "message": "Unsupported version"},
            }
            return await JSONResponse(error, 400)(scope, receive, send)
        return await app(scope, receive, send)

    return guarded
