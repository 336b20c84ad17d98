"""What the REST routes share. A route is a typed function, so HTTP, the console, the command line
and the OpenAPI description all work from the same declaration."""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, TypeVar, get_type_hints

import msgspec
import structlog
from aiohttp import web
from msgspec import Meta, Struct

from gateway.base.principal import Principal
from gateway.settings.document import parse_duration

log = structlog.get_logger()

T = TypeVar("T")
BODY_SECONDS = 60
ID_PATTERN = "[A-Za-z0-9_-]{1,100}"
Seconds = Annotated[float | str, Meta(description='Seconds, or a duration such as "30d".')]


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


def invalid(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message)


def not_found(what: str) -> ApiError:
    """Also for what exists and is not the caller's to see."""
    return ApiError(404, "not_found", f"There is no {what} with that id")


def store_unavailable(cause: Exception) -> ApiError:
    log.warning("the store is unavailable", reason=str(cause))
    return ApiError(503, "store_unavailable", "The gateway's store is unavailable", {"Retry-After": "1"})


def bad_cursor() -> ApiError:
    return invalid("The cursor is not one that this route gave out")


class Route:
    """A route that needs a credential. Its handler takes `caller`, and any of `id` (from the path),
    `query`, `body` and `idempotency_key`. It returns the response's value, or None for 204."""

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[Any]],
        *,
        status: int = 200,
        admin_only: bool = False,
    ) -> None:
        self.method = method
        self.path = path
        self.handler = handler
        self.admin_only = admin_only
        self.types = get_type_hints(handler, include_extras=True)
        self.status = 204 if self.types["return"] is type(None) else status

    async def call(
        self,
        caller: Principal,
        record_id: str | None,
        query: Mapping[str, Any],
        body: bytes = b"",
        idempotency_key: str | None = None,
    ) -> Any:
        if self.admin_only and not caller.is_admin:
            raise ApiError(403, "forbidden", "This needs the admin role")
        given: dict[str, Any] = {"id": record_id, "idempotency_key": idempotency_key}
        try:
            if "query" in self.types:
                stated = {key: value for key, value in query.items() if value not in (None, "")}
                msgspec.json.encode(stated)  # refuses text that is not Unicode
                given["query"] = msgspec.convert(stated, self.types["query"], strict=False)
            if "body" in self.types:
                given["body"] = msgspec.json.decode(body or b"{}", type=self.types["body"])
        except (ValueError, RecursionError) as error:
            part = "query" if "query" in self.types else "body"
            raise invalid(f"The {part} is invalid: {str(error)[:300]}") from None
        return await self.handler(caller, **{name: given[name] for name in given if name in self.types})


class Api:
    """The routes, for callers inside this process."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self.routes = {f"{route.method} {route.path}": route for route in routes}

    async def call(
        self,
        caller: Principal,
        route: str,
        record_id: str | None = None,
        body: Any = None,
        idempotency_key: str | None = None,
        **query: Any,
    ) -> Any:
        """`route` reads like "GET /v1/keys/{id}"."""
        encoded = b"" if body is None else msgspec.json.encode(body)
        return await self.routes[route].call(caller, record_id, query, encoded, idempotency_key)


class PageQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None

    def position(self) -> str | None:
        try:
            return bytes.decode(base64.b64decode(self.cursor, b"-_", validate=True)) if self.cursor else None
        except ValueError:
            raise bad_cursor() from None


class Listed(Struct, Generic[T]):
    items: list[T]
    next_cursor: str | None


def listed(items: list[T], position: str | None = None) -> Listed[T]:
    return Listed(items, None if position is None else base64.urlsafe_b64encode(position.encode()).decode())


def seconds_in(name: str, value: Seconds, *, zero: bool = False) -> float:
    if zero and value in (0, "0", "0s"):
        return 0.0
    if (seconds := parse_duration(str(value).lower())) is None:
        raise invalid(f'{name}: expected seconds, or a duration such as "30d"')
    return float(seconds)


def moment_in(name: str, text: str, now: float) -> float:
    if re.fullmatch(r"[0-9]{1,11}(\.[0-9]+)?", text):
        return float(text)
    if (ago := parse_duration(text)) is not None:
        return now - ago
    try:
        # An unescaped "+" before the offset arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d$)", r"\1+", text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        message = (
            f"{name}: expected a time such as 2026-01-31T09:00:00Z, Unix seconds, or a duration such as 24h"
        )
        raise invalid(message) from None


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
        raise ApiError(413, "request_too_large", message) from None
    except TimeoutError:
        raise ApiError(408, "request_timeout", f"The body did not arrive within {BODY_SECONDS} s") from None
    except web.RequestPayloadError:
        raise invalid("The body does not match its stated encoding") from None
