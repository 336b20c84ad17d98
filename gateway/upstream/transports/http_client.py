"""The HTTP connections to one upstream.

This uses aiohttp's connection pool and response parser, but not its ClientSession, whose cookies,
redirects, tracing and payload types we would turn off anyway, and which costs more per request
than all of the gateway's own work. It also makes certain whether a failed request was ever sent.
"""

import asyncio
import base64
import copy
import os
import ssl
from collections.abc import Callable
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDictProxy
from yarl import URL

from gateway import __version__
from gateway.base.lockstep import Lockstep
from gateway.protocol import sse
from gateway.upstream.auth.access_tokens import AccessTokens
from gateway.upstream.errors import Declined, OutcomeUnknown, Unavailable, UpstreamError
from gateway.upstream.transports.channel import TOO_LARGE
from gateway.upstream.transports.contract import Headers

MAX_CONNECTIONS = 8192
CONNECT_SECONDS = 5
# Below the 5 s after which uvicorn and Node close an idle connection: a request written into one
# that is closing cannot be told from one that ran.
KEEP_ALIVE_SECONDS = 3
READ_BUFFER_BYTES = 1 << 19

# Statuses that come from a proxy or a guard, and say nothing about the MCP server behind it.
_TURNED_AWAY = {401: "refused the gateway's credentials", 403: "refused access", 429: "is rate limiting"}
_OUTAGES = (502, 503, 504)
_CONNECT = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)
_BREAKS = (aiohttp.ClientError, aiohttp.EofStream, HttpProcessingError, OSError)


class Broken(OutcomeUnknown):
    """The connection failed partway."""


def is_outage(error: UpstreamError) -> bool:
    return error.status in _OUTAGES or (isinstance(error, Unavailable) and not isinstance(error, Declined))


def status_error(status: int, detail: str = "") -> UpstreamError:
    if status in _TURNED_AWAY:
        return Unavailable(f"{_TURNED_AWAY[status]} (HTTP {status})", status)
    kind = Declined if 300 <= status < 500 else OutcomeUnknown
    return kind(f"answered HTTP {status}{detail}", status)


class HttpResponse:
    """Its body is still to be read. Use it in a `with` block, or release it."""

    def __init__(
        self, status: int, headers: CIMultiDictProxy[str], body: aiohttp.StreamReader, connection: Connection
    ) -> None:
        self.status = status
        self.headers = headers
        self._body = body
        self._connection = connection

    def __enter__(self) -> "HttpResponse":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def is_stream(self) -> bool:
        return self.status == 200 and self.headers.get("Content-Type", "").startswith(sse.CONTENT_TYPE)

    @property
    def has_arrived(self) -> bool:
        return self._body.is_eof()

    async def next_chunk(self) -> bytes:
        """Empty at the end."""
        try:
            return await self._body.readany()
        except _BREAKS:
            raise Broken("broke the connection in the middle of its answer") from None

    async def read(self, limit: int) -> bytearray:
        body = bytearray()
        while not self._body.at_eof():
            body += await self.next_chunk()
            if len(body) > limit:
                raise OutcomeUnknown(TOO_LARGE)
        return body

    def release(self) -> None:
        """The connection is used again only if both the request and the response went through whole."""
        transport = self._connection.transport
        if transport is not None and transport.get_write_buffer_size():
            _abort(self._connection)
        self._connection.release()


class HttpClient:
    def __init__(
        self, url: str, headers: Headers, limit: int, tls: ssl.SSLContext | None, tokens: AccessTokens | None
    ) -> None:
        self.url = URL(url)
        self._tokens = tokens
        self._added: Callable[[], Headers] | None = None
        self._lockstep = Lockstep()
        self._parsing: WeakSet[object] = WeakSet()  # connections that have their parser
        self.limit = limit
        own = {"Host": self.url.host_port_subcomponent or "", "User-Agent": f"mcp-gateway/{__version__}"}
        if self.url.user or self.url.password:
            login = f"{self.url.user or ''}:{self.url.password or ''}"
            own["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        self._headers = _lines(own | {name.title(): value for name, value in headers.items()})
        self._pool = aiohttp.TCPConnector(
            limit=MAX_CONNECTIONS, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=tls or True
        )
        self._origin = aiohttp.ClientRequest("GET", self.url.origin(), loop=asyncio.get_running_loop())

    def adding(self, headers: Callable[[], Headers]) -> "HttpClient":
        """A client on the same connections, whose requests also have these headers."""
        twin = copy.copy(self)
        twin._added = headers
        return twin

    async def open(
        self, method: str, headers: Headers, body: bytes = b"", url: URL | None = None
    ) -> HttpResponse:
        if self._added is not None:
            headers = {**self._added(), **headers}
        if self._tokens is None:
            return await self._open(method, headers, body, url)
        token = await self._tokens.header()
        try:
            return await self._open(method, {**headers, "Authorization": token}, body, url)
        except Unavailable as error:
            if error.status != 401 or not self._tokens.rejected(token):
                raise
        return await self._open(method, {**headers, "Authorization": await self._tokens.header()}, body, url)

    async def _open(self, method: str, headers: Headers, body: bytes, url: URL | None) -> HttpResponse:
        with self._lockstep:
            response = await self._send(method, url or self.url, headers, body)
        if response.status < 300:
            return response
        if response.status in (307, 308) and url is None:
            # Python frameworks redirect /mcp to /mcp/. Our headers follow only within the origin.
            response.release()
            url = self.within_origin(response.headers.get("Location", ""))
            if response.status == 308 or url.path.rstrip("/") == self.url.path.rstrip("/"):
                self.url = url
            response = await self._send(method, url, headers, body)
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
        if self._tokens is not None:
            await self._tokens.close()

    async def _send(self, method: str, url: URL, headers: Headers, body: bytes) -> HttpResponse:
        length = f"Content-Length: {len(body)}\r\n" if body else ""
        head = f"{method} {url.raw_path_qs} HTTP/1.1\r\n{self._headers}{_lines(headers)}{length}\r\n"
        try:
            connection = await self._pool.connect(self._origin, [], _CONNECT)
        except TimeoutError:
            raise Unavailable(f"did not accept a connection within {CONNECT_SECONDS} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(f"is unreachable ({_cause(error)})") from None
        try:
            await self._lockstep
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None or transport.is_closing():
                raise Unavailable("closed the connection at once")
            if protocol not in self._parsing:
                protocol.set_response_params(read_until_eof=True, read_bufsize=READ_BUFFER_BYTES)
                self._parsing.add(protocol)
            transport.write(head.encode() + body)
            message, content = await protocol.read()
            while message.code < 200:  # an interim response
                message, content = await protocol.read()
        except BaseException as error:
            _abort(connection)
            if isinstance(error, _BREAKS):
                raise Broken("broke the connection before it answered") from None
            raise
        return HttpResponse(message.code, message.headers, content, connection)


def _lines(headers: Headers) -> str:
    """Every header passes here, so no text from a client or a server can start a line of its own."""
    lines = list(map(": ".join, headers.items()))
    if not "".join(lines).isprintable():
        raise Unavailable("needs a header that HTTP cannot carry")
    return "\r\n".join([*lines, ""])


def _abort(connection: Connection) -> None:
    if connection.transport is not None:
        connection.transport.abort()  # closing would first try to send what is left
    connection.close()


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "no connection"
