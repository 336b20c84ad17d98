"""The HTTP response to one request: a plain body, unless something has to be sent before the answer."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import structlog
from aiohttp import web

from gateway.base.clock import Clock, Timer
from gateway.base.in_flight import UNCOUNTED_BYTES, NoRoom, Reservation
from gateway.http.bodies import STREAM
from gateway.http.prebuilt import FixedHeaders, PrebuiltResponse
from gateway.protocol import sse
from gateway.protocol.call import refusal_error
from gateway.protocol.classify import Accepts
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import encode
from gateway.protocol.messages import Notification, Response

log = structlog.get_logger()

KEEP_ALIVE_SECONDS = 15.0
# A reader is dropped if it falls further behind than this in notifications and other small messages.
MAX_UNSENT_NOTIFICATION_BYTES = 4 << 20
FINISH_SECONDS = 120.0
STALL_SECONDS = 3.0  # without progress, after which a reader is dropped if its bytes are wanted
RECHECK_SECONDS = 0.5
MAX_PLAIN_BYTES = 64 << 10  # the kernel takes this much at once
SLICE_BYTES = 256 << 10  # more is written in slices, since each write is copied on its way out

_STREAM_HEADERS = FixedHeaders(
    {"Content-Type": sse.RESPONSE_TYPE, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
)
_JSON_HEADERS = FixedHeaders({"Content-Type": "application/json"})


class Reply:
    """Use in a `with` block. No header is sent before the first event or keep-alive, so until
    then the answer can still choose the status."""

    def __init__(
        self, request: web.Request, accepts: Accepts, reservation: Reservation, clock: Clock
    ) -> None:
        self._request = request
        self._accepts = accepts
        self._reservation = reservation
        self._clock = clock
        self._open = accepts.stream
        self._ended = False
        self._stream: web.StreamResponse | None = None
        self._unsent: list[bytes] = []
        self._unsent_bytes = self._notification_bytes = 0  # of those that are still queued
        self._counted = 0  # of those, in the reservation
        self._writer: asyncio.Task[None] | None = None
        self._stall: Timer | None = None

    def __enter__(self) -> "Reply":
        self._timer = self._clock.call_about(KEEP_ALIVE_SECONDS, self._keep_alive)
        return self

    def __exit__(self, *_: object) -> None:
        self._open, self._ended = False, True
        self._timer.cancel()
        if self._writer is not None:
            self._writer.cancel()

    @property
    def streaming(self) -> bool:
        return self._stream is not None

    def is_awaited(self) -> bool:
        return not self._ended

    def send(self, message: Any) -> bool:
        """Queue an event. False if the client takes no stream, or has gone."""
        log.debug("event", message=message)
        return self._open and self.write(sse.frame(message), isinstance(message, Notification))

    def write(self, data: bytes, is_notification: bool = False) -> bool:
        """Nothing here can wait for room, so a reader that has fallen behind is dropped instead."""
        if self._open and self._unsent and self._is_too_far_behind(len(data), is_notification):
            self._drop_slow_reader()
        if not self._open:
            return False
        if self._unsent_bytes + len(data) > UNCOUNTED_BYTES:
            self._counted += len(data)
            self._reservation.add_at_once(len(data))
        self._notification_bytes += len(data) * (is_notification or len(data) <= UNCOUNTED_BYTES)
        self._queue(data)
        return True

    async def finish(
        self,
        *answers: Any,
        status: int = 200,
        as_stream: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> web.StreamResponse:
        """Each answer is an event on a stream. A plain body takes exactly one."""
        log.debug("response", status=status, message=answers)
        framed = self._stream is not None or (status == 200 and (as_stream or not self._accepts.json))
        own = _STREAM_HEADERS if framed else _JSON_HEADERS
        headers = {**own, **headers} if headers else own
        body = partial(_frames, answers) if framed else partial(encode, *answers)
        try:
            return await self.finish_with(body, status, headers)
        except NoRoom as error:
            failures = [
                [unsent(each, error) for each in answer]
                if isinstance(answer, list)
                else unsent(answer, error)
                for answer in answers
            ]
            return await self.finish(*failures, status=status, as_stream=as_stream, headers=headers)

    async def finish_with(
        self, make_body: Callable[[], bytes], status: int, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        """Raises NoRoom, with nothing of the body sent."""
        body = make_body()
        if len(body) > MAX_PLAIN_BYTES:
            # What came from an upstream is counted already, but for its last chunk.
            if (lacking := self._reservation.lacks(len(body))) <= 2 * SLICE_BYTES:
                self._reservation.add_at_once(lacking)
            else:
                del body
                await self._reservation.add(lacking)
                body = make_body()
        elif self._stream is None:
            if status == 200 and isinstance(headers, FixedHeaders) and PrebuiltResponse.suits(self._request):
                return PrebuiltResponse(self._request, headers, body)
            return web.Response(body=body, status=status, headers=headers)
        if self._stream is None:
            self._stream = self._request[STREAM] = web.StreamResponse(status=status, headers=headers)
            self._stream.content_length, self._open = len(body), True
        if self._open:
            self._queue(body)
        self._open = False
        if self._writer is not None and (await asyncio.wait([self._writer], timeout=FINISH_SECONDS))[1]:
            self._drop()
        return self._stream

    def _is_too_far_behind(self, size: int, is_notification: bool) -> bool:
        if is_notification or size <= UNCOUNTED_BYTES:
            allowed = SLICE_BYTES if self._reservation.is_over else MAX_UNSENT_NOTIFICATION_BYTES
            return self._notification_bytes > allowed
        return self._reservation.principals_share > 1  # a large answer has had its turn on its way here

    def _queue(self, data: bytes) -> None:
        if self._stream is None:
            self._stream = self._request[STREAM] = web.StreamResponse(headers=_STREAM_HEADERS)
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._writer is None:
            self._writer = asyncio.create_task(self._write_unsent(self._stream))

    def _keep_alive(self) -> None:
        if self.write(sse.KEEP_ALIVE):
            self._timer = self._clock.call_later(KEEP_ALIVE_SECONDS, self._keep_alive)

    async def _write_unsent(self, stream: web.StreamResponse) -> None:
        try:
            await stream.prepare(self._request)
            while self._unsent:
                queued, counted = self._unsent, self._counted
                if self._unsent_bytes <= SLICE_BYTES:
                    queued = [b"".join(queued)]
                self._unsent, self._unsent_bytes, self._notification_bytes, self._counted = [], 0, 0, 0
                for data in queued:
                    for start in range(0, len(data), SLICE_BYTES):
                        self._watch_for_stall()
                        await stream.write(data[start : start + SLICE_BYTES])
                self._reservation.remove(counted)
        except ConnectionError:
            self._drop()
        finally:
            self._writer = None
            if self._stall is not None:
                self._stall.cancel()

    def _watch_for_stall(self, delay: float = STALL_SECONDS) -> None:
        if self._stall is not None:
            self._stall.cancel()
        self._stall = self._clock.call_later(delay, self._stalled)

    def _stalled(self) -> None:
        if self._reservation.is_wanted:
            self._drop_slow_reader()
        else:
            self._watch_for_stall(RECHECK_SECONDS)

    def _drop_slow_reader(self) -> None:
        log.warning("dropped a client that does not keep up", principal=self._reservation.principal)
        self._drop()

    def _drop(self) -> None:
        self._open, self._unsent = False, []
        if self._request.transport is not None:
            self._request.transport.abort()


def _frames(answers: Sequence[Any]) -> bytes:
    return b"".join(map(sse.frame, answers))


def unsent(answer: Response, error: NoRoom) -> Response:
    """What to send instead."""
    refusal = Refusal("outcome_unknown", f"The answer could not be sent: {error}")
    return Response.failure(answer.id, refusal_error(refusal))
