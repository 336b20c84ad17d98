"""The HTTP application: every route, and the one middleware around them."""

from collections.abc import Awaitable, Callable, Sequence

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.api.routes import ID_PATTERN, Route
from gateway.auth.open_requests import OpenRequest
from gateway.base.errors import RequestError
from gateway.http.authentication import Authentication
from gateway.http.bodies import json_response, read_body
from gateway.http.errors import as_http_error
from gateway.http.origins import Origins
from gateway.http.throttle import Throttle
from gateway.settings.model import Settings
from gateway.store.contract import StoreError

log = structlog.get_logger()

# Orchestrators probe these by address, with no credential.
_PROBES = ("/health", "/ready")


def build_site(
    settings: Settings,
    routes: Sequence[Route],
    others: Sequence[web.RouteDef],
    authentication: Authentication,
    throttle: Throttle,
    check_ready: Callable[[], Awaitable[None]],
) -> web.Application:
    origins = Origins(settings.server)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                origins.check(request)
            return origins.preflight(request) if request.method == "OPTIONS" else await handler(request)
        except (RequestError, StoreError, web.HTTPClientError) as error:
            refusal = as_http_error(error)
            log.debug("response", path=request.path, status=refusal.status, error=str(refusal))
            body = {"error": {"code": refusal.code, "message": str(refusal)}}
            return json_response(body, refusal.status, refusal.headers)

    def protected(route: Route) -> web.RouteDef:
        async def handle(request: web.Request, open_request: OpenRequest) -> web.StreamResponse:
            caller, key = open_request.grant.principal, request.headers.get("Idempotency-Key")
            throttle.enter(caller.id)
            try:
                body = await read_body(request) if "body" in route.types else b""
                value = await route.call(caller, request.match_info.get("id"), request.query, body, key)
            finally:
                throttle.leave(caller.id)
            if value is None:
                return web.Response(status=204)
            return json_response(value, route.status, {"Cache-Control": "no-store"})

        path = route.path.replace("{id}", f"{{id:{ID_PATTERN}}}")
        return web.route(route.method, path, authentication.require_auth(handle))

    async def health(_request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def ready(_request: web.Request) -> web.Response:
        await check_ready()
        return json_response({"status": "ready"})

    site = web.Application(middlewares=[middleware], client_max_size=settings.limits.request_bytes)
    site.on_response_prepare.append(origins.add_headers)
    for path, probe in zip(_PROBES, (health, ready), strict=True):
        site.add_routes([web.get(path, probe), web.post(path, probe)])
    site.add_routes([*map(protected, routes), *others])
    return site
