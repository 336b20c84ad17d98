"""Reads the events that answer one POST of Streamable HTTP, up to its response."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from gateway.base.background import Background
from gateway.protocol import sse
from gateway.protocol.errors import Rejection
from gateway.protocol.lenient import is_broken_response, read_messages
from gateway.protocol.lines import Oversized
from gateway.protocol.messages import Message, Notification, Request, RequestId, Response
from gateway.upstream.errors import OutcomeUnknown
from gateway.upstream.transports.channel import TOO_LARGE, unreadable
from gateway.upstream.transports.contract import Mask
from gateway.upstream.transports.http_pool import Broken, HttpResponse
from gateway.upstream.transports.inflow import ArrivingMessage, pause_after

MAX_FRUITLESS_RESUMES = 3
RESUME_SECONDS = 0.25  # unless the server names its own delay
END_SECONDS = 2
ANOTHER_ID = "answered with the id of another request"


class RequestStream:
    def __init__(
        self,
        request: Request,
        limit: int,
        arriving: ArrivingMessage,
        mask: Mask,
        pass_on: Callable[[Request | Notification, RequestId], None],
        background: Background,
    ) -> None:
        self._id = request.id
        self._is_handshake = request.method in ("initialize", "server/discover")
        self._limit = limit
        self._arriving = arriving
        self._mask = mask
        self._pass_on = pass_on
        self._background = background
        self._fault = "ended its stream without an answer"

    async def follow(
        self, stream: HttpResponse | None, reopen: Callable[[str], Awaitable[HttpResponse | None]] | None
    ) -> Response:
        """`reopen` resumes it after an event's id, where the revision allows that."""
        last_id, delay, fruitless = None, RESUME_SECONDS, 0
        while True:
            parser = sse.EventParser(self._limit)
            if stream is not None and (answer := await self._read(stream, parser)):
                return answer
            reached = resume_point(parser) or last_id
            fruitless = fruitless + 1 if reached == last_id else 0
            last_id, delay = reached, parser.retry or delay
            if last_id is None or fruitless >= MAX_FRUITLESS_RESUMES or reopen is None:
                raise OutcomeUnknown(self._fault)
            await asyncio.sleep(delay)
            stream = await reopen(last_id)

    async def _read(self, stream: HttpResponse, parser: sse.EventParser) -> Response | None:
        answer, size = None, 0
        try:
            while answer is None and (chunk := await stream.next_chunk()):
                started, events = time.perf_counter(), parser.feed(chunk)
                # An event that never ends is refused at the limit, not at the timeout.
                if (size := 0 if events else size + len(chunk)) > 2 * self._limit + 4096:
                    raise OutcomeUnknown(TOO_LARGE)
                if (answer := self._take(events)) is None:
                    await pause_after(len(events), started)
                    await self._arriving.grow_to(parser.unfinished)
            if answer is None:
                with suppress(OutcomeUnknown):  # its last event may lack only the blank line
                    answer = self._take(parser.finish())
        except Broken:
            pass
        finally:
            if answer is None or stream.has_arrived:
                stream.release()
            else:
                self._background.spawn(_finish(stream))
        return answer

    def _take(self, events: Sequence[sse.SseEvent]) -> Response | None:
        for event in events:
            if event.name == "endpoint" and self._is_handshake:
                error = OutcomeUnknown("answered as a server on HTTP+SSE does")
                error.speaks_sse = True
                raise error
            for message in messages_in(event, self._mask):
                if not isinstance(message, Response):
                    self._pass_on(message, self._id)
                elif message.id in (self._id, None):
                    return message
                else:  # a server that mixes up its streams would be giving us someone else's result
                    self._fault = ANOTHER_ID
            self._arriving.finish(None)
        return None


def messages_in(event: sse.SseEvent, mask: Mask) -> Sequence[Message]:
    """Empty for a keep-alive, a log line and the like. Raises for a response that cannot be read."""
    if event.name != "message":
        return ()
    try:
        if not isinstance(event.data, Oversized):
            return read_messages(mask(event.data))
        reason = TOO_LARGE
    except Rejection as error:
        reason = unreadable(error)
    if is_broken_response(event.data):
        raise OutcomeUnknown(reason)
    return ()


def resume_point(parser: sse.EventParser) -> str | None:
    return parser.last_id if parser.last_id and parser.last_id.isprintable() else None


async def _finish(stream: HttpResponse) -> None:
    """Wait for the end of an answered stream, so that its connection can be used again."""
    with stream, suppress(TimeoutError, Broken):
        async with asyncio.timeout(END_SECONDS):
            await stream.next_chunk()
