"""What the REST routes share: their form, errors, bodies and pages."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from gateway.principal import Principal

T = TypeVar("T")
BODY_SECONDS = 60


class ApiError(Exception):
    """An error outside JSON-RPC. `code` is stable; `message` is for people."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers

    def response(self) -> web.Response:
        return json_response({"error": {"code": self.code, "message": str(self)}}, self.status, self.headers)


class Route(Struct, frozen=True):
    """A route that needs a credential. It is mounted behind authentication and the rate limit."""

    method: str
    path: str
    handler: Callable[[web.Request, Principal], Awaitable[web.StreamResponse]]
    admin_only: bool = False


class PageQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None

    def position(self) -> str | None:
        try:
            return bytes.decode(base64.b64decode(self.cursor, b"-_", validate=True)) if self.cursor else None
        except ValueError:
            raise bad_cursor() from None


def bad_cursor() -> ApiError:
    return ApiError(400, "invalid_request", "The cursor is not one that this route gave out")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def page_response(items: Sequence[Any], position: str | None = None) -> web.Response:
    cursor = None if position is None else base64.urlsafe_b64encode(position.encode()).decode()
    return json_response({"items": items, "next_cursor": cursor})


def parse_query(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.convert({k: v for k, v in request.query.items() if v}, kind, strict=False)
    except ValueError as error:
        raise ApiError(400, "invalid_request", f"The query is invalid: {error}") from None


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
        raise ApiError(413, "request_too_large", message) from None
    except TimeoutError:
        raise ApiError(408, "request_timeout", f"The body did not arrive within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise ApiError(400, "invalid_request", "The body does not match its stated encoding") from None


async def parse_body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await read_body(request), type=kind)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_request", f"The body is invalid: {str(error)[:300]}") from None
