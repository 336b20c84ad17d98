"""The HTTP status of each failure outside JSON-RPC."""

from collections.abc import Mapping

import structlog
from aiohttp import web

from gateway.base.errors import Busy, Forbidden, InvalidRequest, NotFound, RequestError, WrongState
from gateway.base.in_flight import NoRoom
from gateway.store.contract import StoreError

log = structlog.get_logger()

_STATUS = {InvalidRequest: 400, Forbidden: 403, NotFound: 404, WrongState: 409, Busy: 503}


class HttpError(RequestError):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = headers


def as_http_error(error: RequestError | StoreError | NoRoom | web.HTTPClientError) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestError):
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 400)
        return HttpError(status, error.code, str(error))
    if isinstance(error, NoRoom):
        return HttpError(429, "rate_limited", f"Try again shortly: {error}", {"Retry-After": "1"})
    if isinstance(error, StoreError):
        log.warning("the store is unavailable", reason=str(error))
        return HttpError(503, "store_unavailable", "The gateway's store is unavailable", {"Retry-After": "1"})
    allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
    return HttpError(error.status, error.reason.lower().replace(" ", "_"), error.reason, allowed)
