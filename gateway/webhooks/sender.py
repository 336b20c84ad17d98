"""Makes one attempt at a delivery."""

import socket
import ssl
import time
from contextlib import suppress
from datetime import datetime
from functools import partial

import aiohttp
from msgspec import Struct

from gateway import __version__
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.outbound.addresses import ForbiddenDestination, Networks, check_address
from gateway.outbound.tls import trusting
from gateway.settings.webhooks import Webhooks

RESPONSE_BYTES = 1024
# The status has decided by then, so a body that dawdles is not waited for.
BODY_SECONDS = 1.0
_HEADERS = {
    "Content-Type": "application/json",
    "User-Agent": f"mcp-gateway/{__version__}",
    "Accept-Encoding": "identity",
}


class Attempt(Struct, frozen=True):
    time: datetime
    duration_ms: float = 0
    status: int | None = None
    response: str | None = None  # its start
    error: str | None = None  # why there was none

    @property
    def succeeded(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class Sender:
    def __init__(self, settings: Webhooks, redactor: Redactor, clock: Clock) -> None:
        self._timeout = settings.timeout
        self._redactor = redactor
        self._clock = clock
        tls = trusting(settings.ca, "webhooks.ca", and_system=True) if settings.ca else None
        self._sessions = {https: _session(https, settings.networks(), tls) for https in (True, False)}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def send(self, url: str, headers: dict[str, str], body: bytes) -> Attempt:
        moment, started = self._clock.moment(), time.perf_counter()
        status = response = error = None
        try:
            async with self._clock.timeout(self._timeout):
                session = self._sessions[url.lower().startswith("https:")]
                async with session.post(url, data=body, headers=headers, allow_redirects=False) as answer:
                    status = answer.status
                    response = await self._start_of(answer)
        except TimeoutError:
            error = None if status else f"no answer within {self._timeout:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as failure:
            error = _cause(failure)
        return Attempt(moment, round((time.perf_counter() - started) * 1000, 1), status, response, error)

    async def _start_of(self, answer: aiohttp.ClientResponse) -> str:
        start = b""
        with suppress(TimeoutError, aiohttp.ClientError):
            async with self._clock.timeout(BODY_SECONDS):
                while len(start) < 2 * RESPONSE_BYTES and (
                    chunk := await answer.content.read(RESPONSE_BYTES)
                ):
                    start += chunk
        return self._redactor.text(start.decode(errors="replace"), 4 * RESPONSE_BYTES)[:RESPONSE_BYTES]


def _session(https: bool, allowed: Networks, tls: ssl.SSLContext | None) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,  # webhooks.concurrency bounds them, for each handler by itself
        keepalive_timeout=3,
        ssl=tls or True,
        socket_factory=partial(_guarded_socket, https, allowed),
    )
    return aiohttp.ClientSession(
        connector=connector,
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
    )


def _guarded_socket(https: bool, allowed: Networks, target: aiohttp.AddrInfoType) -> socket.socket:
    """Here, and not in a resolver, which an IP literal would skip."""
    family, kind, protocol, _, address = target
    check_address(str(address[0]), https, allowed)
    return socket.socket(family, kind, protocol)


def _cause(failure: Exception) -> str:
    """Never the library's text, which may quote the URL."""
    if isinstance(failure, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(failure, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    if isinstance(failure, aiohttp.ClientConnectorError):
        forbidden = str(ForbiddenDestination().strerror)
        return f"its address {forbidden}" if forbidden in str(failure.os_error) else "cannot connect"
    return "the connection broke, or the answer was not HTTP"
