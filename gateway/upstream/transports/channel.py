"""Matches responses to requests on a single two-way channel."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import structlog

from gateway.base.in_flight import NoRoom, Reservation
from gateway.base.principal import Principal
from gateway.protocol.errors import Rejection
from gateway.protocol.lines import LineSplitter, Oversized
from gateway.protocol.messages import Message, Notification, Request, RequestId, Response, parse_mending
from gateway.protocol.sse import EventParser
from gateway.upstream.errors import OutcomeUnknown, SessionLost
from gateway.upstream.transports.contract import Headers, Peer
from gateway.upstream.transports.inflow import ArrivingMessage, no_room

log = structlog.get_logger()

TOO_LARGE = "sent a message larger than limits.response_bytes"
MAX_NOISE_LOGGED = 5
_ID = re.compile(rb'"id"\s*:\s*(\d{1,18})')


class Channel(ABC):
    multiplexed = True
    session = None

    def __init__(self, upstream: str, arriving: ArrivingMessage) -> None:
        self.peer: Peer | None = None
        self._upstream = upstream
        self._pending: dict[RequestId | None, asyncio.Future[Response]] = {}
        self._reservations: dict[RequestId | None, Reservation | None] = {}
        self._arriving = arriving
        self._discarded_because = TOO_LARGE
        self._end: str | None = None
        self._noise = 0

    @property
    def alive(self) -> bool:
        return self._end is None

    def use_session(self, session: str | None, headers: Headers) -> None:  # noqa: B027
        """A channel is its own session."""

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
            raise SessionLost(self._end)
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
            message = parse_mending(data)
        except Rejection as error:
            self._unreadable(Oversized.of(data), f"sent an unreadable message ({error.message})")
            return
        if isinstance(message, Request | Notification):
            if self.peer is not None:
                self.peer.receive(self, message, None)
        elif (answer := self._pending.get(message.id)) and not answer.done():
            if self._arriving.is_too_much_for(reservation := self._reservations[message.id]):
                answer.set_exception(no_room(NoRoom()))
                return
            self._arriving.finish(reservation)
            answer.set_result(message)

    def _unreadable(self, data: Oversized, reason: str) -> None:
        """Fail only the request that the message was meant for. SDKs write the id first or last,
        and ours are long random numbers, so one found at either end is no accident."""
        for found in _ID.findall(data.edges):
            if (answer := self._pending.get(int(found))) and not answer.done():
                answer.set_exception(OutcomeUnknown(reason))
                return
        self._noise += 1
        if self._noise <= MAX_NOISE_LOGGED:
            text = data.edges[: len(data.edges) // 2].decode(errors="replace")
            log.warning("ignored upstream output", upstream=self._upstream, reason=reason, text=text)

    def _ended(self, reason: str) -> None:
        if self._end is not None:
            return
        self._end = reason
        for answer in self._pending.values():
            if not answer.done():
                answer.set_exception(OutcomeUnknown(reason))
        if self.peer is not None:
            self.peer.ended(self, reason)
