"""The MCP endpoint: the checks that both eras share, and the hand-over to one of them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog
from aiohttp import web
from msgspec import Raw

from gateway.activity.events import Outcome
from gateway.auth.open_requests import OpenRequest
from gateway.base.errors import RequestError
from gateway.base.in_flight import NoRoom, Reservation
from gateway.base.lockstep import in_lockstep
from gateway.base.principal import Principal
from gateway.frontend.exchange import Exchange
from gateway.frontend.legacy.transport import LegacyFrontend
from gateway.frontend.modern import ModernFrontend
from gateway.http.authentication import Authentication
from gateway.http.bodies import json_response, read_body
from gateway.http.errors import HttpError
from gateway.http.throttle import Throttle
from gateway.pipeline.tool_calls import ToolCalls
from gateway.protocol import headers as names
from gateway.protocol import versions
from gateway.protocol.call import Call, Caller
from gateway.protocol.capabilities import NO_CAPABILITIES
from gateway.protocol.classify import Legacy, accepts, classify, mcp_headers, stated_version
from gateway.protocol.endpoint import MAIN_ENDPOINT, Endpoint
from gateway.protocol.errors import INVALID_REQUEST, PARSE_ERROR, Rejection, quoted
from gateway.protocol.fields import opened
from gateway.protocol.measure import holds_more_than, nests_deeper_than, punctuation
from gateway.protocol.messages import Message, Request, Response, parse, parse_one
from gateway.settings.model import Limits
from gateway.store.contract import StoreError

log = structlog.get_logger()

# A larger body is measured in steps of this size, and what is left of it then on a thread.
INLINE_BYTES = 256 * 1024
MAX_RECORDED_MEMBERS = 1000  # of a batch that is refused whole
_BOM = b"\xef\xbb\xbf"


class EndpointHandler:
    def __init__(
        self,
        limits: Limits,
        find_endpoint: Callable[[str], Endpoint | None],
        throttle: Throttle,
        modern: ModernFrontend,
        legacy: LegacyFrontend,
        tool_calls: ToolCalls,
    ) -> None:
        self._limits = limits
        self._find_endpoint = find_endpoint
        self._throttle = throttle
        self._post_modern = in_lockstep(modern.post, in_a_task=True)
        self._post_legacy = in_lockstep(legacy.post, and_after=True)
        self._legacy = legacy
        self._tool_calls = tool_calls
        self._measuring = asyncio.Lock()

    def routes(self, path: str, authentication: Authentication) -> list[web.RouteDef]:
        post = in_lockstep(self._post)
        handlers = {"POST": post, "GET": self._get_or_delete, "DELETE": self._get_or_delete}
        return [
            web.RouteDef(
                method,
                path + suffix,
                authentication.require_auth(handler, mcp=True),
                {"allow_head": False} if method == "GET" else {},
            )
            for suffix in ("", "/", "/{endpoint}", "/{endpoint}/")
            for method, handler in handlers.items()
        ]

    async def _post(self, http: web.Request, open_request: OpenRequest) -> web.StreamResponse:
        principal = open_request.access.principal
        with self._throttle.reservation(charged_to := principal.charged_to) as reservation:
            data = (await read_body(http, reservation)).removeprefix(_BOM)
            values = self._limits.json_values
            outline = data if len(data) <= INLINE_BYTES else await self._punctuation_of(data)
            if len(outline) > values and await _measure(holds_more_than, outline, values):
                message = f"The request holds more than {values} JSON values (limits.json_values)"
                raise HttpError(413, "request_too_large", message)
            log.debug("request", principal=principal.id, path=http.path, message=data)
            try:
                self._throttle.enter(charged_to)
                try:
                    exchange = self._exchange(http, open_request, reservation, len(data))
                    return await self._dispatch(exchange, data, outline)
                finally:
                    self._throttle.leave(charged_to)
            except (Rejection, RequestError, StoreError) as error:
                body = await self._record(http, principal, data, error)
                if isinstance(error, Rejection):
                    return _rejected(error, body)
                raise

    async def _punctuation_of(self, data: bytes) -> bytes:
        """Not on a thread, which would keep the interpreter's lock from the event loop far longer."""
        pieces = []
        async with self._measuring:
            for piece in punctuation(data, INLINE_BYTES):
                pieces.append(piece)
                await asyncio.sleep(0)
        return b"".join(pieces)

    async def _get_or_delete(self, http: web.Request, open_request: OpenRequest) -> web.StreamResponse:
        principal, open_request.is_stream = open_request.access.principal, True
        exchange = self._exchange(http, open_request, self._throttle.reservation(principal.charged_to), 0)
        log.debug("request", principal=principal.id, path=http.path, method=http.method)
        self._throttle.enter(principal.charged_to)
        try:
            version = stated_version(mcp_headers(http.headers.items()))
            if version == versions.MODERN:
                message = f"Revision {version} has no sessions and no GET stream; use POST"
                raise HttpError(405, "method_not_allowed", message, {"Allow": "POST"})
            if http.method == "DELETE":
                return await self._legacy.delete(exchange)
            if not exchange.accepts.stream:
                raise HttpError(406, "not_acceptable", "Accept must admit text/event-stream")
            with exchange.reservation:
                return await self._legacy.get(exchange)
        except Rejection as rejection:
            return _rejected(rejection, [])
        finally:
            self._throttle.leave(principal.charged_to)

    def _exchange(
        self, http: web.Request, open_request: OpenRequest, reservation: Reservation, size: int
    ) -> Exchange:
        name = http.match_info.get("endpoint")
        if (endpoint := MAIN_ENDPOINT if name is None else self._find_endpoint(name)) is None:
            raise HttpError(
                404, "unknown_upstream", f"There is no upstream or toolset named {quoted(name or '')}"
            )
        accepted = accepts(http.headers.get("Accept", ""))
        return Exchange(
            http, open_request.access.principal, open_request, endpoint, accepted, reservation, size
        )

    async def _dispatch(self, exchange: Exchange, data: bytes, outline: bytes) -> web.StreamResponse:
        media_type = exchange.http.headers.get("Content-Type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HttpError(415, "unsupported_media_type", "The Content-Type must be application/json")
        if not exchange.accepts.json and not exchange.accepts.stream:
            raise HttpError(406, "not_acceptable", "Accept must admit application/json or text/event-stream")
        body, depth, batch = _parse(data), self._limits.json_depth, self._limits.batch
        if await _measure(nests_deeper_than, outline, depth):
            raise Rejection(
                INVALID_REQUEST, f"The JSON is nested deeper than {depth} levels (limits.json_depth)"
            )
        if isinstance(body, list):
            if not 0 < len(body) <= batch:
                raise Rejection(INVALID_REQUEST, f"A batch holds 1 to {batch} messages (limits.batch)")
            self._throttle.spend(exchange.principal.charged_to, len(body) - 1)
        route = classify(mcp_headers(exchange.http.headers.items()), body)
        if route is None:
            return web.Response(status=202)
        if isinstance(route, Legacy):
            return await self._post_legacy(exchange, route.version, body)
        exchange.open_request.is_stream = route.request.method == "subscriptions/listen"
        # One request at a time may go beyond the limit on bytes. A stream would keep that place for ever.
        if exchange.open_request.is_stream and exchange.reservation.is_beyond:
            raise NoRoom
        return await self._post_modern(exchange, route)

    async def _record(
        self,
        http: web.Request,
        principal: Principal,
        data: bytes,
        error: Rejection | RequestError | StoreError,
    ) -> Message | list[Raw]:
        """A `tools/call` gets its event even when it is refused here. Returns what is readable of it."""
        body: Message | list[Raw] = []
        with suppress(Rejection):
            body = _parse(data)
        messages: list[Message] = [] if isinstance(body, list) else [body]
        for member in body[:MAX_RECORDED_MEMBERS] if isinstance(body, list) else ():
            with suppress(Rejection):
                messages.append(parse_one(member))
        version = http.headers.get(names.VERSION, "")
        caller = Caller(
            principal,
            version if version in versions.SUPPORTED else versions.UNSTATED,
            NO_CAPABILITIES,
            endpoint=self._find_endpoint(http.match_info.get("endpoint", "")) or MAIN_ENDPOINT,
        )
        calls = [
            Call(
                caller,
                message.method,
                message.params,
                opened(message.params.get("_meta")),
                size=len(data),
            )
            for message in messages
            if isinstance(message, Request) and message.method == "tools/call"
        ]
        await self._tool_calls.turned_away(calls, _outcome(error), error)
        return body


async def _measure(exceeds: Callable[[bytes, int], bool], data: bytes, limit: int) -> bool:
    return await asyncio.to_thread(exceeds, data, limit) if len(data) > INLINE_BYTES else exceeds(data, limit)


def _parse(data: bytes) -> Message | list[Raw]:
    try:
        if not data.isascii():  # payloads pass undecoded, so nothing else would notice
            data.decode()
    except UnicodeDecodeError as error:
        raise Rejection(PARSE_ERROR, f"The body is not valid UTF-8 (byte {error.start})") from None
    return parse(data)


def _outcome(error: Rejection | RequestError | StoreError) -> Outcome:
    if isinstance(error, StoreError):
        return "upstream_error"
    return "rate_limited" if error.code == "rate_limited" else "invalid"


def _rejected(rejection: Rejection, body: Message | list[Raw]) -> web.Response:
    log.debug("response", status=rejection.status, error=rejection.message)
    return json_response(
        Response.failure(body.id if isinstance(body, Request) else None, rejection), rejection.status
    )
