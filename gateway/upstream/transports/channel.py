"""Matches responses to requests on a single two-way channel."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import structlog

from gateway.base.in_flight import NoRoom, Reservation
from gateway.base.principal import Principal
from gateway.protocol.errors import Rejection
from gateway.protocol.lenient import is_broken_response, read_messages
from gateway.protocol.lines import LineSplitter, Oversized
from gateway.protocol.messages import Message, Request, RequestId, Response
from gateway.protocol.sse import EventParser
from gateway.upstream.errors import OutcomeUnknown, SessionLost, UpstreamError
from gateway.upstream.transports.contract import Headers, Mask, Peer, Resumable
from gateway.upstream.transports.inflow import ArrivingMessage, no_room
from gateway.upstream.transports.last_output import LastOutput

log = structlog.get_logger()

TOO_LARGE = "sent a message larger than limits.response_bytes"
MAX_NOISE_LOGGED = 5
MAX_OUTPUT_LINE = 8192
_ASKED_OF_CLIENTS = ("elicitation/create", "sampling/createMessage", "roots/list")
_ID = re.compile(rb'"id"\s*:\s*(\d{1,18})')


def unreadable(rejection: Rejection) -> str:
    return f"sent an unreadable message ({rejection.message})"


class Channel(ABC):
    multiplexed = True
    session = None

    def __init__(self, upstream: str, arriving: ArrivingMessage, mask: Mask) -> None:
        self.peer: Peer | None = None
        self.responses = 0
        self._upstream = upstream
        self._pending: dict[RequestId | None, asyncio.Future[Response]] = {}
        self._reservations: dict[RequestId | None, Reservation | None] = {}
        self._arriving = arriving
        self._mask = mask
        self._discarded_because = TOO_LARGE
        self._end: UpstreamError | None = None
        self._output = LastOutput()
        self._noise = 0

    @property
    def alive(self) -> bool:
        return self._end is None

    def resumable(self, version: str) -> None:
        return None

    def resume(self, resumable: Resumable | None) -> None:  # noqa: B027
        """A channel is its own session."""

    def explain(self, error: UpstreamError) -> None:
        self._output.explain(error)

    @abstractmethod
    async def _write(self, message: Message) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def request(
        self,
        request: Request,
        headers: Headers,
        principal: Principal | None = None,
        reservation: Reservation | None = None,
    ) -> Response:
        answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self._pending[request.id], self._reservations[request.id] = answer, reservation
        try:
            await self.send(request, headers)
            return await answer
        finally:
            del self._pending[request.id], self._reservations[request.id]
            if not answer.cancel() and not answer.cancelled():
                answer.exception()  # if the write failed first, this one is not worth reporting too

    async def send(self, message: Message, headers: Headers, principal: Principal | None = None) -> None:
        if self._end is not None:
            raise self._lost()
        await self._write(message)

    async def listen(self, headers: Headers, opened: Callable[[], None]) -> bool:
        return False

    async def _wait_for_room(self, parser: LineSplitter | EventParser) -> None:
        try:
            await self._arriving.grow_to(parser.unfinished)
        except OutcomeUnknown as error:
            parser.discard()
            self._arriving.finish(None)
            self._discarded_because = str(error)

    def _incoming(self, messages: Sequence[bytearray | Oversized]) -> int:
        """Returns their number."""
        for data in filter(None, messages):
            with self._arriving:
                self._deliver(data)
        return len(messages)

    def _deliver(self, data: bytearray | Oversized) -> None:
        if isinstance(data, Oversized):
            self._unreadable(data, self._discarded_because)
            self._discarded_because = TOO_LARGE
            return
        try:
            messages = read_messages(data := self._mask(data))
        except Rejection as error:
            self._unreadable(data, unreadable(error))
            return
        for message in messages:
            if isinstance(message, Response):
                self._answered(message)
            # One of our own requests, which a server has printed, must not be answered.
            elif self.peer is not None and not (isinstance(message, Request) and self._is_echo(message)):
                self.peer.receive(self, message, None)

    def _is_echo(self, request: Request) -> bool:
        return request.id in self._pending and request.method not in _ASKED_OF_CLIENTS

    def _answered(self, response: Response) -> None:
        self.responses += 1
        if (answer := self._pending.get(response.id)) and not answer.done():
            if self._arriving.is_too_much_for(reservation := self._reservations[response.id]):
                answer.set_exception(no_room(NoRoom()))
                return
            self._arriving.finish(reservation)
            answer.set_result(response)

    def _unreadable(self, data: bytearray | Oversized, reason: str) -> None:
        """Fail only the request that a broken response was meant for. SDKs write the id first or last,
        and ours are long random numbers, so one found at either end is no accident."""
        edges = (data if isinstance(data, Oversized) else Oversized.of(data)).edges
        for found in _ID.findall(edges) if is_broken_response(data) else ():
            if (answer := self._pending.get(int(found))) and not answer.done():
                answer.set_exception(OutcomeUnknown(reason))
                return
        self._output.add(text := line_text(data))
        self._noise += 1
        if self._noise <= MAX_NOISE_LOGGED:
            log.warning("ignored upstream output", upstream=self._upstream, reason=reason, text=text)

    def _lost(self) -> UpstreamError:
        assert self._end is not None
        return SessionLost(str(self._end)).like(self._end)

    def _ended(self, reason: UpstreamError | str) -> None:
        if self._end is not None:
            return
        self._end = UpstreamError(reason) if isinstance(reason, str) else reason
        self.explain(self._end)
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(OutcomeUnknown(str(reason)).like(self._end))
        if self.peer is not None:
            self.peer.ended(self, self._end)


def line_text(line: bytearray | Oversized) -> str:
    if isinstance(line, Oversized) or len(line) > MAX_OUTPUT_LINE:
        return "[a long line]"
    return line.decode(errors="replace")
