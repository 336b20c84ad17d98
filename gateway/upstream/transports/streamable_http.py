"""Streamable HTTP: one POST per message, answered with JSON or with a stream of events."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gateway.base.background import Background
from gateway.base.in_flight import Reservation
from gateway.base.principal import Principal
from gateway.protocol import headers as names
from gateway.protocol import sse
from gateway.protocol.errors import Rejection, quoted
from gateway.protocol.fields import encode
from gateway.protocol.lines import Oversized
from gateway.protocol.messages import Message, Notification, Request, RequestId, Response, parse_mending
from gateway.protocol.versions import MODERN
from gateway.upstream.errors import OutcomeUnknown, SessionLost, UpstreamError
from gateway.upstream.transports.channel import TOO_LARGE
from gateway.upstream.transports.contract import Headers, Peer
from gateway.upstream.transports.http_client import HttpClient, status_error
from gateway.upstream.transports.http_pool import Broken, HttpResponse
from gateway.upstream.transports.inflow import ArrivingMessage, pause_after

MAX_FRUITLESS_RESUMES = 3
RESUME_SECONDS = 0.25  # unless the server names its own delay
CLOSE_SECONDS = 2

_POST = {"Content-Type": "application/json", "Accept": f"application/json, {sse.CONTENT_TYPE}"}
_FORGOTTEN = "has forgotten its session"
_GET = {"Accept": sse.CONTENT_TYPE}


class StreamableHttp:
    multiplexed = False
    alive = True

    def __init__(self, client: HttpClient, owner: Callable[[], Principal], background: Background) -> None:
        self.peer: Peer | None = None
        self._client = client
        self._owner = owner
        self._background = background
        self._session: dict[str, str] = {}  # the header, once a legacy server has named a session
        self._version: dict[str, str] = {}
        self._listened_to: str | None = None

    @property
    def session(self) -> str | None:
        return self._session.get(names.SESSION)

    def use_session(self, session: str | None, headers: Headers) -> None:
        self._session, self._version = {names.SESSION: session} if session else {}, dict(headers)

    async def request(
        self,
        request: Request,
        headers: Headers,
        principal: Principal | None = None,
        reservation: Reservation | None = None,
    ) -> Response:
        principal = principal or self._owner()
        response = await self._client.open(
            principal, "POST", {**_POST, **self._session, **headers}, encode(request)
        )
        if request.method == "initialize" and response.status == 200 and names.SESSION in response.headers:
            self._session = {names.SESSION: response.headers[names.SESSION]}
        with ArrivingMessage(self._client.in_flight, principal.id) as arriving:
            if response.is_stream:
                answer = await self._follow(response, request.id, headers, principal, arriving)
            else:
                with response:
                    body = await response.read(self._client.limit, arriving)
                answer = self._answer(response.status, body, request.id)
            arriving.finish(reservation)
        if response.status != 200 and self._blames_session(response.status, answer):
            await self._confirm_session(request, headers, principal)
        return answer

    async def _confirm_session(self, refused: Request, headers: Headers, principal: Principal) -> None:
        """An error with our id may be a tool's own, after it ran. A ping shows if the session is gone."""
        if refused.method == "ping":
            raise SessionLost(_FORGOTTEN)
        try:
            await self.request(Request(f"{refused.id}-ping", "ping"), headers, principal)
        except SessionLost:
            raise
        except UpstreamError:
            pass

    async def send(
        self, message: Notification | Response, headers: Headers, principal: Principal | None = None
    ) -> None:
        self._version, headers = dict(headers), {**_POST, **self._session, **headers}
        with await self._client.open(principal or self._owner(), "POST", headers, encode(message)) as reply:
            if reply.status >= 300:
                raise self._failure(reply.status)

    async def listen(self, headers: Headers, opened: Callable[[], None]) -> bool:
        resume = {"Last-Event-ID": self._listened_to} if self._listened_to else {}
        self._listened_to = None
        headers = {**_GET, **self._session, **headers, **resume}
        with await self._client.open(self._owner(), "GET", headers) as response:
            if not response.is_stream:
                if resume or response.status == 409 or response.status >= 500:
                    return True  # worth another try
                if response.status in (400, 404):
                    raise self._failure(response.status)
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
                            self._pass_on(_message(event), None)
                    await pause_after(len(events), started)
                    await arriving.grow_to(parser.unfinished)
            self._listened_to = _resume_point(parser)
        return True

    async def close(self) -> None:
        session, self._session = self._session, {}
        if session:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    (await self._client.open(self._owner(), "DELETE", session | self._version)).release()

    def _answer(self, status: int, body: bytearray, request_id: RequestId) -> Response:
        try:
            message = parse_mending(body)
        except Rejection as error:
            if status == 200:
                raise OutcomeUnknown(f"sent an unreadable message ({error.message})") from None
            raise self._failure(status) from None
        if not isinstance(message, Response):
            raise OutcomeUnknown("answered with something other than a response")
        if message.id == request_id and status == 200:
            return message
        if message.error is None:
            raise OutcomeUnknown("answered another request") if status == 200 else self._failure(status)
        if message.id == request_id or status == 200:
            return message
        if self._blames_session(status, message):
            raise SessionLost(_FORGOTTEN, status)
        raise status_error(status, f": {quoted(message.error.message)}")

    def _blames_session(self, status: int, answer: Response) -> bool:
        # Many servers answer 400 rather than 404 for a session they do not know.
        said = answer.error.message.lower() if answer.error else ""
        return bool(self._session) and (status == 404 or (status == 400 and "session" in said))

    def _failure(self, status: int) -> UpstreamError:
        return (
            SessionLost(_FORGOTTEN, status)
            if self._session and status in (400, 404)
            else status_error(status)
        )

    async def _follow(
        self,
        response: HttpResponse,
        request_id: RequestId,
        headers: Headers,
        principal: Principal,
        arriving: ArrivingMessage,
    ) -> Response:
        """Read a request's stream up to its response, resuming it where a legacy server allows that."""
        last_id, delay, fruitless = None, RESUME_SECONDS, 0
        stream: HttpResponse | None = response
        while True:
            parser = sse.EventParser(self._client.limit)
            if stream is not None and (
                answer := await self._read_stream(stream, parser, request_id, arriving)
            ):
                return answer
            reached = _resume_point(parser) or last_id
            fruitless = fruitless + 1 if reached == last_id else 0
            last_id, delay = reached, parser.retry or delay
            if last_id is None or fruitless >= MAX_FRUITLESS_RESUMES or headers.get(names.VERSION) == MODERN:
                raise OutcomeUnknown("ended its stream without an answer")
            await asyncio.sleep(delay)
            stream = await self._reopen(
                principal, {**_GET, **self._session, **headers, "Last-Event-ID": last_id}
            )

    async def _reopen(self, principal: Principal, headers: Headers) -> HttpResponse | None:
        with suppress(UpstreamError):
            response = await self._client.open(principal, "GET", headers)
            if response.is_stream:
                return response
            response.release()
        return None

    async def _read_stream(
        self,
        response: HttpResponse,
        parser: sse.EventParser,
        request_id: RequestId,
        arriving: ArrivingMessage,
    ) -> Response | None:
        answer, size = None, 0
        try:
            while answer is None and (chunk := await response.next_chunk()):
                started, events = time.perf_counter(), parser.feed(chunk)
                # An event that never ends is refused at the limit, not at the timeout.
                if (size := 0 if events else size + len(chunk)) > 2 * self._client.limit + 4096:
                    raise OutcomeUnknown(TOO_LARGE)
                for event in events:
                    message = _message(event)
                    if isinstance(message, Response) and message.id in (request_id, None):
                        answer = message
                        break
                    arriving.finish(None)
                    self._pass_on(message, request_id)
                if answer is None:
                    await pause_after(len(events), started)
                    await arriving.grow_to(parser.unfinished)
        except Broken:
            pass
        finally:
            if answer is None or response.has_arrived:
                response.release()
            else:
                self._background.spawn(_finish(response))
        return answer

    def _pass_on(self, message: Message | None, during: RequestId | None) -> None:
        if self.peer is not None and isinstance(message, Request | Notification):
            self.peer.receive(self, message, during)


def _message(event: sse.SseEvent) -> Message | None:
    if event.name != "message":
        return None
    if isinstance(event.data, Oversized):
        raise OutcomeUnknown(TOO_LARGE)
    try:
        return parse_mending(event.data)
    except Rejection as error:
        raise OutcomeUnknown(f"sent an unreadable message ({error.message})") from None


def _resume_point(parser: sse.EventParser) -> str | None:
    return parser.last_id if parser.last_id and parser.last_id.isprintable() else None


async def _finish(response: HttpResponse) -> None:
    """Wait for the end of an answered stream, so that its connection can be used again."""
    with response, suppress(TimeoutError, Broken):
        async with asyncio.timeout(CLOSE_SECONDS):
            await response.next_chunk()
