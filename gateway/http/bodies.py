"""Reads a request's body within the limits, and writes a JSON one."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from aiohttp import StreamReader, web

from gateway.base.errors import InvalidRequest
from gateway.base.in_flight import Reservation
from gateway.http.errors import HttpError

BODY_SECONDS = 60
POLL_SECONDS = 0.02

STREAM = web.RequestKey("stream", web.StreamResponse)  # the response, once its request has one


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def read_body(request: web.Request, reservation: Reservation | None = None) -> bytes:
    """Raises NoRoom. Until there is room, the body stays with its sender."""
    content, reserved = request.content, request.content_length or 0
    _require_within_limit(request, reserved)
    if reservation is not None:
        await reservation.add(reserved, "request")
    if content.is_eof() and content.total_bytes == reserved and not content.exception():  # it is all here
        return content.read_nowait()
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while not content.at_eof():
                chunks.append(await content.readany())
                size += len(chunks[-1])
                if size > reserved:  # it comes in chunks, or compressed
                    _require_within_limit(request, size)
                    if reservation is not None:
                        await reservation.add(size - reserved, "request")
                    reserved = size
        if error := content.exception():
            raise error
    except TimeoutError:
        raise HttpError(408, "request_timeout", f"The body did not arrive within {BODY_SECONDS} s") from None
    except ConnectionError:
        raise InvalidRequest("The connection closed before the body had arrived") from None
    except web.RequestPayloadError:
        raise InvalidRequest("The body does not match its stated encoding") from None
    return b"".join(chunks)


def _require_within_limit(request: web.Request, size: int) -> None:
    if size > request.client_max_size:
        message = f"The request body is larger than {request.client_max_size} bytes (limits.request_bytes)"
        raise HttpError(413, "request_too_large", message)


class ArrivingBodies:
    """Once aiohttp begins to shut down it reads no more, yet waits for these, answered or not."""

    def __init__(self) -> None:
        self._by_connection: WeakKeyDictionary[asyncio.Task[None], StreamReader] = WeakKeyDictionary()

    def note(self, request: web.Request) -> None:
        if not request.content.is_eof():
            self._by_connection[request.task] = request.content

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._unfinished():  # noqa: ASYNC110  (a body has no event for each way it can end)
                    await asyncio.sleep(POLL_SECONDS)

    def cut_off(self) -> None:
        for content in self._unfinished():
            content.feed_eof()
            message = "The gateway is shutting down, and has not run this request; send it again"
            content.set_exception(HttpError(503, "shutting_down", message, {"Retry-After": "1"}))

    def _unfinished(self) -> list[StreamReader]:
        return [each for each in self._by_connection.values() if not each.is_eof() and not each.exception()]
