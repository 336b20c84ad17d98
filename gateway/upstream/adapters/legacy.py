"""The adapter that makes one session of a legacy server take modern calls."""

import asyncio
from contextlib import suppress

import structlog
from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol import headers as names
from gateway.protocol import versions
from gateway.protocol.call import GATEWAY, SEVERITY, Call, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import RpcError, quoted
from gateway.protocol.fields import Fields, fields_of, opened, raw, read, with_meta, without
from gateway.protocol.messages import Notification, Request, RequestId, Response, named_request
from gateway.protocol.tasks import modern_task
from gateway.protocol.tools import ToolTraits
from gateway.upstream.adapters.backoff import backoff
from gateway.upstream.adapters.connection import STABLE_SECONDS, Connection
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.adapters.pending import PendingRequest
from gateway.upstream.adapters.questions import Questions
from gateway.upstream.errors import Declined, OutcomeUnknown, SessionLost, Unavailable, UpstreamError
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.transports.contract import Resumable, Transport, request_ids
from gateway.upstream.transports.http_client import is_outage

log = structlog.get_logger()

MAX_FAILED_PINGS = 2
ROOTS_WAIT_SECONDS = 2.0
_NOT_LEGACY = ("inputResponses", "requestState", "task")
_UPDATED = "notifications/resources/updated"


class LegacyConnection(Connection):
    def __init__(self, key: SessionKey, context: ConnectionContext, client_info: Raw | None = None) -> None:
        super().__init__(key, context)
        settings = context.settings
        self._client_info = client_info or context.gateway_info
        self._headers: dict[str, str] = {}
        self._log_level: str | None = None
        self._has_roots = "roots" in opened(Raw(key.profile))
        self._relays_roots = self._has_roots and key.principal is not None and settings.relays_roots
        self._questions = Questions(
            self._pending, settings.timeout, self._tasks, hold_roots=self._relays_roots
        )
        self._inherited = False
        self._failed_pings = 0
        self._lost: set[str] = set()  # subscriptions that the present session does not have yet
        self._reviving: asyncio.Task[None] | None = None

    @property
    def _harmless_method(self) -> str:
        """The official clients never ping, so some servers cannot take one."""
        offered = (name for name in ("tools", "prompts", "resources") if name in self.offer.features)
        return f"{next(offered, 'tools')}/list"

    def inherit(self, resumable: Resumable, offer: Offer) -> None:
        """Open by going on with another process's session."""
        self.resumable, self.offer, self._inherited = resumable, offer, True

    async def _handshake(self, transport: Transport) -> Offer:
        self._headers, self._log_level = {}, None
        self._questions.forget()
        if self._inherited and self.resumable:  # if the server has forgotten it, the first call will show
            self._inherited, self._headers = False, {names.VERSION: self.resumable.version}
            transport.resume(self.resumable)
            return self.offer
        response = await self._initialize(transport, versions.NEWEST_LEGACY)
        if response.error is not None:  # some servers refuse a version instead of proposing theirs
            theirs = response.error.supported_versions
            if mutual := next((version for version in versions.LEGACY[1:] if version in theirs), None):
                response = await self._initialize(transport, mutual)
        if response.error is not None:
            raise Declined(f"refused initialize: {quoted(response.error.message)}")
        result = response.unwrap()
        version = read(result.get("protocolVersion"), str) or ""
        if version not in versions.LEGACY:
            raise Declined(f"proposed protocol version {quoted(version)}, which the gateway does not speak")
        log.debug("upstream negotiated", upstream=self._context.name, version=version)
        self._headers = {names.VERSION: version}
        try:
            await transport.send(Notification("notifications/initialized"), self._headers)
        except UpstreamError as error:  # many a server knows no notifications, and needs none
            if is_outage(error):
                raise
        self.resumable = transport.resumable(version)
        if self._has_roots and not self._relays_roots:
            await self._let_roots_be_asked(transport)
        offer = Offer.of(result, "legacy")
        if version < versions.FIRST_TO_DECLARE_COMPLETIONS and offer.features & {"prompts", "resources"}:
            return replace(offer, features=offer.features | {"completions"})
        return offer

    async def _let_roots_be_asked(self, transport: Transport) -> None:
        """Let a request for roots that `initialized` set off arrive before any call can be taken for its
        cause. It may follow the first answer, but not the second."""
        for _ in range(2):
            with suppress(OutcomeUnknown, Declined, SessionLost, TimeoutError):
                async with asyncio.timeout(ROOTS_WAIT_SECONDS):
                    await transport.request(Request(next(request_ids), "ping"), self._headers)

    async def _initialize(self, transport: Transport, version: str) -> Response:
        params = fields_of(
            protocolVersion=version, capabilities=Raw(self.key.profile), clientInfo=self._client_info
        )
        return await transport.request(Request(next(request_ids), "initialize", params), {})

    async def check(self) -> None:
        with suppress(RpcError):  # any answer shows that it is there
            if self._failed_pings < MAX_FAILED_PINGS:
                with suppress(UpstreamError, TimeoutError):
                    async with asyncio.timeout(self._context.dialer.patience / 2):
                        await self.call(Call(GATEWAY, "ping"))
                    self._failed_pings = 0
                    return
            await self.call(Call(GATEWAY, self._harmless_method))
            self._failed_pings += 1

    async def _serve(self, transport: Transport, call: Call, tool: ToolTraits | None) -> Result:
        if call.caller.log_level is not None:
            await self._lower_log_level(transport, call.caller.log_level)
        support = tool.task_support if tool and self.offer.tasks else "forbidden"
        takes_tasks = call.caller.capabilities.tasks
        params = without(call.params, *_NOT_LEGACY)
        if support == "required" or (support == "optional" and takes_tasks):
            params["task"] = call.params.get("task", raw({}))
        fields = await self._request(transport, replace(call, params=params))
        if "task" not in params or not (task := opened(fields.get("task"))):
            return Result(fields)
        if takes_tasks:
            return Result(without(fields, "task") | modern_task(task), "task")
        return Result(await self._task_result(transport, call, task))

    async def _request(self, transport: Transport, call: Call) -> Fields:
        response, pending = await self._exchange(transport, call, call.meta, self._headers)
        if response.error is not None and pending.lacked is not None and call.caller.era == "modern":
            raise pending.lacked
        fields = response.unwrap()
        fields.pop("resultType", None)
        return with_meta(fields, versions.RELATED_TASK_KEY, None) if "_meta" in fields else fields

    async def _task_result(self, transport: Transport, call: Call, task: Fields) -> Fields:
        named = {"taskId": task.get("taskId", raw(None))}
        try:
            return await self._request(transport, replace(call, method="tasks/result", params=named))
        except (UpstreamError, asyncio.CancelledError) as error:
            self._call_soon(Call(call.caller, "tasks/cancel", named))
            if isinstance(error, Unavailable):  # this request did not run, but the task has started
                raise OutcomeUnknown(str(error)) from None
            raise

    async def _lower_log_level(self, transport: Transport, level: str) -> None:
        """The session sends what its most curious caller wants. Each frontend filters for its own."""
        if "logging" in self.offer.features and SEVERITY[level] < SEVERITY.get(
            self._log_level, len(SEVERITY)
        ):
            try:
                await self._request(transport, Call(GATEWAY, "logging/setLevel", fields_of(level=level)))
            except RpcError:
                pass
            except OutcomeUnknown as error:
                raise Unavailable(str(error)) from None
            self._log_level = level

    async def _before_send(self, transport: Transport, pending: PendingRequest) -> None:
        await self._questions.ask_deferred(pending)

    def receive(
        self, transport: Transport, message: Request | Notification, during: RequestId | None
    ) -> None:
        if isinstance(message, Request):
            self._questions.receive(
                message, during, lambda reply: self._send_soon(transport, reply, self._headers)
            )
        elif message.method == "notifications/cancelled":
            if (request_id := named_request(message)) is not None:
                self._questions.withdraw(request_id)
        elif message.method == _UPDATED:
            self._updated(read(message.params.get("uri"), str) or "", message)
        elif not message.method.startswith("notifications/tasks/"):  # callers poll their tasks
            super().receive(transport, message, during)

    def roots_changed(self) -> None:
        if self._relays_roots and self._transport is not None:
            self._send_soon(self._transport, Notification("notifications/roots/list_changed"), self._headers)

    async def _follow_changes(self, transport: Transport, following: asyncio.Event) -> None:
        has_stream, failures = False, 0

        def opened_stream() -> None:
            nonlocal has_stream
            if has_stream or failures:
                self._context.events.interrupted.send(self)
                for uri in list(self._watchers):  # it may have changed while there was no stream to say so
                    self._updated(uri, Notification(_UPDATED, fields_of(uri=uri)))
            has_stream = True
            following.set()

        while True:
            started = self._context.clock.now()
            try:
                if not await transport.listen(self._headers, opened_stream):
                    return
            except (SessionLost, Declined) as error:
                if has_stream:  # otherwise it is only how this server says that it has none
                    self.ended(transport, error)
                return
            except UpstreamError:
                self._context.events.interrupted.send(self)
            following.set()
            failures = 1 if self._context.clock.now() - started > STABLE_SECONDS else failures + 1
            await self._context.clock.sleep(backoff(failures))

    async def _subscribe(self, uri: str) -> None:
        await self.call(Call(GATEWAY, "resources/subscribe", fields_of(uri=uri)))

    def _unsubscribe(self, uri: str) -> None:
        if not self.disowned:  # or it would undo its successor's subscription
            self._call_soon(Call(GATEWAY, "resources/unsubscribe", fields_of(uri=uri)), unless_watched=uri)

    def _call_soon(self, call: Call, unless_watched: str | None = None) -> None:
        async def send(transport: Transport) -> None:
            if unless_watched not in self._watchers:
                await self._request(transport, call)

        if self._transport is not None:
            self._tasks.spawn(send(self._transport), expected=(UpstreamError, RpcError))

    def _updated(self, uri: str, notification: Notification) -> None:
        # The URI may be that of a part of the resource that was subscribed to.
        watched = [w for w in self._watchers if uri == w or uri.startswith(w.removesuffix("/") + "/")]
        for notify in {notify for w in watched for notify in self._watchers[w]}:
            notify(notification)

    def reset(self) -> None:
        super().reset()
        self._lost = set(self._watchers)
        if self._lost and not self._closed and (self._reviving is None or self._reviving.done()):
            self._reviving = self._tasks.spawn(self._subscribe_again())

    async def _subscribe_again(self) -> None:
        failures, refused = 0, set[str]()
        while uri := next(iter((self._lost & self._watchers.keys()) - refused), None):
            try:
                if not self.is_open and self.retry_in:
                    await self._context.clock.sleep(self.retry_in)
                await self._subscribe(uri)
            except (RpcError, SessionLost):  # the latter even on a fresh session, so it is a refusal too
                refused.add(uri)
            except UpstreamError:
                failures += 1
                await self._context.clock.sleep(backoff(failures))
            else:
                self._lost.discard(uri)
                self._updated(uri, Notification(_UPDATED, fields_of(uri=uri)))  # it may have, meanwhile
