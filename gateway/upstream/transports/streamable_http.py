"""Streamable HTTP: one POST per message, answered with JSON or with a stream of events."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gateway import __version__
from gateway.base.background import Background
from gateway.base.in_flight import Reservation
from gateway.base.principal import Principal
from gateway.protocol import headers as names
from gateway.protocol import sse
from gateway.protocol.errors import Rejection, quoted
from gateway.protocol.fields import encode, fields_of
from gateway.protocol.lenient import read_messages
from gateway.protocol.messages import Message, Notification, Request, RequestId, Response
from gateway.upstream.errors import OutcomeUnknown, SessionLost, UpstreamError
from gateway.upstream.transports.channel import unreadable
from gateway.upstream.transports.contract import Headers, Peer, Resumable, request_ids
from gateway.upstream.transports.cookies import Cookies
from gateway.upstream.transports.http_client import HttpClient, status_error
from gateway.upstream.transports.http_pool import HttpResponse
from gateway.upstream.transports.inflow import ArrivingMessage, pause_after
from gateway.upstream.transports.lost_sessions import FailedRequest, is_lost
from gateway.upstream.transports.request_stream import ANOTHER_ID, RequestStream, messages_in, resume_point

CLOSE_SECONDS = 2
CONFIRM_SECONDS = 5
SHOWN_BYTES = 4096  # more than masking keeps, so that this cut never halves a secret
# Most servers that say 202 to a request never answer it. One that has, on its GET stream, gets `timeout`.
ACCEPTED_SECONDS = 3

_POST = {"Content-Type": "application/json", "Accept": f"application/json, {sse.CONTENT_TYPE}"}
_FORGOTTEN = "has forgotten its session"
_GET = {"Accept": sse.CONTENT_TYPE}


class StreamableHttp:
    multiplexed = False
    alive = True
    responses = 0

    def __init__(self, client: HttpClient, owner: Callable[[], Principal], background: Background) -> None:
        self.peer: Peer | None = None
        self._client = client
        self._owner = owner
        self._background = background
        # Only a legacy session has these. All callers share a modern transport, so it keeps nothing.
        self._cookies: Cookies | None = None
        self._session: dict[str, str] = {}  # the header, once the server has named a session
        self._version: dict[str, str] = {}
        self._listened_to: str | None = None
        self._awaited: dict[RequestId | None, tuple[asyncio.Future[Response], Reservation | None]] = {}

    @property
    def session(self) -> str | None:
        return self._session.get(names.SESSION)

    def resumable(self, version: str) -> Resumable | None:
        cookies = self._cookies.pairs(self._client.url) if self._cookies else ()
        return Resumable(self.session, version, cookies) if self.session else None

    def resume(self, resumable: Resumable | None) -> None:
        self._session, self._cookies = {}, Cookies()
        if resumable is not None:
            self._session, self._version = (
                {names.SESSION: resumable.session},
                {names.VERSION: resumable.version},
            )
            self._cookies.take(resumable.cookies, self._client.url)

    def explain(self, error: UpstreamError) -> None:
        """An HTTP server says all that it has to in its response."""

    async def request(
        self,
        request: Request,
        headers: Headers,
        principal: Principal | None = None,
        reservation: Reservation | None = None,
    ) -> Response:
        principal = principal or self._owner()
        if request.method in ("initialize", "server/discover"):  # detection may try both on one transport
            self._session, self._cookies = {}, Cookies() if request.method == "initialize" else None
        if self._cookies is None or request.method == "initialize":
            return (await self._post(request, headers, principal, reservation))[1]
        self._awaited[request.id] = asyncio.get_running_loop().create_future(), reservation
        try:
            status, answer = await self._post(request, headers, principal, reservation)
        except UpstreamError as error:
            if error.status is not None and not (error.challenge and error.needs_connection):
                await self._check_session(
                    request, FailedRequest(error.status, error.said), headers, principal, error
                )
            raise
        finally:
            del self._awaited[request.id]
        if answer.error is not None:
            await self._check_session(
                request, FailedRequest(status, answer.error.message, True), headers, principal
            )
        return answer

    async def _post(
        self, request: Request, headers: Headers, principal: Principal, reservation: Reservation | None
    ) -> tuple[int, Response]:
        response = await self._client.open(
            principal, "POST", {**_POST, **self._session, **headers}, self._cookies, encode(request)
        )
        if self._cookies and response.status < 300 and (session := response.headers.get(names.SESSION)):
            self._session = {names.SESSION: session}
        with ArrivingMessage(self._client.in_flight, principal.id) as arriving:
            if response.is_stream:
                stream = RequestStream(
                    request,
                    self._client.limit,
                    arriving,
                    self._client.masked,
                    self._pass_on,
                    self._background,
                )
                reopen = partial(self._reopen, principal, headers) if self._cookies else None
                answer = await stream.follow(response, reopen)
            else:
                with response:
                    body = await response.read(self._client.limit, arriving)
                if response.status == 202 and not body.startswith(b"{") and request.id in self._awaited:
                    return response.status, await self._answer_on_get(request.id)
                answer = self._answer_in(response, self._client.masked(body), request.id)
            arriving.finish(reservation)
        return response.status, answer

    def _answer_in(self, response: HttpResponse, body: bytearray, request_id: RequestId) -> Response:
        status, is_success = response.status, response.status < 300
        try:
            messages = read_messages(body)
        except Rejection as rejection:
            error = OutcomeUnknown(unreadable(rejection)) if is_success and body else status_error(status)
            if body and not body.lstrip().startswith(b"<"):  # a web page would say little
                error.detail = f"It said: {body[:SHOWN_BYTES].decode(errors='replace').strip()}"
            raise error from None
        answer = None
        for message in messages:
            if not isinstance(message, Response):
                self._pass_on(message, request_id)
            elif answer is None or answer.id != request_id:
                answer = message
        if answer is None:
            raise OutcomeUnknown("answered with something other than a response")
        if answer.error is None:
            if is_success and answer.id == request_id:
                return answer
            raise OutcomeUnknown(ANOTHER_ID if is_success else f"sent a result under HTTP {status}")
        if is_success or answer.id == request_id:
            return answer
        error = status_error(status, f": {quoted(answer.error.message)}")
        error.said = answer.error.message
        raise error

    async def _answer_on_get(self, request_id: RequestId) -> Response:
        answer, _ = self._awaited[request_id]
        await asyncio.wait([answer], timeout=ACCEPTED_SECONDS)
        if not answer.done() and not self._client.answers_on_get:
            raise OutcomeUnknown("accepted the request (HTTP 202) and sent no answer")
        return await answer

    async def _check_session(
        self,
        request: Request,
        failure: FailedRequest,
        headers: Headers,
        principal: Principal,
        cause: UpstreamError | None = None,
    ) -> None:
        """If the session is lost, raises SessionLost. If the request may have run even so, only the next
        gets a new session."""

        async def attempt(method: str) -> FailedRequest | None:
            try:
                async with asyncio.timeout(CONFIRM_SECONDS):
                    status, answer = await self._post(
                        Request(next(request_ids), method), headers, principal, None
                    )
            except TimeoutError:
                return None
            except UpstreamError as error:
                return FailedRequest(error.status, error.said) if error.status else None
            return FailedRequest(status, answer.error.message, True) if answer.error else None

        if not (self._session or failure.blames_handshake) or not await is_lost(
            request.method, failure, attempt, self._opens_anew
        ):
            return
        lost = SessionLost(_FORGOTTEN, failure.status, detail=failure.said and f"It said: {failure.said}")
        if cause and failure.status in (401, 403):  # if a new session fares no better, that is the cause
            lost = SessionLost(str(cause)).like(cause)
        if failure.did_not_run:
            raise lost
        if self.peer is not None:
            self.peer.ended(self, lost)

    async def _opens_anew(self) -> bool:
        about = {"name": "mcp-gateway", "version": __version__}
        params = fields_of(
            protocolVersion=self._version.get(names.VERSION), capabilities={}, clientInfo=about
        )
        other = StreamableHttp(self._client, self._owner, self._background)
        try:
            async with asyncio.timeout(CONFIRM_SECONDS):
                return (
                    await other.request(Request(next(request_ids), "initialize", params), {})
                ).error is None
        except (UpstreamError, TimeoutError):
            return False
        finally:
            self._background.spawn(other.close())

    async def send(
        self, message: Notification | Response, headers: Headers, principal: Principal | None = None
    ) -> None:
        self._version, headers = dict(headers), {**_POST, **self._session, **headers}
        principal = principal or self._owner()
        with await self._client.open(principal, "POST", headers, self._cookies, encode(message)) as reply:
            if reply.status >= 300:
                raise status_error(reply.status)

    async def listen(self, headers: Headers, opened: Callable[[], None]) -> bool:
        resume = {"Last-Event-ID": self._listened_to} if self._listened_to else {}
        self._listened_to = None
        headers = {**_GET, **self._session, **headers, **resume}
        with await self._client.open(self._owner(), "GET", headers, self._cookies) as response:
            if not response.is_stream:
                if resume or response.status == 409 or response.status >= 500:
                    return True  # worth another try
                if response.status in (400, 404):
                    raise SessionLost(_FORGOTTEN, response.status)
                return False
            opened()
            parser = sse.EventParser(self._client.limit)
            with (
                suppress(OutcomeUnknown),
                ArrivingMessage(self._client.in_flight, self._owner().id) as arriving,
            ):
                while chunk := await response.next_chunk():
                    started, events = time.perf_counter(), parser.feed(chunk)
                    for event in events:
                        with suppress(OutcomeUnknown), arriving:
                            for message in messages_in(event, self._client.masked):
                                self._heard(message, arriving)
                    await pause_after(len(events), started)
                    await arriving.grow_to(parser.unfinished)
            self._listened_to = resume_point(parser)
        return True

    async def close(self) -> None:
        session, self._session = self._session, {}
        if session:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    headers = session | self._version
                    (await self._client.open(self._owner(), "DELETE", headers, self._cookies)).release()

    async def _reopen(self, principal: Principal, headers: Headers, last_id: str) -> HttpResponse | None:
        headers = {**_GET, **self._session, **headers, "Last-Event-ID": last_id}
        with suppress(UpstreamError):
            response = await self._client.open(principal, "GET", headers, self._cookies)
            if response.is_stream:
                return response
            response.release()
        return None

    def _heard(self, message: Message, arriving: ArrivingMessage) -> None:
        if not isinstance(message, Response):
            self._pass_on(message, None)
            return
        self._client.answers_on_get = True
        answer, reservation = self._awaited.get(message.id, (None, None))
        if answer is not None and not answer.done():
            arriving.finish(reservation)
            answer.set_result(message)

    def _pass_on(self, message: Request | Notification, during: RequestId | None) -> None:
        if self.peer is not None:
            self.peer.receive(self, message, during)
