"""The adapter for a stateless server. A modern caller's request passes almost untouched."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol import headers as names
from gateway.protocol import versions
from gateway.protocol.call import GATEWAY, Call, Notify, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import (
    INVALID_PARAMS,
    MISSING_CAPABILITY,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
    PeerError,
    RpcError,
    quoted,
)
from gateway.protocol.fields import Fields, fields_of, opened, raw, read, with_meta, without
from gateway.protocol.messages import Notification, Request, RequestId, Response
from gateway.protocol.tools import ToolTraits
from gateway.upstream.adapters.backoff import backoff
from gateway.upstream.adapters.connection import SEND_SECONDS, STABLE_SECONDS, Connection
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.adapters.polling import await_task
from gateway.upstream.errors import Declined, OutcomeUnknown, Unavailable, UpstreamError
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.transports.contract import Transport, request_ids

_VERSION = raw(versions.MODERN)
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


async def request_of_our_own(transport: Transport, method: str, gateway_info: Raw) -> Response:
    meta = {
        versions.VERSION_KEY: _VERSION,
        versions.CAPABILITIES_KEY: {},
        versions.CLIENT_INFO_KEY: gateway_info,
    }
    request = Request(next(request_ids), method, fields_of(_meta=meta))
    return await transport.request(request, {names.VERSION: versions.MODERN, names.METHOD: method})


async def discover(transport: Transport, gateway_info: Raw) -> Offer:
    """Raises Declined if the server answers, but not as one that speaks our modern revision."""
    response = await request_of_our_own(transport, "server/discover", gateway_info)
    error = response.error
    if error and error.code == UNSUPPORTED_VERSION and versions.MODERN in error.supported_versions:
        # It is to be tried again with a version from that list (2026-07-28 versioning).
        response = await request_of_our_own(transport, "server/discover", gateway_info)
    if response.error is not None:
        raise Declined(f"refused server/discover: {quoted(response.error.message)}")
    result = response.unwrap()
    if versions.MODERN not in (read(result.get("supportedVersions"), list[str]) or ()):
        raise Declined(f"does not support revision {versions.MODERN}")
    return Offer.of(result, "modern")


class ModernConnection(Connection):
    def __init__(self, key: SessionKey, context: ConnectionContext) -> None:
        super().__init__(key, context)
        self._subscriptions: dict[str, tuple[asyncio.Task[None], asyncio.Future[None]]] = {}

    @property
    def _harmless_method(self) -> str:
        return "server/discover"

    async def _handshake(self, transport: Transport) -> Offer:
        return await discover(transport, self._context.gateway_info)

    async def check(self) -> None:
        self.offer = await self._handshake(await self.open())

    async def _serve(self, transport: Transport, call: Call, tool: ToolTraits | None) -> Result:
        if call.caller.era == "legacy" and "task" in call.params:
            call = replace(call, params=without(call.params, "task"))  # here, the server decides
        try:
            result = await self._request(transport, call, tool)
        except PeerError as error:
            if call.caller.era == "modern":
                raise
            if (
                call.method == "resources/read"
                and error.code == INVALID_PARAMS
                and "uri" in opened(error.data)
            ):
                raise PeerError(RESOURCE_NOT_FOUND, error.message, error.data) from None
            if not _needs_only_tasks(error):
                raise
            # The tool has not run, and will only as a task. A legacy client cannot act on that error.
            willing = replace(call.caller, capabilities=call.caller.capabilities.with_tasks())
            result = await self._request(transport, replace(call, caller=willing), tool)
        if result.kind != "task" or call.caller.capabilities.tasks:
            return result
        try:
            return await await_task(
                call,
                result.fields,
                partial(self.call, tool=tool),
                self._context.clock,
                self._context.settings.timeout,
                abandon=self._context.background,
            )
        except Unavailable as error:  # the poll did not run, but the task has started
            raise OutcomeUnknown(str(error)) from None

    async def _request(
        self, transport: Transport, call: Call, tool: ToolTraits | None, *, timed: bool = True
    ) -> Result:
        caller = call.caller
        meta = {
            **call.meta,
            versions.VERSION_KEY: _VERSION,
            versions.CAPABILITIES_KEY: caller.capabilities.declared,
            versions.CLIENT_INFO_KEY: caller.info or self._context.gateway_info,
        }
        if caller.log_level is not None:
            meta[versions.LOG_LEVEL_KEY] = raw(caller.log_level)
        response, _ = await self._exchange(transport, call, meta, _headers(call, tool), timed=timed)
        fields = response.unwrap()
        kind = read(fields.pop("resultType", None), str) or "complete"
        return Result(fields, kind, boxed=tool is not None and tool.boxed)

    def receive(
        self, transport: Transport, message: Request | Notification, during: RequestId | None
    ) -> None:
        if message.method != "notifications/cancelled":
            super().receive(transport, message, during)
            return
        pending = self._pending.by_id.get(read(message.params.get("requestId"), int))
        if pending and pending.call.method == "subscriptions/listen":
            pending.deadline.expire()  # how a stdio server ends a subscription

    async def _follow_changes(self, transport: Transport, following: asyncio.Event) -> None:
        def acknowledged(_agreed: Fields) -> None:
            if following.is_set():
                self._context.events.interrupted.send(self)
            following.set()

        wanted = {f"{name}ListChanged": True for name in sorted(self.offer.announces)}
        failures = 0
        while wanted:
            started = self._context.clock.now()
            try:
                await self._listen(transport, wanted, acknowledged, lambda _: None)
            except RpcError:
                return  # it announces changes and serves no stream for them; its TTLs must do
            except UpstreamError:
                self._context.events.interrupted.send(self)
            following.set()
            failures = 1 if self._context.clock.now() - started > STABLE_SECONDS else failures + 1
            await self._context.clock.sleep(backoff(failures))

    async def _listen(
        self,
        transport: Transport,
        wanted: dict[str, Any],
        acknowledged: Callable[[Fields], None],
        notify: Notify,
    ) -> None:
        def receive(notification: Notification) -> None:
            if notification.method == _ACKNOWLEDGED:
                acknowledged(opened(notification.params.get("notifications")))
            else:
                params = with_meta(notification.params, versions.SUBSCRIPTION_KEY, None)
                notify(Notification(notification.method, params))

        call = Call(GATEWAY, "subscriptions/listen", fields_of(notifications=wanted), notify=receive)
        await self._request(transport, call, None, timed=False)

    async def _subscribe(self, uri: str) -> None:
        await self.open()
        if uri not in self._subscriptions:
            agreed = asyncio.get_running_loop().create_future()
            self._subscriptions[uri] = self._tasks.spawn(self._follow_resource(uri, agreed)), agreed
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await asyncio.shield(self._subscriptions[uri][1])
        except TimeoutError:
            raise Unavailable("did not acknowledge the subscription") from None

    def _unsubscribe(self, uri: str) -> None:
        if subscription := self._subscriptions.pop(uri, None):
            subscription[0].cancel()

    async def _follow_resource(self, uri: str, agreed: asyncio.Future[None]) -> None:
        def deliver(notification: Notification) -> None:
            for notify in tuple(self._watchers.get(uri, ())):
                notify(notification)

        def acknowledged(granted: Fields) -> None:
            if agreed.done():  # after a gap, in which it may have changed
                deliver(Notification("notifications/resources/updated", fields_of(uri=uri)))
            elif uri in (read(granted.get("resourceSubscriptions"), list[str]) or ()):
                agreed.set_result(None)
            else:
                agreed.set_exception(
                    RpcError(INVALID_PARAMS, f"The server offers no updates of {quoted(uri)}")
                )

        failures = 0
        while True:
            started = self._context.clock.now()
            try:
                await self._listen(await self.open(), {"resourceSubscriptions": [uri]}, acknowledged, deliver)
            except (UpstreamError, RpcError) as error:
                if not agreed.done():
                    agreed.set_exception(error)
                    return
            failures = 1 if self._context.clock.now() - started > STABLE_SECONDS else failures + 1
            await self._context.clock.sleep(backoff(failures))


def _headers(call: Call, tool: ToolTraits | None) -> dict[str, str]:
    """Built from the outgoing body, in which the name is the server's own again."""
    headers = {names.VERSION: versions.MODERN, names.METHOD: call.method}
    key = names.NAMED_BY.get(call.method)
    if key and (name := read(call.params.get(key), str)) is not None:
        headers[names.NAME] = names.to_header(name)
    if tool is None:  # with no schema to go by, the server can check them itself
        return {k: v for k, v in (call.mirrored or {}).items() if v.isascii() and v.isprintable()} | headers
    return headers | names.param_headers(tool.mirrored, call.params) if tool.mirrored else headers


def _needs_only_tasks(error: PeerError) -> bool:
    required = opened(opened(error.data).get("requiredCapabilities"))
    return (
        error.code == MISSING_CAPABILITY
        and required.keys() == {"extensions"}
        and opened(required["extensions"]).keys() == {versions.TASKS_EXTENSION}
    )
