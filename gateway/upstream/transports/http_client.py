"""Requests to one HTTP upstream: with a credential, after its redirects, and with its refusals raised."""

import math
import time
from contextlib import suppress

from yarl import URL

from gateway.base.in_flight import BytesInFlight
from gateway.base.principal import Principal
from gateway.outbound.challenges import bearer_challenge
from gateway.outbound.retry_after import retry_after
from gateway.outbound.urls import as_written, without_secrets
from gateway.protocol import headers as names
from gateway.upstream.auth.configured import ConfiguredCredentials
from gateway.upstream.errors import (
    NEEDS_OPERATOR,
    WOULD_BE_REFUSED,
    Declined,
    OutcomeUnknown,
    Unavailable,
    UpstreamError,
)
from gateway.upstream.transports.contract import Headers
from gateway.upstream.transports.cookies import Cookies
from gateway.upstream.transports.http_pool import HttpPool, HttpResponse

MAX_REDIRECTS = 5
MAX_RETRY_AFTER_SECONDS = 300.0  # for the gateway's own requests

# Statuses that come from a proxy or a guard, and say nothing about the MCP server behind it.
_TURNED_AWAY = {
    401: ("refused the gateway's credentials", NEEDS_OPERATOR),
    403: ("refused access", WOULD_BE_REFUSED),
    407: ("is behind a proxy that refused the gateway's credentials", NEEDS_OPERATOR),
    429: ("is rate limiting", "The request did not run. Wait a while before you try again."),
}
_OUTAGES = (502, 503, 504)
_PASSING = (408, 409, 425)
_REDIRECTS = (301, 302, 303, 307, 308)


def is_outage(error: UpstreamError) -> bool:
    return error.status in _OUTAGES or (isinstance(error, Unavailable) and not isinstance(error, Declined))


def status_error(status: int, said: str = "") -> UpstreamError:
    if status in _TURNED_AWAY:
        cause, advice = _TURNED_AWAY[status]
        return Unavailable(f"{cause} (HTTP {status})", status, advice=advice)
    if 300 <= status < 500:
        return Declined(
            f"answered HTTP {status}{said}", status, advice=None if status in _PASSING else WOULD_BE_REFUSED
        )
    return OutcomeUnknown(f"answered HTTP {status}{said}", status)


class HttpClient:
    def __init__(
        self,
        url: URL,
        pool: HttpPool,
        limit: int,
        in_flight: BytesInFlight,
        credentials: ConfiguredCredentials,
    ) -> None:
        self.url = self._moved_to = url
        self.limit = limit
        self.in_flight = in_flight
        self.masked = credentials.masked
        self.answers_on_get = False  # it has sent a response on a session's GET stream
        self._credentials = credentials
        self._pool = pool

    def with_credentials(self, credentials: ConfiguredCredentials) -> "HttpClient":
        """It shares only this one's sockets, and is not closed itself."""
        return HttpClient(self.url, self._pool, self.limit, self.in_flight, credentials)

    async def open(
        self,
        principal: Principal,
        method: str,
        headers: Headers,
        cookies: Cookies | None,
        body: bytes = b"",
        url: URL | None = None,
        *,
        is_retry: bool = False,
    ) -> HttpResponse:
        credential = await self._credentials.get(principal)
        # Some servers turn down every GET or DELETE within a session, which says nothing about the account.
        account = self._credentials.account if names.SESSION not in headers or method == "POST" else None
        try:
            response = await self._open(method, {**credential.headers, **headers}, cookies, body, url)
        except Unavailable as error:
            sources = (self._credentials, account) if error.status == 401 and not is_retry else ()
            if any([source.rejected(credential) for source in sources if source]):  # noqa: C419  (each is told)
                return await self.open(principal, method, headers, cookies, body, url, is_retry=True)
            raise (
                await account.refused(error) if account and error.status in (401, 403) else error
            ) from None
        if account is not None and response.status < 300:
            account.accepted()
        return response

    async def _open(
        self, method: str, headers: Headers, cookies: Cookies | None, body: bytes, url: URL | None
    ) -> HttpResponse:
        url, redirects = url or self._moved_to, 0
        while True:
            sent = cookies.added_to(headers, url) if cookies else headers
            response = await self._pool.request(method, url, sent, body)
            if cookies and "Set-Cookie" in response.headers:
                cookies.take(response.headers.getall("Set-Cookie"), url)
            if response.status < 300:
                return response
            if response.status in _TURNED_AWAY or response.status in _OUTAGES:
                response.release()
                raise _refusal(response)
            if response.status not in _REDIRECTS:
                return response
            response.release()
            url = self._redirected(method, url, response, redirects := redirects + 1)

    def _redirected(self, method: str, url: URL, response: HttpResponse, number: int) -> URL:
        """Python frameworks redirect /mcp to /mcp/. Our headers follow only within the origin."""
        status, location = response.status, response.headers.get("Location", "")
        target = self.within_origin(location, url)
        if number > MAX_REDIRECTS or (status < 307 and method != "GET"):
            cause = "in a loop" if number > MAX_REDIRECTS else "in a way that a POST cannot follow"
            message = f"redirects {cause} (HTTP {status}); put its final address in `url`"
            raise Declined(message, status, advice=NEEDS_OPERATOR, detail=_pointing_to(target))
        is_lasting = status == 308 or target.path.rstrip("/") == url.path.rstrip("/")
        if is_lasting and url == self._moved_to and target.query == url.query:  # a new one may name a session
            self._moved_to = target
        return target

    def within_origin(self, reference: str, base: URL) -> URL:
        detail = ""
        with suppress(ValueError):
            url, own = as_written(reference.strip(), base), self.url
            if (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port):
                return url.with_user(None)
            detail = _pointing_to(url)
        message = "points to another origin; put its final address in `url`"
        raise Unavailable(message, advice=NEEDS_OPERATOR, detail=detail)

    def explain(self, error: UpstreamError) -> None:
        if self._pool.is_forwarded and error.status and not error.detail:
            error.detail = "It is reached through a proxy, whose answer that may be"

    async def close(self) -> None:
        await self._pool.close()


def _pointing_to(url: URL) -> str:
    return f"It points to {without_secrets(url)}"


def _refusal(response: HttpResponse) -> UpstreamError:
    error = status_error(response.status)
    asked = retry_after(response.headers, time.time()) or 0
    error.retry_after = min(asked, MAX_RETRY_AFTER_SECONDS)
    if error.status == 429 and asked:
        error.advice = f"The request did not run. Wait {math.ceil(asked)} s before you try again."
    error.challenge = bearer_challenge(response.headers.getall("WWW-Authenticate", ()))
    if error.challenge and error.challenge.resource_metadata:
        error.detail = "It asks for an OAuth access token"
    return error
