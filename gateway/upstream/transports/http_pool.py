"""HTTP/1.1 requests on aiohttp's connection pool and response parser, without its ClientSession.

Only this file and http/prebuilt.py use what aiohttp does not document, which is why pyproject.toml holds
it to one minor version. docs/architecture.md has the processor time that they save.
"""

import asyncio
import os
import ssl
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDictProxy
from yarl import URL

from gateway import __version__
from gateway.base.in_flight import UNCOUNTED_BYTES
from gateway.base.lockstep import in_lockstep
from gateway.outbound.proxies import proxy_fault
from gateway.protocol import sse
from gateway.upstream.errors import NEEDS_OPERATOR, OutcomeUnknown, Unavailable
from gateway.upstream.transports.channel import TOO_LARGE
from gateway.upstream.transports.contract import Headers
from gateway.upstream.transports.inflow import ArrivingMessage

MAX_CONNECTIONS = 8192
CONNECT_SECONDS = 5
# Below the 5 s after which uvicorn and Node close an idle connection: a request written into one
# that is closing cannot be told from one that ran.
KEEP_ALIVE_SECONDS = 3
RETURN_SECONDS = 0.1  # until a used connection goes back to aiohttp's pool, which is slow to get one from
READ_BUFFER_BYTES = 1 << 17
CHUNK_BYTES = 1 << 16
MAX_HEADER_BYTES = 1 << 15  # of each. A Content-Security-Policy can pass aiohttp's usual 8 KiB
_CONNECT = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)
_BREAKS = (aiohttp.ClientError, aiohttp.EofStream, HttpProcessingError, OSError)


class Broken(OutcomeUnknown):
    """The connection failed partway."""


class HttpResponse:
    """Its body is still to be read. Use it in a `with` block, or release it."""

    def __init__(
        self,
        status: int,
        headers: CIMultiDictProxy[str],
        body: aiohttp.StreamReader,
        connection: Connection,
        pool: "HttpPool",
    ) -> None:
        self.status = status
        self.headers = headers
        self._body = body
        self._connection: Connection | None = connection
        self._pool = pool

    def __enter__(self) -> "HttpResponse":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def is_stream(self) -> bool:
        kind = self.headers.get("Content-Type", "").lower()
        return self.status < 300 and self.status != 202 and kind.startswith(sse.CONTENT_TYPE)

    @property
    def has_arrived(self) -> bool:
        return self._body.is_eof()

    async def next_chunk(self) -> bytes:
        """Empty at the end."""
        try:
            return await self._body.read(CHUNK_BYTES)
        except _BREAKS:
            raise Broken("broke the connection in the middle of its answer") from None

    async def read(self, limit: int, arriving: ArrivingMessage) -> bytearray:
        if (
            self.has_arrived
            and self._body.total_bytes <= min(limit, UNCOUNTED_BYTES)
            and not self._body.exception()
        ):
            return bytearray(self._body.read_nowait())
        stated = self.headers.get("Content-Length", "")
        if not self.has_arrived and stated.isdecimal() and len(stated) < 20:
            await arriving.grow_to(min(int(stated), limit))  # at once, so that it never waits half read
        body = bytearray()
        while not self._body.at_eof():
            body += await self.next_chunk()
            if len(body) > limit:
                raise OutcomeUnknown(TOO_LARGE)
            if len(body) > UNCOUNTED_BYTES:
                await arriving.grow_to(len(body))
        return body

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._pool.release(connection)


class HttpPool:
    """The connections to one origin."""

    def __init__(self, origin: URL, tls: ssl.SSLContext | None, proxy: URL | None) -> None:
        self._own = {"Host": origin.host_port_subcomponent or "", "User-Agent": f"mcp-gateway/{__version__}"}
        self._parsing: WeakSet[object] = WeakSet()  # connections that have their parser
        # aiohttp opens a tunnel for HTTPS. A plain request goes to the proxy itself, which may close a
        # connection without saying that it will.
        self.is_forwarded = proxy is not None and origin.scheme == "http"
        self._target = str(origin) if self.is_forwarded else ""
        if proxy and self.is_forwarded and (proxy.user or proxy.password):
            self._own["Proxy-Authorization"] = aiohttp.encode_basic_auth(
                proxy.user or "", proxy.password or ""
            )
        self._pool = aiohttp.TCPConnector(
            limit=MAX_CONNECTIONS,
            keepalive_timeout=None if self.is_forwarded else KEEP_ALIVE_SECONDS,
            force_close=self.is_forwarded,
            ssl=tls or True,
        )
        self._origin = aiohttp.ClientRequest("GET", origin, proxy=proxy, loop=asyncio.get_running_loop())
        self._send = in_lockstep(self._write_and_wait)
        self._just_used: list[Connection] = []
        self._returning: asyncio.TimerHandle | None = None

    async def close(self) -> None:
        self._return_all()
        await self._pool.close()

    def release(self, connection: Connection) -> None:
        """It is used again only if both the request and the response went through whole."""
        if (transport := connection.transport) is not None and transport.get_write_buffer_size():
            _abort(connection)
        elif self.is_forwarded or not _is_reusable(connection):
            connection.close()
        else:
            self._just_used.append(connection)
            if self._returning is None:
                self._returning = asyncio.get_running_loop().call_later(RETURN_SECONDS, self._return_all)

    def _return_all(self) -> None:
        self._returning = None
        while self._just_used:
            self._just_used.pop().release()

    def _take_just_used(self) -> Connection | None:
        while self._just_used:
            if _is_reusable(connection := self._just_used.pop()):
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        while True:
            connection = await self._pool.connect(self._origin, [], _CONNECT)
            if connection.protocol not in self._parsing or _is_reusable(connection):
                return connection
            connection.close()  # its server has sent something unasked

    async def request(self, method: str, url: URL, headers: Headers, body: bytes) -> HttpResponse:
        """Raises Unavailable if nothing was written, and otherwise Broken."""
        length = f"Content-Length: {len(body)}\r\n" if body else ""
        lines = _lines({**self._own, **headers})
        head = f"{method} {self._target}{url.raw_path_qs} HTTP/1.1\r\n{lines}{length}\r\n"
        try:
            connection = self._take_just_used() or await self._connect()
        except TimeoutError:
            raise Unavailable(f"did not accept a connection within {CONNECT_SECONDS} s") from None
        except (aiohttp.ClientError, OSError) as error:
            advice = NEEDS_OPERATOR if _is_misconfigured(error) else None
            raise Unavailable(f"is unreachable ({_cause(error)})", advice=advice) from None
        try:
            return await self._send(connection, head.encode(), body)
        except BaseException as error:
            _abort(connection)
            if isinstance(error, _BREAKS):
                raise Broken("broke the connection before it answered") from None
            raise

    async def _write_and_wait(self, connection: Connection, head: bytes, body: bytes) -> HttpResponse:
        protocol, transport = connection.protocol, connection.transport
        if protocol is None or transport is None or transport.is_closing():
            raise Unavailable("closed the connection at once")
        if protocol not in self._parsing:
            protocol.set_response_params(
                read_until_eof=True, read_bufsize=READ_BUFFER_BYTES, max_field_size=MAX_HEADER_BYTES
            )
            self._parsing.add(protocol)
        transport.writelines((head, body) if len(body) > CHUNK_BYTES else (head + body,))
        message, content = await protocol.read()
        while message.code < 200:  # an interim response
            message, content = await protocol.read()
        return HttpResponse(message.code, message.headers, content, connection, self)


def _lines(headers: Headers) -> str:
    """Every header passes here, so no text from a client or a server can start a line of its own."""
    lines = [*map(": ".join, headers.items()), ""]
    if not "".join(lines).isprintable():
        raise Unavailable("needs a header that HTTP cannot carry")
    return "\r\n".join(lines)


def _is_reusable(connection: Connection) -> bool:
    return (
        (protocol := connection.protocol) is not None
        and protocol.is_connected()
        and not protocol.should_close
    )


def _abort(connection: Connection) -> None:
    if connection.transport is not None:
        connection.transport.abort()  # closing would first try to send what is left
    connection.close()


def _is_misconfigured(error: Exception) -> bool:
    is_refused = isinstance(error, aiohttp.ClientHttpProxyError) and error.status < 500
    return is_refused or isinstance(error, aiohttp.ClientSSLError)


def _cause(error: Exception) -> str:
    if fault := proxy_fault(error):
        return fault
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "no connection"
