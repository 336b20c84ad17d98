"""Requests to one HTTP upstream: with a credential, after its redirects, and with its refusals raised."""

import ssl

from yarl import URL

from gateway.base.in_flight import BytesInFlight
from gateway.base.principal import Principal
from gateway.upstream.auth.contract import CredentialSource
from gateway.upstream.errors import Declined, OutcomeUnknown, Unavailable, UpstreamError
from gateway.upstream.transports.contract import Headers
from gateway.upstream.transports.http_pool import HttpPool, HttpResponse

# Statuses that come from a proxy or a guard, and say nothing about the MCP server behind it.
_TURNED_AWAY = {401: "refused the gateway's credentials", 403: "refused access", 429: "is rate limiting"}
_OUTAGES = (502, 503, 504)


def is_outage(error: UpstreamError) -> bool:
    return error.status in _OUTAGES or (isinstance(error, Unavailable) and not isinstance(error, Declined))


def status_error(status: int, detail: str = "") -> UpstreamError:
    if status in _TURNED_AWAY:
        return Unavailable(f"{_TURNED_AWAY[status]} (HTTP {status})", status)
    kind = Declined if 300 <= status < 500 else OutcomeUnknown
    return kind(f"answered HTTP {status}{detail}", status)


class HttpClient:
    def __init__(
        self,
        url: str,
        limit: int,
        in_flight: BytesInFlight,
        tls: ssl.SSLContext | None,
        credentials: CredentialSource,
    ) -> None:
        self.url = URL(url)
        self.limit = limit
        self.in_flight = in_flight
        self._credentials = credentials
        self._pool = HttpPool(self.url.origin(), tls)

    async def open(
        self, principal: Principal, method: str, headers: Headers, body: bytes = b"", url: URL | None = None
    ) -> HttpResponse:
        credential = await self._credentials.get(principal)
        try:
            return await self._open(method, {**credential.headers, **headers}, body, url)
        except Unavailable as error:
            if error.status != 401 or not self._credentials.rejected(credential):
                raise
        credential = await self._credentials.get(principal)
        return await self._open(method, {**credential.headers, **headers}, body, url)

    async def _open(self, method: str, headers: Headers, body: bytes, url: URL | None) -> HttpResponse:
        response = await self._pool.request(method, url or self.url, headers, body)
        if response.status < 300:
            return response
        if response.status in (307, 308) and url is None:
            # Python frameworks redirect /mcp to /mcp/. Our headers follow only within the origin.
            response.release()
            url = self.within_origin(response.headers.get("Location", ""))
            if response.status == 308 or url.path.rstrip("/") == self.url.path.rstrip("/"):
                self.url = url
            response = await self._pool.request(method, url, headers, body)
        if response.status in _TURNED_AWAY or response.status in _OUTAGES:
            response.release()
            raise status_error(response.status)
        return response

    def within_origin(self, reference: str) -> URL:
        try:
            url, own = self.url.join(URL(reference)), self.url
            if (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port):
                return url
        except ValueError:
            pass
        raise Unavailable("points to another origin; put its final address in `url`")

    async def close(self) -> None:
        await self._pool.close()
