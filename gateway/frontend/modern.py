"""Serves a stateless request. It is already a call, so there is little to do but answer."""

from aiohttp import web
from msgspec import Raw

from gateway.base.clock import Clock
from gateway.frontend.exchange import Exchange
from gateway.frontend.subscriptions import Subscriptions
from gateway.http.reply import Reply
from gateway.pipeline.router import Router
from gateway.protocol import versions
from gateway.protocol.call import Call, Caller, Result, is_as_severe
from gateway.protocol.classify import Modern
from gateway.protocol.errors import INVALID_REQUEST, MODERN_STATUS, Rejection, RpcError
from gateway.protocol.fields import fields_of, raw, with_meta, without
from gateway.protocol.messages import Notification, Response

_LEGACY_ONLY = ("notifications/elicitation/complete", "notifications/cancelled")


class ModernFrontend:
    def __init__(self, router: Router, subscriptions: Subscriptions, server_info: Raw, clock: Clock) -> None:
        self._router = router
        self._subscriptions = subscriptions
        self._server_info = server_info
        self._clock = clock

    async def post(self, exchange: Exchange, route: Modern) -> web.StreamResponse:
        """A client that hangs up cancels this coroutine, and with it the call."""
        request = route.request
        caller = Caller(
            exchange.principal,
            versions.MODERN,
            route.capabilities,
            exchange.endpoint,
            None,
            route.info,
            route.log_level,
        )
        if request.method == "subscriptions/listen" and not exchange.accepts.stream:
            raise Rejection(INVALID_REQUEST, "To listen, Accept must admit text/event-stream", status=406)

        def notify(notification: Notification) -> None:
            if _is_wanted(notification, route.log_level):
                reply.send(notification)

        params = without(request.params, "_meta")
        call = Call(
            caller,
            request.method,
            params,
            route.meta,
            notify,
            None,
            route.mirrored,
            exchange.size,
            None,
            exchange.reservation,
        )
        with Reply(exchange.http, exchange.accepts, exchange.reservation, self._clock) as reply:
            try:
                if request.method == "server/discover":
                    result = await self._discover(caller)
                elif request.method == "subscriptions/listen":
                    result = await self._subscriptions.listen(call, request.id)
                else:
                    result = await self._router.handle(call)
            except RpcError as error:
                return await reply.finish(
                    Response.failure(request.id, error), status=MODERN_STATUS.get(error.code, 200)
                )
            fields = with_meta(result.fields, versions.SERVER_INFO_KEY, self._server_info)
            fields["resultType"] = raw(result.kind)
            return await reply.finish(Response(request.id, fields))

    async def _discover(self, caller: Caller) -> Result:
        offer = await self._router.offer(caller)
        described = fields_of(
            supportedVersions=versions.SUPPORTED,
            capabilities=offer.capabilities("modern"),
            instructions=offer.instructions or None,
        )
        return Result(described | offer.hints.as_fields())


def _is_wanted(notification: Notification, log_level: str | None) -> bool:
    if notification.method == "notifications/message":  # only for a request that asks for them
        return log_level is not None and is_as_severe(notification, log_level)
    return notification.method not in _LEGACY_ONLY
