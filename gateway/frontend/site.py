"""The HTTP application: every route, and the one middleware around them."""

from collections.abc import Awaitable, Callable, Sequence

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.api import ApiError, Route, json_response
from gateway.auth.authenticator import Authenticator
from gateway.frontend.endpoint import Endpoint
from gateway.frontend.origins import Origins
from gateway.frontend.throttle import Throttle
from gateway.settings.model import Settings
from gateway.store.contract import StoreError

log = structlog.get_logger()

# Orchestrators probe these by address, with no credential.
_PROBES = ("/health", "/ready")


def build_site(
    settings: Settings,
    endpoint: Endpoint,
    routes: Sequence[Route],
    authenticator: Authenticator,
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

    def protected(route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            principal = await authenticator.authenticate(request.headers, allow_anonymous=False)
            throttle.enter(principal.id)
            try:
                if route.admin_only and not principal.is_admin:
                    raise ApiError(403, "forbidden", "This needs the admin role")
                response = await route.handler(request, principal)
            finally:
                throttle.leave(principal.id)
            response.headers["Cache-Control"] = "no-store"
            return response

        return handle

    async def health(_request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def ready(_request: web.Request) -> web.Response:
        await check_ready()
        return json_response({"status": "ready"})

    site = web.Application(middlewares=[guard], client_max_size=settings.limits.request_bytes)
    site.on_response_prepare.append(origins.add_headers)
    for suffix in ("", "/", "/{upstream}", "/{upstream}/"):
        resource = site.router.add_resource(settings.server.path + suffix)
        resource.add_route("POST", endpoint.post)
        resource.add_route("GET", endpoint.get_or_delete)
        resource.add_route("DELETE", endpoint.get_or_delete)
    for path, probe in zip(_PROBES, (health, ready), strict=True):
        site.add_routes([web.get(path, probe), web.post(path, probe)])
    site.add_routes(web.route(route.method, route.path, protected(route)) for route in routes)
    return site


def _as_api_error(error: ApiError | StoreError | web.HTTPClientError) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, StoreError):
        log.warning("the store is unavailable", reason=str(error))
        return ApiError(503, "store_unavailable", "The gateway's store is unavailable", {"Retry-After": "1"})
    allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    return ApiError(error.status, error.reason.lower().replace(" ", "_"), error.reason, allowed)
