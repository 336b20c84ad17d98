"""The HTTP response to one request: a plain body, unless something has to be sent before the answer."""

import asyncio
from collections.abc import Mapping
from typing import Any

import structlog
from aiohttp import web

from gateway.base.clock import Clock
from gateway.http.bodies import STREAM
from gateway.protocol import sse
from gateway.protocol.classify import Accepts
from gateway.protocol.fields import encode
from gateway.protocol.messages import Notification

log = structlog.get_logger()

KEEP_ALIVE_SECONDS = 15.0
# A reader is dropped if it falls further behind than this in notifications, or in everything.
MAX_UNSENT_NOTIFICATION_BYTES = 4 << 20
MAX_UNSENT_BYTES = 256 << 20
FINISH_SECONDS = 120.0
SLICE_BYTES = 256 << 10  # more is written in slices, since each write is copied on its way out

_STREAM_HEADERS = {"Content-Type": sse.CONTENT_TYPE, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_JSON_HEADERS = {"Content-Type": "application/json"}


class Reply:
    """Use in a `with` block. No header is sent before the first event or keep-alive, so until
    then the answer can still choose the status."""

    def __init__(self, request: web.Request, accepts: Accepts, clock: Clock) -> None:
        self._request = request
        self._accepts = accepts
        self._clock = clock
        self._open = accepts.stream
        self._stream: web.StreamResponse | None = None
        self._unsent: list[bytes] = []
        self._unsent_bytes = self._notification_bytes = 0  # of those that are still queued
        self._writer: asyncio.Task[None] | None = None

    def __enter__(self) -> "Reply":
        self._timer = self._clock.call_later(KEEP_ALIVE_SECONDS, self._keep_alive)
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        self._timer.cancel()
        if self._writer is not None:
            self._writer.cancel()

    @property
    def streaming(self) -> bool:
        return self._stream is not None

    def send(self, message: Any) -> bool:
        """Queue an event. False if the client takes no stream, or has gone."""
        log.debug("event", message=message)
        return self._open and self.write(sse.frame(message), isinstance(message, Notification))

    def write(self, data: bytes, is_notification: bool = False) -> bool:
        behind = self._notification_bytes > MAX_UNSENT_NOTIFICATION_BYTES and is_notification
        if self._open and (behind or self._unsent_bytes > MAX_UNSENT_BYTES):
            log.warning("dropped a client that does not keep up with its stream")
            self._drop()
        if not self._open:
            return False
        if self._stream is None:
            self._stream = self._request[STREAM] = web.StreamResponse(headers=_STREAM_HEADERS)
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        self._notification_bytes += len(data) * is_notification
        if self._writer is None:
            self._writer = asyncio.create_task(self._write_unsent(self._stream))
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
        if self._stream is None:
            if status == 200 and (as_stream or not self._accepts.json):
                body, own = b"".join(map(sse.frame, answers)), _STREAM_HEADERS
            else:
                body, own = encode(*answers), _JSON_HEADERS
            headers = {**own, **headers} if headers else own
            if len(body) <= SLICE_BYTES:
                return web.Response(body=body, status=status, headers=headers)
            self._stream = self._request[STREAM] = web.StreamResponse(status=status, headers=headers)
            self._stream.content_length, self._open = len(body), True
        else:
            body = b"".join(map(sse.frame, answers))
        self.write(body)
        self._open = False
        if self._writer is not None and (await asyncio.wait([self._writer], timeout=FINISH_SECONDS))[1]:
            self._drop()
        return self._stream

    def _keep_alive(self) -> None:
        if self.write(sse.KEEP_ALIVE):
            self._timer = self._clock.call_later(KEEP_ALIVE_SECONDS, self._keep_alive)

    async def _write_unsent(self, stream: web.StreamResponse) -> None:
        try:
            await stream.prepare(self._request)
            while self._unsent:
                data, self._unsent = b"".join(self._unsent), []
                self._unsent_bytes = self._notification_bytes = 0
                for start in range(0, len(data), SLICE_BYTES):
                    await stream.write(data[start : start + SLICE_BYTES])
        except ConnectionError:
            self._drop()
        finally:
            self._writer = None

    def _drop(self) -> None:
        self._open, self._unsent = False, []
        if self._request.transport is not None:
            self._request.transport.abort()
