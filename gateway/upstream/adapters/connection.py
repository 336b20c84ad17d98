"""The connection to a server for one session key: opened on first use, and opened again when it is lost.

The two era adapters, `modern` and `legacy`, fill in the handshake and the translation.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import structlog
from msgspec import Raw, Struct

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.debounce import Debouncer
from gateway.base.principal import Principal
from gateway.base.signals import Signal
from gateway.protocol.call import GATEWAY, Call, Notify, Result
from gateway.protocol.capabilities import Offer
from gateway.protocol.fields import Fields, fields_of, raw
from gateway.protocol.messages import Notification, Request, RequestId, Response
from gateway.protocol.tools import ToolTraits
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.adapters.pending import PendingRequest, PendingRequests, request_ids
from gateway.upstream.adapters.resets import with_reset_note
from gateway.upstream.errors import OutcomeUnknown, SessionLost, Unavailable, UpstreamError
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.transports.contract import Headers, Transport
from gateway.upstream.transports.dialer import Dialer

log = structlog.get_logger()

MAX_BACKOFF_SECONDS = 30.0
# A caller waits this long for a process that is due to restart, and is refused if it is due later.
RESTART_WAIT_SECONDS = 2.0
STABLE_SECONDS = 30.0
SEND_SECONDS = 10.0
# How long opening waits for the stream of changes, so that the first call's changes are not missed.
CHANGE_STREAM_WAIT_SECONDS = 0.5
MAX_WATCHED = 1024
# Beyond so many in a row, a connection's `list_changed` is acted on once in so many seconds.
CHANGES_AT_ONCE, CHANGE_SECONDS = 10, 5.0
LIST_CHANGES = frozenset(f"notifications/{name}/list_changed" for name in ("tools", "prompts", "resources"))


WhenFull = Literal["evicted", "refused"]  # what became of someone at `max_sessions`


def backoff(failures: int) -> float:
    """The first retry is immediate."""
    return 0.0 if failures <= 1 else min(0.25 * 2.0 ** min(failures - 1, 10), MAX_BACKOFF_SECONDS)


class Resumable(Struct, frozen=True):
    """All that another process needs to go on with a legacy HTTP session."""

    session: str
    version: str


class ConnectionEvents:
    """What an upstream's connections report outside any call."""

    def __init__(self) -> None:
        self.opened: list[Callable[[Connection], Awaitable[None]]] = []  # awaited before its first call
        self.list_changed: Signal[[Connection, str]] = Signal()  # with the feature
        self.full: Signal[[WhenFull]] = Signal()
        self.notified: Signal[[Connection, Notification]] = Signal()
        self.interrupted: Signal[[Connection]] = Signal()  # for a while, so changes may have been missed


class ConnectionContext(Struct, frozen=True):
    """What all connections to one upstream share."""

    name: str
    settings: UpstreamSettings
    destination: str  # a fingerprint of the settings that decide where calls go
    per_principal: bool  # see CredentialSource
    dialer: Dialer
    events: ConnectionEvents
    gateway_info: Raw
    clock: Clock
    background: Background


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
        self._after_calls: Callable[[], None] | None = None
        self._principal = GATEWAY.principal  # for the requests that are no caller's own
        self._transport: Transport | None = None
        self._opening: asyncio.Task[Transport] | None = None
        self._change_stream: asyncio.Task[None] | None = None
        self._tasks = Background()
        self._closed = self.disowned = False
        self._cut_off: str | None = None
        self._failures = 0
        self._last_failure = ""
        self._opened_at = self._retry_at = 0.0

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
    def idle(self) -> bool:
        return not self._calls and not self._watchers and self._opening is None

    @property
    def retry_in(self) -> float:
        return max(self._retry_at - self._context.clock.now(), 0)

    def act_for(self, principal: Principal) -> None:
        """The session key has only an id, and a forwarded identity needs the groups and the rest."""
        if principal.id == self.key.principal:
            self._principal = principal

    async def call(self, call: Call, tool: ToolTraits | None = None) -> Result:
        self._calls += 1
        self.act_for(call.caller.principal)
        try:
            try:
                result = await self._serve(self._transport or await self.open(), call, tool)
            except SessionLost:  # so the call did not run
                result = await self._serve(await self.open(), call, tool)
            if self.was_reset and call.method == "tools/call" and result.kind == "complete":
                self.was_reset = False
                return with_reset_note(result, self._context.name)
            return result
        finally:
            self._calls -= 1
            self.last_used = self._context.clock.now()
            if self._after_calls is not None and not self._calls:
                self._after_calls()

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
            if offered is None and self.retry_in > RESTART_WAIT_SECONDS:
                raise Unavailable(f"{self._last_failure}, and restarts in {self.retry_in:.0f} s")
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
            if transport is None and self.retry_in:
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
            self._failed(str(error) or f"did not finish its handshake within {dialer.patience:g} s")
            # Whatever became of the handshake, the caller's own request has not been sent.
            raise error if isinstance(error, Unavailable) else Unavailable(self._last_failure) from None
        finally:
            self._opening = None
        reopened = self._opened_at > 0
        self._transport, self._opened_at = transport, self._context.clock.now()
        if reopened:
            self._context.events.interrupted.send(self)
        log.debug(
            "upstream connection opened",
            upstream=self._context.name,
            era=self.key.era,
            principal=self.key.principal,
        )
        return transport

    def _failed(self, reason: str) -> None:
        self._last_failure = reason
        if self._context.dialer.spawns:  # trying an address again costs little, and a process a lot
            self._failures += 1
            self._retry_at = self._context.clock.now() + backoff(self._failures)

    def _retire(self, transport: Transport) -> None:
        transport.peer = None
        if self.disowned:
            transport.use_session(None, {})
        if self._change_stream is not None:
            self._change_stream.cancel()
        self._context.background.spawn(transport.close())

    def ended(self, transport: Transport, reason: str) -> None:
        if transport is not self._transport:
            return
        log.info("upstream connection lost", upstream=self._context.name, reason=reason)
        if self._context.clock.now() - self._opened_at > STABLE_SECONDS:
            self._failures = 0
        self._failed(reason)
        self.reset()
        self._context.events.interrupted.send(self)

    def reset(self) -> None:
        """Drop the transport. The next use opens another."""
        transport, self._transport = self._transport, None
        self.was_reset |= self.has_state and self.key.principal is not None
        self.has_state = False
        if transport is not None:
            self._retire(transport)

    def cut_off(self) -> None:
        """End the calls in flight, with an answer that tells their callers so."""
        self._cut_off = "had not answered when the gateway shut down"
        for pending in self._pending.by_id.values():
            if not pending.deadline.expired():
                pending.deadline.reschedule(0)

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
        timeout = self._context.settings.timeout
        pending = PendingRequest(call, asyncio.timeout(timeout if timed else None), self._context.clock.now())
        self._pending.by_id[request_id] = pending
        try:
            async with pending.deadline:
                await self._before_send(transport, pending)
                response = await transport.request(request, headers, principal, call.reservation)
        except SessionLost as error:
            self.ended(transport, str(error))
            raise
        except (TimeoutError, asyncio.CancelledError, OutcomeUnknown) as error:
            self._abandon(transport, request_id, pending, headers, principal)
            if isinstance(error, TimeoutError):
                raise OutcomeUnknown(self._cut_off or f"did not answer within {timeout:g} s") from None
            raise
        finally:
            self._pending.finish(request_id)
            for question in pending.questions.values():
                question.cancel()
        if call.method == "tools/call":
            self._failures, self.has_state = 0, transport.multiplexed or transport.session is not None
        return response, pending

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
