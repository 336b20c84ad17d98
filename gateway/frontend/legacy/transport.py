"""The HTTP side of a legacy client: sessions, batches, the GET stream and the older HTTP+SSE flow."""

import asyncio
from functools import partial

from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace
from yarl import URL

from gateway.approvals.feed import DecisionFeed
from gateway.auth.open_requests import OpenRequests
from gateway.base.background import Background, end_of
from gateway.base.clock import Clock
from gateway.base.in_flight import NoRoom, Reservation
from gateway.frontend.exchange import Exchange
from gateway.frontend.legacy.methods import LegacyMethods, negotiate
from gateway.frontend.legacy.session import Session, SessionState
from gateway.frontend.legacy.sessions import Sessions
from gateway.http.reply import Reply, unsent
from gateway.http.throttle import Throttle
from gateway.protocol import headers as names
from gateway.protocol import sse, versions
from gateway.protocol.errors import INVALID_REQUEST, STORE_UNAVAILABLE, Rejection, RpcError
from gateway.protocol.fields import size_of
from gateway.protocol.messages import Message, Request, Response, parse_one
from gateway.settings.model import Settings
from gateway.store.contract import StoreError

# Names the session in the URL that an HTTP+SSE client posts to.
SESSION_PARAMETER = "sessionId"
REQUEST_CANCELLED = -32800


class LegacyFrontend:
    def __init__(
        self,
        settings: Settings,
        sessions: Sessions,
        methods: LegacyMethods,
        throttle: Throttle,
        open_requests: OpenRequests,
        decisions: DecisionFeed,
        clock: Clock,
        calls: Background,
    ) -> None:
        self._require_session = settings.sessions.require
        self._adopts = settings.sessions.adopt_client_ids
        self._base_path = URL(settings.server.public_url or "/").raw_path.rstrip("/")
        self._sessions = sessions
        self._methods = methods
        self._throttle = throttle
        self._open_requests = open_requests
        self._decisions = decisions
        self._clock = clock
        self._calls = calls

    async def post(
        self, exchange: Exchange, version: str | None, body: Message | list[Raw]
    ) -> web.StreamResponse:
        http = exchange.http
        on_stream = bool(http.query_string) and SESSION_PARAMETER in http.query
        if isinstance(body, Request) and body.method == "initialize" and not on_stream:
            return await self._initialize(exchange, body)
        session = await self._session(exchange, http.query[SESSION_PARAMETER] if on_stream else None, version)
        if isinstance(body, list) and max(version or "", session.state.version) > versions.LAST_WITH_BATCHES:
            raise Rejection(INVALID_REQUEST, f"Revisions after {versions.LAST_WITH_BATCHES} have no batches")
        if on_stream and not (session.has_stream or session.streams_elsewhere):
            raise Rejection(
                INVALID_REQUEST, "The session's event stream has closed; connect again", status=404
            )
        requests, faults = self._sort(session, body)
        if on_stream:
            for task in self._start(exchange, session, requests, None):
                self._open_requests.adopt(exchange.open_request, task)
                self._throttle.hold(
                    exchange.reservation, self._calls.spawn(_forward(session, task, exchange.reservation))
                )
            for fault in faults:
                session.send(fault)
        if on_stream or not (requests or faults):
            return web.Response(status=202)
        with Reply(http, exchange.accepts, exchange.reservation, self._clock) as reply:
            running = self._start(exchange, session, requests, reply)
            try:
                for task in running:
                    if not task.done():
                        await end_of(task)
            except asyncio.CancelledError:  # a client's hanging up cancels nothing but a mere wait
                for task, request in running.items():
                    self._open_requests.adopt(exchange.open_request, task)
                    self._throttle.hold(exchange.reservation, task)
                    if request.method == "tasks/result" or exchange.open_request.withdrawn:
                        task.cancel()
                raise
            self._sessions.used(session)
            return await _finish(exchange, reply, running, faults, isinstance(body, list))

    async def get(self, exchange: Exchange) -> web.StreamResponse:
        if names.SESSION not in exchange.http.headers:
            return await self._http_sse(exchange)
        session = await self._session(exchange)
        with Reply(exchange.http, exchange.accepts, exchange.reservation, self._clock) as reply:
            await self._sessions.take_stream(session)
            reply.write(sse.KEEP_ALIVE)
            try:
                await self._stream(exchange, session, reply, carries_answers=False)
            finally:
                self._sessions.stream_closed(session)
            return await reply.finish(as_stream=True)

    async def delete(self, exchange: Exchange) -> web.Response:
        if names.SESSION not in exchange.http.headers:
            raise Rejection(INVALID_REQUEST, f"DELETE needs the {names.SESSION} header")
        await self._sessions.end(await self._session(exchange))
        return web.Response()

    async def _http_sse(self, exchange: Exchange) -> web.StreamResponse:
        """Revision 2024-11-05: this stream is the session, and carries every answer."""
        session = await self._sessions.create(
            exchange.principal, exchange.endpoint, SessionState(exchange.principal.id, exchange.endpoint.name)
        )
        try:
            with Reply(exchange.http, exchange.accepts, exchange.reservation, self._clock) as reply:
                await self._sessions.take_stream(session)
                # Only a path: clients refuse an endpoint on another origin than the one they called.
                path = f"{self._base_path}{exchange.http.rel_url.raw_path}?{SESSION_PARAMETER}={session.id}"
                reply.write(sse.event(b"endpoint", path.encode()))
                await self._stream(exchange, session, reply, carries_answers=True)
                return await reply.finish(as_stream=True)
        finally:
            self._calls.spawn(self._sessions.end(session), expected=(StoreError,))

    async def _stream(
        self, exchange: Exchange, session: Session, reply: Reply, *, carries_answers: bool
    ) -> None:
        # Who may hear of a decision depends on the stream's credential, which the session does not have.
        with self._decisions.notifying(
            session.caller(exchange.principal), partial(session.notify_if_newest, reply), asked=False
        ):
            await session.stream(reply, carries_answers=carries_answers)

    async def _initialize(self, exchange: Exchange, request: Request) -> web.StreamResponse:
        finish = partial(
            Reply(exchange.http, exchange.accepts, exchange.reservation, self._clock).finish,
            as_stream=exchange.accepts.names_stream,
        )
        try:
            state = negotiate(SessionState(exchange.principal.id, exchange.endpoint.name), request)
        except RpcError as error:
            return await finish(Response.failure(request.id, error))
        proposed = exchange.http.headers.get(names.SESSION) if self._adopts else None
        session = (
            await self._sessions.find(proposed, exchange.principal, exchange.endpoint) if proposed else None
        )
        if session is None:
            session = await self._sessions.create(exchange.principal, exchange.endpoint, state)
        else:
            await self._sessions.update(session, lambda old: replace(state, stream_node=old.stream_node))
        answer = Response(request.id, await self._methods.welcome(session.caller(exchange.principal)))
        return await finish(answer, headers={names.SESSION: session.id or ""})

    async def _session(
        self, exchange: Exchange, named: str | None = None, version: str | None = None
    ) -> Session:
        session_id = named or exchange.http.headers.get(names.SESSION)
        if session_id is None:
            if self._require_session:
                raise Rejection(
                    INVALID_REQUEST, f"The {names.SESSION} header is required; send initialize first"
                )
            state = SessionState(exchange.principal.id, exchange.endpoint.name, version or versions.UNSTATED)
            return self._sessions.throwaway(exchange.principal, exchange.endpoint, state)
        session = await self._sessions.find(session_id, exchange.principal, exchange.endpoint)
        if session is None:
            raise Rejection(
                INVALID_REQUEST, "Session not found or expired; send initialize again", status=404
            )
        return session

    def _sort(self, session: Session, body: Message | list[Raw]) -> tuple[list[Request], list[Response]]:
        """Act on notifications and answers. Returns the requests, and an error for each malformed member."""
        requests, faults = [], []
        for member in body if isinstance(body, list) else [body]:
            try:
                message = parse_one(member) if isinstance(member, Raw) else member
            except Rejection as rejection:
                faults.append(Response.failure(None, rejection))
                continue
            if not isinstance(message, Request):
                self._methods.receive(session, message)
            elif message.method == "initialize" and isinstance(body, list):
                faults.append(
                    Response.failure(message.id, RpcError(INVALID_REQUEST, "initialize cannot be batched"))
                )
            else:
                requests.append(message)
        return requests, faults

    def _start(
        self, exchange: Exchange, session: Session, requests: list[Request], reply: Reply | None
    ) -> dict[asyncio.Task[Response], Request]:
        size = exchange.size // max(len(requests), 1)
        return {
            session.run(
                request.id,
                self._methods.answer(session, exchange.principal, request, reply, size, exchange.reservation),
                self._calls,
            ): request
            for request in requests
        }


async def _forward(session: Session, task: asyncio.Task[Response], reservation: Reservation) -> None:
    await end_of(task)
    if task.cancelled():
        return
    answer = task.result()
    try:
        await reservation.add(reservation.lacks(size_of(answer.result or {})))
    except NoRoom as error:
        answer = unsent(answer, error)
    session.send(answer)


async def _finish(
    exchange: Exchange,
    reply: Reply,
    done: dict[asyncio.Task[Response], Request],
    faults: list[Response],
    batch: bool,
) -> web.StreamResponse:
    cancelled = RpcError(REQUEST_CANCELLED, "The request was cancelled")
    as_stream = exchange.accepts.names_stream or reply.streaming or not exchange.accepts.json
    if not batch and not (only := next(iter(done))).cancelled():
        error = only.result().error
        if error is not None and error.code == STORE_UNAVAILABLE:
            return await reply.finish(only.result(), status=503)
    if not as_stream:  # a plain body needs an answer to everything
        answers = [
            Response.failure(r.id, cancelled) if t.cancelled() else t.result() for t, r in done.items()
        ]
        return await reply.finish(answers + faults if batch else answers[0])
    answers = [task.result() for task in done if not task.cancelled()] + faults
    return await reply.finish(*answers, as_stream=True)
