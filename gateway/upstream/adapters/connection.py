"""The connection to a server for one session key: opened on first use, and opened again when it is lost.

The two era adapters, `modern` and `legacy`, fill in the handshake and the translation.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog

from gateway.base.background import Background
from gateway.base.deadline import Deadline
from gateway.base.debounce import Debouncer
from gateway.base.principal import Principal
from gateway.protocol.call import GATEWAY, Call, Notify, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import Fields, fields_of, raw, require
from gateway.protocol.messages import Notification, Request, RequestId, Response
from gateway.protocol.tools import ToolTraits
from gateway.upstream.adapters.backoff import RESTART_WAIT_SECONDS, backoff
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.adapters.hangs import silence_of
from gateway.upstream.adapters.pending import PendingRequest, PendingRequests
from gateway.upstream.adapters.resets import with_reset_note
from gateway.upstream.errors import (
    NEEDS_OPERATOR,
    Declined,
    OutcomeUnknown,
    SessionLost,
    TimedOut,
    Unavailable,
    UpstreamError,
)
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.transports.contract import Headers, Resumable, Transport, request_ids

log = structlog.get_logger()

STABLE_SECONDS = 30.0
SEND_SECONDS = 10.0
# How long opening waits for the stream of changes, so that the first call's changes are not missed.
CHANGE_STREAM_WAIT_SECONDS = 0.5
MAX_WATCHED = 1024
# Beyond so many in a row, a connection's `list_changed` is acted on once in so many seconds.
CHANGES_AT_ONCE, CHANGE_SECONDS = 10, 5.0
LIST_CHANGES = frozenset(f"notifications/{name}/list_changed" for name in ("tools", "prompts", "resources"))


class Connection(ABC):
    def __init__(self, key: SessionKey, context: ConnectionContext) -> None:
        self.key = key
        self.offer = Offer()
        self.resumable: Resumable | None = None  # the last session that the server named
        self.last_used = context.clock.now()
        self.has_state = False  # a tool has been called in its session
        self.was_reset = False  # its caller had state in an earlier session, and has not been told
        self._context = context
        self._pending = PendingRequests(context.clock, shared=context.settings.isolation == "shared")
        self._watchers: dict[str, list[Notify]] = {}
        self._changes: dict[str, Debouncer] = {}
        self._calls = 0
        self._confirmed: dict[str, str] = {}  # digests of this process's tools, by name
        self._after_calls: Callable[[], None] | None = None
        self._principal = GATEWAY.principal  # for the requests that are no caller's own
        self._transport: Transport | None = None
        self._opening: asyncio.Task[Transport] | None = None
        self._change_stream: asyncio.Task[None] | None = None
        self._tasks = Background()
        self._closed = self.disowned = False
        self._cut_off: str | None = None
        self._failures = 0
        self._last_failure = UpstreamError("")
        self._hang_check: asyncio.Task[None] | None = None
        self.opened_at = self._retry_at = 0.0

    @property
    @abstractmethod
    def _harmless_method(self) -> str:
        """One that this server is sure to answer."""

    @abstractmethod
    async def _handshake(self, transport: Transport) -> Offer: ...

    @abstractmethod
    async def _follow_changes(self, transport: Transport, following: asyncio.Event) -> None:
        """Keep open whatever stream brings list changes, setting `following` once it is."""

    @abstractmethod
    async def _serve(self, transport: Transport, call: Call, tool: ToolTraits | None) -> Result: ...

    @abstractmethod
    async def _subscribe(self, uri: str) -> None: ...

    @abstractmethod
    def _unsubscribe(self, uri: str) -> None: ...

    @abstractmethod
    async def check(self) -> None:
        """Raise UpstreamError unless the server answers."""

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def has_calls(self) -> bool:
        return self._calls > 0

    @property
    def is_busy(self) -> bool:
        return bool(self._pending.interactive())

    @property
    def idle(self) -> bool:
        return not self._calls and not self._watchers and self._opening is None

    @property
    def retry_in(self) -> float:
        """Until the gateway opens it again of its own accord. A caller waits for that only for a process."""
        return max(self._retry_at - self._context.clock.now(), 0)

    def act_for(self, principal: Principal) -> None:
        """The session key has only an id, and a forwarded identity needs the groups and the rest."""
        if principal.id == self.key.principal:
            self._principal = principal

    async def call(self, call: Call, tool: ToolTraits | None = None) -> Result:
        self._calls += 1
        self.act_for(call.caller.principal)
        serve = (
            self._serve_as_defined if tool and tool.digest and call.method == "tools/call" else self._serve
        )
        try:
            try:
                result = await serve(self._transport or await self.open(), call, tool)
            except SessionLost:  # so the call did not run
                result = await serve(await self.open(), call, tool)
            if self.was_reset and call.method == "tools/call" and result.kind == "complete":
                self.was_reset = False
                return with_reset_note(result, self._context.name)
            return result
        finally:
            self._calls -= 1
            self.last_used = self._context.clock.now()
            if self._after_calls is not None and not self._calls:
                self._after_calls()

    async def _serve_as_defined(self, transport: Transport, call: Call, tool: ToolTraits | None) -> Result:
        name, confirmed = require(call.params, "name", str), self._confirmed
        if tool and tool.digest and confirmed.get(name) != tool.digest:
            await self._context.confirm_definition(
                lambda each: self._serve(transport, each, None), call.caller, name, tool.digest
            )
            confirmed[name] = tool.digest
        return await self._serve(transport, call, tool)

    def after_calls(self, then: Callable[[], None]) -> None:
        if self._calls:
            self._after_calls = then
        else:
            then()

    async def watch(self, principal: Principal, uri: str, notify: Notify) -> Callable[[], None]:
        """Subscribe to a resource. Returns, once the server has agreed, the function that undoes it."""

        def stop() -> None:
            watchers.remove(notify)
            if not watchers:
                del self._watchers[uri]
                self._unsubscribe(uri)

        if uri not in self._watchers and len(self._watchers) >= MAX_WATCHED:
            raise Unavailable(f"already has {MAX_WATCHED} subscriptions from the gateway")
        self.act_for(principal)
        watchers = self._watchers.setdefault(uri, [])
        watchers.append(notify)
        try:
            await self._subscribe(uri)
        except BaseException:
            stop()
            raise
        return stop

    async def open(self, offered: Transport | None = None) -> Transport:
        """The open transport. If one is `offered` and this fails, that one is still the caller's."""
        if self._transport is None and self._opening is None and not self._closed:
            if offered is None and self._context.dialer.spawns and self.retry_in > RESTART_WAIT_SECONDS:
                failure = self._last_failure
                raise Unavailable(f"{failure}, and restarts in {self.retry_in:.0f} s").like(failure)
            self._opening = self._tasks.spawn(self._open(offered), expected=(UpstreamError,))
        elif offered is not None:
            self._context.background.spawn(offered.close())
        if opening := self._opening:
            await asyncio.wait([opening])  # one caller giving up must not cancel it for the others
            if not opening.cancelled():
                return opening.result()
        if self._transport is None:
            raise Unavailable("was disconnected")
        return self._transport

    async def _open(self, offered: Transport | None) -> Transport:
        dialer, transport = self._context.dialer, offered
        try:
            if transport is None and dialer.spawns and self.retry_in:
                await self._context.clock.sleep(self.retry_in)
            async with asyncio.timeout(dialer.patience):
                transport = transport or await dialer.dial(self.key.era, lambda: self._principal)
                transport.peer = self
                self.offer = await self._handshake(transport)
            for listener in self._context.events.opened:
                await listener(self)
            following = asyncio.Event()
            self._change_stream = self._tasks.spawn(self._follow_changes(transport, following))
            self._change_stream.add_done_callback(lambda _: following.set())
            await self._context.clock.wait(following, CHANGE_STREAM_WAIT_SECONDS)
            if not transport.alive:
                raise Unavailable("stopped right after its handshake")
        except BaseException as error:
            if transport is not None and transport is not offered:
                self._retire(transport)
            if not isinstance(error, TimeoutError | UpstreamError):
                raise
            raise self._not_opened(error, transport) from None
        finally:
            self._opening = None
        reopened = self.opened_at > 0
        self._transport, self.opened_at = transport, self._context.clock.now()
        if reopened:
            self._context.events.interrupted.send(self)
        log.debug(
            "upstream connection opened",
            upstream=self._context.name,
            era=self.key.era,
            principal=self.key.principal,
        )
        return transport

    def _not_opened(self, error: TimeoutError | UpstreamError, transport: Transport | None) -> Unavailable:
        """Whatever became of the handshake, the caller's own request has not been sent."""
        dialer = self._context.dialer
        if isinstance(error, TimeoutError):
            failure = Unavailable(f"did not finish its handshake within {dialer.patience:g} s")
        else:
            failure = error if isinstance(error, Unavailable) else Unavailable(str(error)).like(error)
        if transport is not None:
            transport.explain(failure)
        is_refused = isinstance(failure, Declined) and (failure.advice or not failure.status)
        if is_refused or (dialer.spawns and transport and not transport.alive):
            failure.advice = NEEDS_OPERATOR
        if dialer.spawns:  # trying an address again costs little, and a process a lot
            self._failed(failure)
        return failure

    def _failed(self, reason: UpstreamError) -> None:
        self._last_failure, self._failures = reason, self._failures + 1
        self._retry_at = self._context.clock.now() + backoff(self._failures)

    def _retire(self, transport: Transport) -> None:
        transport.peer = None
        if self.disowned:
            transport.resume(None)
        if self._change_stream is not None:
            self._change_stream.cancel()
        self._context.background.spawn(transport.close())

    def ended(self, transport: Transport, reason: UpstreamError) -> None:
        if transport is self._transport:
            log.info("upstream connection lost", upstream=self._context.name, reason=str(reason))
            self.drop(reason)
            self._context.events.interrupted.send(self)

    def drop(self, reason: UpstreamError) -> None:
        """Like `reset`, with a longer wait each time that it has not lasted."""
        if self._transport is not None:
            if self._context.clock.now() - self.opened_at > STABLE_SECONDS:
                self._failures = 0
            self._failed(reason)
        self.reset()

    def look_for_hang(self) -> None:
        if self._transport is not None and (self._hang_check is None or self._hang_check.done()):
            self._hang_check = self._tasks.spawn(self._restart_if_hung(self._transport))

    async def _restart_if_hung(self, transport: Transport) -> None:
        asked = self._tasks.spawn(
            self._serve(transport, Call(GATEWAY, self._harmless_method), None),
            expected=(UpstreamError, RpcError),
        )
        if silence := await silence_of(
            transport, asked, self._context.settings.timeout, self._context.events.hangs
        ):
            self.ended(transport, silence)

    def reset(self) -> None:
        """Drop the transport. The next use opens another."""
        transport, self._transport = self._transport, None
        self.was_reset |= self.has_state and self.key.principal is not None
        self.has_state, self._confirmed = False, {}
        if transport is not None:
            self._retire(transport)

    def cut_off(self) -> None:
        """End the calls in flight, with an answer that tells their callers so."""
        self._cut_off = "had not answered when the gateway shut down"
        for pending in self._pending.by_id.values():
            pending.deadline.expire()

    def disown(self) -> None:
        """Leave the server's session to another process: stop listening to it, and never end it."""
        self.disowned = True
        if self._change_stream is not None:
            self._change_stream.cancel()

    async def close(self) -> None:
        self._closed = True
        for changes in self._changes.values():
            changes.cancel()
        await self._tasks.close()
        self.reset()

    def receive(
        self, transport: Transport, message: Request | Notification, during: RequestId | None
    ) -> None:
        if isinstance(message, Request):
            return
        if message.method in LIST_CHANGES:
            self._list_changed(message.method.split("/")[1])
        elif (pending := self._pending.owner(message, during)) is None:
            if during is None and message.method != "notifications/progress":
                self._context.events.notified.send(self, message)
        elif message.method != "notifications/progress":
            pending.call.notify(message)
        elif (token := pending.call.meta.get("progressToken")) is not None:
            pending.call.notify(Notification(message.method, {**message.params, "progressToken": token}))

    def _list_changed(self, feature: str) -> None:
        self._confirmed = {}
        if feature not in self._changes:
            act = partial(self._context.events.list_changed.send, self, feature)
            self._changes[feature] = Debouncer(act, CHANGES_AT_ONCE, CHANGE_SECONDS, self._context.clock)
        self._changes[feature].signal()

    async def _exchange(
        self, transport: Transport, call: Call, meta: Fields, headers: Headers, *, timed: bool = True
    ) -> tuple[Response, PendingRequest]:
        """Send one request and wait for its response, passing on what the server says meanwhile."""
        request_id = next(request_ids)
        if "progressToken" in meta:  # two callers on one connection may have picked the same one
            meta = {**meta, "progressToken": raw(request_id)}
        request = Request(
            request_id, call.method, {**call.params, "_meta": raw(meta)} if meta else call.params
        )
        principal = None if call.caller is GATEWAY else call.caller.principal
        pending = PendingRequest(call, Deadline(self._context.real_time), self._context.clock.now())
        self._pending.by_id[request_id] = pending
        try:
            with pending.deadline:
                pending.deadline.set(self._context.settings.timeout if timed else None)
                await self._before_send(transport, pending)
                response = await transport.request(request, headers, principal, call.reservation)
        except SessionLost as error:
            self.ended(transport, error)
            raise
        except (TimeoutError, asyncio.CancelledError, OutcomeUnknown) as error:
            self._abandon(transport, request_id, pending, headers, principal)
            if isinstance(error, TimeoutError):
                raise self._timed_out(transport, call) from None
            raise
        finally:
            self._pending.finish(request_id)
            for question in pending.questions.values():
                question.cancel()
        if call.method == "tools/call":
            self._failures, self.has_state = 0, transport.multiplexed or transport.session is not None
        return response, pending

    def _timed_out(self, transport: Transport, call: Call) -> OutcomeUnknown:
        if self._cut_off:
            return OutcomeUnknown(self._cut_off)
        if transport.multiplexed and call.method != "subscriptions/listen":
            self.look_for_hang()
        transport.explain(error := TimedOut(f"did not answer within {self._context.settings.timeout:g} s"))
        return error

    async def _before_send(self, transport: Transport, pending: PendingRequest) -> None:  # noqa: B027
        """The last thing to happen before a request is sent."""

    def _abandon(
        self,
        transport: Transport,
        request_id: int,
        pending: PendingRequest,
        headers: Headers,
        principal: Principal | None,
    ) -> None:
        if pending.is_interactive and transport.multiplexed:
            self._pending.abandon(pending.call.caller)
        # On modern HTTP, closing the request's stream has already said it.
        if transport.multiplexed or self.key.era == "legacy":
            cancel = Notification("notifications/cancelled", fields_of(requestId=request_id))
            self._send_soon(transport, cancel, headers, principal)

    def _send_soon(
        self,
        transport: Transport,
        message: Notification | Response,
        headers: Headers,
        principal: Principal | None = None,
    ) -> None:
        async def send() -> None:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(SEND_SECONDS):
                    await transport.send(message, headers, principal)

        self._context.background.spawn(send())
