"""Reads a request's body within the limits, and writes a JSON one."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from gateway.base.errors import InvalidRequest
from gateway.http.errors import HttpError

BODY_SECONDS = 60
STREAM = web.RequestKey("stream", web.StreamResponse)  # the response, once its request has one


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def read_body(request: web.Request) -> bytes:
    limit = request.client_max_size
    try:
        if (request.content_length or 0) > limit:  # refused before any of it is read
            raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
        if request.content.is_eof():  # it has all arrived, so there is no wait to bound
            return await request.read()
        async with asyncio.timeout(BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"The request body is larger than {limit} bytes (limits.request_bytes)"
        raise HttpError(413, "request_too_large", message) from None
    except TimeoutError:
        raise HttpError(408, "request_timeout", f"The body did not arrive within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise InvalidRequest("The body does not match its stated encoding") from None
