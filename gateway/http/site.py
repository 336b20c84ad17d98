"""The HTTP application: every route, and the one middleware around them."""

from collections.abc import Awaitable, Callable, Sequence

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.api.routes import ID_PATTERN, ApiError, Route, json_response, read_body, store_unavailable
from gateway.auth.open_requests import Bearer
from gateway.frontend.endpoint import Endpoint
from gateway.http.authentication import Door
from gateway.http.origins import Origins
from gateway.http.throttle import Throttle
from gateway.settings.model import Settings
from gateway.store.contract import StoreError

log = structlog.get_logger()

# Orchestrators probe these by address, with no credential.
_PROBES = ("/health", "/ready")


def build_site(
    settings: Settings,
    endpoint: Endpoint,
    routes: Sequence[Route],
    others: Sequence[web.RouteDef],
    door: Door,
    throttle: Throttle,
    check_ready: Callable[[], Awaitable[None]],
) -> web.Application:
    origins = Origins(settings.server)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                origins.check(request)
            return origins.preflight(request) if request.method == "OPTIONS" else await handler(request)
        except (ApiError, StoreError, web.HTTPClientError) as error:
            refusal = _as_api_error(error)
            log.debug("response", path=request.path, status=refusal.status, error=str(refusal))
            return refusal.response()

    def protected(route: Route) -> web.RouteDef:
        async def handle(request: web.Request, bearer: Bearer) -> web.StreamResponse:
            caller, key = bearer.grant.principal, request.headers.get("Idempotency-Key")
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
        return web.route(route.method, path, door.before(handle, mcp=False))

    async def health(_request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def ready(_request: web.Request) -> web.Response:
        await check_ready()
        return json_response({"status": "ready"})

    site = web.Application(middlewares=[guard], client_max_size=settings.limits.request_bytes)
    site.on_response_prepare.append(origins.add_headers)
    for suffix in ("", "/", "/{upstream}", "/{upstream}/"):
        resource = site.router.add_resource(settings.server.path + suffix)
        resource.add_route("POST", door.before(endpoint.post, mcp=True))
        resource.add_route("GET", door.before(endpoint.get_or_delete, mcp=True))
        resource.add_route("DELETE", door.before(endpoint.get_or_delete, mcp=True))
    for path, probe in zip(_PROBES, (health, ready), strict=True):
        site.add_routes([web.get(path, probe), web.post(path, probe)])
    site.add_routes([*map(protected, routes), *others])
    return site


def _as_api_error(error: ApiError | StoreError | web.HTTPClientError) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, StoreError):
        return store_unavailable(error)
    allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    return ApiError(error.status, error.reason.lower().replace(" ", "_"), error.reason, allowed)
