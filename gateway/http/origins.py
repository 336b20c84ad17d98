"""Keeps web pages from using a visitor's browser to reach the gateway, and lets chosen ones do so."""

import re
from functools import lru_cache

from aiohttp import web
from yarl import URL

from gateway.http.errors import HttpError
from gateway.settings.model import Server
from gateway.settings.section import is_loopback

METHODS = "GET, POST, PUT, DELETE, OPTIONS"
ALLOWED_HEADERS = (
    "Content-Type, Authorization, x-api-key, mcp-session-id, MCP-Protocol-Version, Last-Event-ID, "
    "Mcp-Method, Mcp-Name, Idempotency-Key"
)
EXPOSED_HEADERS = "Content-Type, mcp-session-id, WWW-Authenticate, Retry-After"
_PARAM_HEADER = re.compile(r"mcp-param-[!#$%&'*+.^_`|~0-9a-z-]+", re.IGNORECASE)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?", re.IGNORECASE)


@lru_cache(maxsize=256)
def _host_of(origin: str) -> tuple[str, bool]:
    match = _ORIGIN.fullmatch(origin)
    return (match[1].strip("[]").lower(), is_loopback(match[1])) if match else ("", False)


class Origins:
    def __init__(self, settings: Server) -> None:
        public = [settings.public_url] if settings.public_url else []
        listed = [*settings.cors.allow_origins, *public]
        self._any = "*" in listed
        self._allowed = {str(URL(origin).origin()) for origin in listed if origin != "*"}
        self._public_hosts = {URL(url).raw_host for url in public}
        self._loopback_only = is_loopback(settings.host)

    def check(self, request: web.Request) -> None:
        origin = request.headers.get("Origin")
        if origin is not None and not self._allows(origin):
            raise HttpError(
                403,
                "forbidden_origin",
                "This Origin is neither server.public_url's nor in server.cors.allow_origins",
            )
        if self._loopback_only:  # a page can point its own name at 127.0.0.1, but the Host still shows it
            host, loopback = _host_of(f"http://{request.headers.get('Host', 'localhost')}")
            if not loopback and host not in self._public_hosts:
                raise HttpError(
                    403, "forbidden_host", "This Host is neither loopback nor server.public_url's"
                )

    def preflight(self, request: web.Request) -> web.Response:
        # CORS has no wildcard for part of a name, so the Mcp-Param-* headers asked for are echoed.
        asked = request.headers.get("Access-Control-Request-Headers", "").replace(" ", "").split(",")
        headers = {
            "Access-Control-Allow-Methods": METHODS,
            "Access-Control-Allow-Headers": ", ".join(
                [ALLOWED_HEADERS, *filter(_PARAM_HEADER.fullmatch, asked)]
            ),
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        if origin is not None and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = "*" if self._any else origin
            response.headers["Access-Control-Expose-Headers"] = EXPOSED_HEADERS
            response.headers.add("Vary", "Origin")

    def _allows(self, origin: str) -> bool:
        return self._any or origin.lower() in self._allowed or _host_of(origin)[1]
