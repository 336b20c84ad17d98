"""Turns a legacy session's requests into calls, and answers those that concern only the session."""

from functools import partial

import structlog
from msgspec import Raw
from msgspec.structs import replace

from gateway.base.in_flight import Reservation
from gateway.base.principal import Principal
from gateway.cluster.relay import Relay
from gateway.frontend.legacy.session import Session, SessionState
from gateway.frontend.legacy.sessions import Sessions
from gateway.frontend.legacy.tasks import LegacyTasks
from gateway.frontend.legacy.watches import SessionWatches
from gateway.frontend.subscriptions import MAX_SUBSCRIPTIONS
from gateway.http.reply import Reply
from gateway.pipeline.router import Router, as_rpc_error
from gateway.protocol import versions
from gateway.protocol.call import SEVERITY, Call, Caller, always
from gateway.protocol.capabilities import client_capabilities
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import Fields, fields_of, opened, require, without
from gateway.protocol.messages import Notification, Request, Response, named_request, parse_one
from gateway.protocol.shapes import legacy_result
from gateway.store.contract import StoreError

log = structlog.get_logger()

MAX_CLIENT_INFO_BYTES = 64 * 1024
MAX_URI_LENGTH = 4096
_FROM_CLIENT = "from client"


def negotiate(state: SessionState, request: Request) -> SessionState:
    asked = require(request.params, "protocolVersion", str)
    for key in ("capabilities", "clientInfo"):
        require(request.params, key, Fields)
    capabilities, info = request.params["capabilities"], request.params["clientInfo"]
    client_capabilities(capabilities, "legacy")
    if len(info) > MAX_CLIENT_INFO_BYTES:
        raise RpcError(INVALID_PARAMS, f"clientInfo exceeds {MAX_CLIENT_INFO_BYTES} bytes")
    version = asked if asked in versions.LEGACY else versions.NEWEST_LEGACY
    log.debug("client negotiated", asked=asked, version=version)
    return replace(state, version=version, capabilities=capabilities.copy(), info=info.copy())


class LegacyMethods:
    def __init__(
        self,
        router: Router,
        sessions: Sessions,
        watches: SessionWatches,
        tasks: LegacyTasks,
        relay: Relay,
        server_info: Raw,
    ) -> None:
        self._router = router
        self._sessions = sessions
        self._tasks = tasks
        self._watches = watches
        self._relay = relay
        self._server_info = server_info
        relay.on(_FROM_CLIENT, tuple[str, Raw], self._received_elsewhere)

    async def welcome(self, caller: Caller) -> Fields:
        offer = await self._router.offer(caller)
        offer = replace(offer, tasks=offer.tasks and caller.version >= versions.FIRST_WITH_TASKS)
        return fields_of(
            protocolVersion=caller.version,
            capabilities=offer.capabilities("legacy"),
            serverInfo=self._server_info,
            instructions=offer.instructions or None,
        )

    def receive(self, session: Session, message: Notification | Response) -> None:
        if not self._act_on(session, message) and session.id is not None:
            self._relay.tell(_FROM_CLIENT, (session.id, message))

    def _received_elsewhere(self, sent: tuple[str, Raw]) -> None:
        session, message = self._sessions.held(sent[0]), parse_one(sent[1])
        if session is not None and not isinstance(message, Request):
            self._act_on(session, message)

    def _act_on(self, session: Session, message: Notification | Response) -> bool:
        """False if it may concern another process."""
        if isinstance(message, Response):
            return session.answered(message)
        if message.method == "notifications/cancelled":
            return session.cancel(named_request(message))
        if message.method == "notifications/roots/list_changed":
            self._router.roots_changed(session.caller(session.principal))
            return False
        return True

    async def answer(
        self,
        session: Session,
        principal: Principal,
        request: Request,
        reply: Reply | None,
        size: int,
        reservation: Reservation,
    ) -> Response:
        call = Call(
            session.caller(principal),
            request.method,
            without(request.params, "_meta"),
            without(opened(request.params.get("_meta")), *versions.ENVELOPE_KEYS),
            notify=partial(session.notify_on, reply),
            ask=partial(session.ask, reply),
            size=size,
            reservation=reservation,
            is_awaited=reply.is_awaited if reply else always,
        )
        try:
            if (result := await self._own_result(session, request, call)) is None:
                result = legacy_result(await self._router.handle(call), call.caller.version)
            return Response(request.id, result)
        except Exception as error:
            return Response.failure(request.id, as_rpc_error(error))

    async def _own_result(self, session: Session, request: Request, call: Call) -> Fields | None:
        """None for a request that means the same in both eras."""
        match call.method:
            case "tools/call" if "task" in call.params:
                return await self._tasks.create(call)
            case "tasks/get" | "tasks/result" | "tasks/cancel" | "tasks/list":
                return await self._tasks.handle(call)
            case "ping":
                pass
            case "initialize":  # over HTTP+SSE, where the stream has already made the session
                await self._sessions.update(session, lambda state: negotiate(state, request))
                return await self.welcome(session.caller(call.caller.principal))
            case "logging/setLevel":
                if (level := require(call.params, "level", str)) not in SEVERITY:
                    raise RpcError(
                        INVALID_PARAMS, f"The level must be one of: {', '.join(map(str, SEVERITY))}"
                    )
                await self._sessions.update(session, lambda state: replace(state, log_level=level))
            case "resources/subscribe":
                await self._subscribe(session, call.caller, require(call.params, "uri", str))
            case "resources/unsubscribe":
                await self._unsubscribe(session, require(call.params, "uri", str))
            case _:
                return None
        return {}

    async def _subscribe(self, session: Session, caller: Caller, uri: str) -> None:
        if len({*session.state.subscriptions, uri}) > MAX_SUBSCRIPTIONS or len(uri) > MAX_URI_LENGTH:
            message = (
                f"A session takes {MAX_SUBSCRIPTIONS} subscriptions, to URIs of {MAX_URI_LENGTH} characters"
            )
            raise RpcError(INVALID_PARAMS, message)
        await self._watches.add(session, caller.principal, uri)
        try:
            await self._sessions.update(
                session, lambda s: replace(s, subscriptions=tuple({*s.subscriptions, uri}))
            )
        except StoreError:
            await self._watches.align(session)  # which ends the watch, unless it was stored before
            raise

    async def _unsubscribe(self, session: Session, uri: str) -> None:
        await self._sessions.update(
            session, lambda s: replace(s, subscriptions=tuple({*s.subscriptions} - {uri}))
        )
