"""Carries a call to the gateway process that holds its session, and notifications and questions back."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Raw, Struct

from gateway.base.in_flight import NoRoom, Reservation
from gateway.base.principal import Principal
from gateway.cluster.relay import Interrupted, NotDelivered, Relay, Serving
from gateway.protocol.call import Ask, Call, Caller, Notify, Question, Result
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.endpoint import MAIN_ENDPOINT
from gateway.protocol.errors import INTERNAL_ERROR, PeerError, RpcError
from gateway.protocol.fields import Fields
from gateway.protocol.messages import ErrorBody, Notification
from gateway.protocol.tools import ToolTraits
from gateway.store.contract import StoreError
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.errors import OutcomeUnknown, TimedOut, Unavailable, UpstreamError
from gateway.upstream.session_keys import SessionKey
from gateway.upstream.transports.inflow import no_room

_NULL = Raw(b"null")
_decode_item = msgspec.json.Decoder(Notification | None).decode


class Moved(Exception):
    """The session is not where it was thought to be. Nothing was sent to the server."""


class Host(Protocol):
    """What this process does for others. Both raise Moved for a session that it does not hold."""

    async def call_for_peer(self, key: SessionKey, call: Call, tool: ToolTraits | None) -> Result: ...

    async def watch_for_peer(
        self, key: SessionKey, principal: Principal, uri: str, notify: Notify, agreed: Callable[[], None]
    ) -> None: ...


class _Call(Struct, kw_only=True):
    key: SessionKey
    principal: Principal
    version: str
    capabilities: Raw
    session: str | None
    log_level: str | None
    method: str
    params: Fields
    meta: Fields
    tool: ToolTraits | None
    asker: tuple[str, str] | None  # the node to put questions to, and the call's name there
    info: Raw
    destination: str | None = None


_Kind = Literal["result", "peer", "rpc", "unavailable", "unknown", "timeout", "moved"]
_FAILURES: dict[_Kind, type[UpstreamError]] = {
    "unavailable": Unavailable,
    "timeout": TimedOut,
    "unknown": OutcomeUnknown,
}


class _Answer(Struct, omit_defaults=True):
    kind: _Kind
    result: Result | None = None
    error: ErrorBody | None = None
    reason: str = ""
    advice: str | None = None
    detail: str = ""
    output: tuple[str, ...] = ()
    needs_connection: bool = False


async def _answer_of(work: Awaitable[Result | None]) -> _Answer:
    try:
        return _Answer("result", await work)
    except RpcError as error:
        return _Answer("peer" if isinstance(error, PeerError) else "rpc", error=ErrorBody.of(error))
    except UpstreamError as error:
        kind: _Kind = next((name for name, each in _FAILURES.items() if isinstance(error, each)), "unknown")
        return _Answer(
            kind,
            reason=str(error),
            advice=error.advice,
            detail=error.detail,
            output=tuple(error.output),
            needs_connection=error.needs_connection,
        )
    except Moved:
        return _Answer("moved")


def _unwrap(encoded: bytes) -> Result:
    answer = msgspec.json.decode(encoded, type=_Answer)
    if (error := answer.error) is not None:
        raise (PeerError if answer.kind == "peer" else RpcError)(
            error.code, error.message, error.data or None
        )
    if answer.kind == "moved":
        raise Moved
    if answer.kind != "result":
        failure = _FAILURES[answer.kind](answer.reason, advice=answer.advice, detail=answer.detail)
        failure.output, failure.needs_connection = answer.output, answer.needs_connection
        raise failure
    return answer.result or Result({})


class RemoteCalls:
    def __init__(self, context: ConnectionContext, relay: Relay, host: Host) -> None:
        self._destination = context.destination
        self._relay = relay
        self._host = host
        self._askers: dict[str, Ask] = {}
        self._call, self._ask, self._watch = (f"{verb} {context.topic}" for verb in ("call", "ask", "watch"))
        context.on_close.callback(relay.serve(self._call, _Call, self._serve_call))
        context.on_close.callback(relay.serve(self._ask, tuple[str, Question], self._serve_question))
        context.on_close.callback(
            relay.serve(self._watch, tuple[SessionKey, Principal, str], self._serve_watch)
        )

    async def call(self, node: str, key: SessionKey, call: Call, tool: ToolTraits | None) -> Result:
        caller, name = call.caller, secrets.token_hex(8)
        if call.ask is not None:
            self._askers[name] = call.ask
        sent = _Call(
            key=key,
            principal=caller.principal,
            version=caller.version,
            capabilities=caller.capabilities.declared,
            session=caller.session,
            log_level=caller.log_level,
            method=call.method,
            params=call.params,
            meta=call.meta,
            tool=tool,
            asker=(self._relay.node, name) if call.ask else None,
            info=caller.info or _NULL,
            destination=call.destination,
        )
        try:
            return await self._request(node, self._call, sent, call.notify, call.reservation)
        except NoRoom as error:
            raise no_room(error) from None
        except Interrupted:
            raise OutcomeUnknown("was being called by a gateway process that has stopped answering") from None
        finally:
            self._askers.pop(name, None)

    async def watch(
        self,
        node: str,
        key: SessionKey,
        principal: Principal,
        uri: str,
        notify: Notify,
        agreed: Callable[[], None],
    ) -> None:
        """Ends only by raising: Moved, once the subscription is no longer kept there."""
        try:
            await self._request(node, self._watch, (key, principal, uri), notify, None, agreed)
        except Interrupted:
            raise Moved from None

    async def _request(
        self,
        node: str,
        topic: str,
        value: Any,
        notify: Notify,
        reservation: Reservation | None,
        agreed: Callable[[], None] = lambda: None,
    ) -> Result:
        def receive(item: bytes) -> None:
            if (notification := _decode_item(item)) is None:
                agreed()
            else:
                notify(notification)

        try:
            return _unwrap(await self._relay.request(node, topic, value, receive, reservation))
        except NotDelivered:
            raise Moved from None

    async def _serve_call(self, sent: _Call, serving: Serving) -> _Answer:
        if sent.destination not in (None, self._destination):  # as while a change is being rolled out
            return _Answer("unavailable", reason="has other settings in the gateway process that holds it")
        capabilities = client_capabilities(sent.capabilities, "modern")
        caller = Caller(
            sent.principal,
            sent.version,
            capabilities,
            MAIN_ENDPOINT,
            sent.session,
            None if sent.info == _NULL else sent.info,
            sent.log_level,
        )
        ask = partial(self._ask_origin, *sent.asker) if sent.asker else None
        call = Call(
            caller, sent.method, sent.params, sent.meta, serving.emit, ask, reservation=serving.reservation
        )
        return await _answer_of(self._host.call_for_peer(sent.key, call, sent.tool))

    async def _ask_origin(self, node: str, name: str, question: Question) -> Fields:
        try:
            return _unwrap(await self._relay.request(node, self._ask, (name, question))).fields
        except (NotDelivered, Interrupted, Moved, NoRoom, StoreError):
            raise PeerError(INTERNAL_ERROR, "The client can no longer be reached") from None

    async def _serve_question(self, sent: tuple[str, Question], _serving: Serving) -> _Answer:
        async def ask() -> Result:
            name, question = sent
            if name not in self._askers:
                raise Moved
            return Result(await self._askers[name](question))

        return await _answer_of(ask())

    async def _serve_watch(self, sent: tuple[SessionKey, Principal, str], serving: Serving) -> _Answer:
        return await _answer_of(self._host.watch_for_peer(*sent, serving.emit, lambda: serving.emit(None)))
