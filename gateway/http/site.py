"""The HTTP application: every route, and the one middleware around them."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.api.routes import Route
from gateway.auth.open_requests import OpenRequest
from gateway.base.clock import Clock
from gateway.base.errors import RequestError
from gateway.base.in_flight import NoRoom, Reservation
from gateway.base.principal import Principal
from gateway.http.authentication import Authentication
from gateway.http.bodies import STREAM, ArrivingBodies, json_response, read_body
from gateway.http.errors import as_http_error
from gateway.http.origins import Origins
from gateway.http.reply import Reply
from gateway.http.throttle import Throttle
from gateway.protocol.classify import Accepts
from gateway.protocol.fields import encode
from gateway.settings.model import Settings
from gateway.store.contract import StoreError

log = structlog.get_logger()

# Orchestrators probe these by address, with no credential.
_PROBES = ("/health", "/ready")
_JSON_ONLY = Accepts(json=True, stream=False, names_stream=False)
_HEADERS = {"Content-Type": "application/json", "Cache-Control": "no-store"}


def build_site(
    settings: Settings,
    routes: Sequence[Route],
    others: Sequence[web.RouteDef],
    authentication: Authentication,
    throttle: Throttle,
    arriving: ArrivingBodies,
    check_ready: Callable[[], Awaitable[None]],
    clock: Clock,
) -> web.Application:
    origins = Origins(settings.server)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        arriving.note(request)
        try:
            if request.path not in _PROBES:
                origins.check(request)
            return origins.preflight(request) if request.method == "OPTIONS" else await handler(request)
        except (RequestError, StoreError, NoRoom, web.HTTPClientError) as error:
            if STREAM in request:  # its status has been sent, so it can only end
                return request[STREAM]
            refusal = as_http_error(error)
            log.debug("response", path=request.path, status=refusal.status, error=str(refusal))
            body = {"error": {"code": refusal.code, "message": str(refusal)}}
            return json_response(body, refusal.status, refusal.headers)

    def protected(route: Route) -> web.RouteDef:
        async def handle(request: web.Request, open_request: OpenRequest) -> web.StreamResponse:
            caller = open_request.access.principal
            throttle.enter(caller.charged_to)
            try:
                async with throttle.listing(caller.charged_to) if "query" in route.types else nullcontext():
                    with throttle.reservation(caller.charged_to) as reservation:
                        return await answer(request, caller, reservation)
            finally:
                throttle.leave(caller.charged_to)

        async def answer(
            request: web.Request, caller: Principal, reservation: Reservation
        ) -> web.StreamResponse:
            body = await read_body(request, reservation) if "body" in route.types else b""
            key = request.headers.get("Idempotency-Key")
            value = await route.call(caller, request.match_info.get("id"), request.query, body, key)
            if value is None:
                return web.Response(status=204)
            with Reply(request, _JSON_ONLY, reservation, clock) as reply:
                return await reply.finish_with(lambda: encode(value), route.status, _HEADERS)

        path = route.path.replace("{id}", f"{{id:{route.id_pattern}}}")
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
