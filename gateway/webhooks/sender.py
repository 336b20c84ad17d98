"""Makes one attempt at a delivery."""

import socket
import ssl
import time
from contextlib import suppress
from datetime import datetime
from functools import partial

import aiohttp
from msgspec import UNSET, Struct, UnsetType

from gateway import __version__
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.outbound.addresses import (
    Networks,
    Resolve,
    allowed_addresses,
    check_address,
)
from gateway.outbound.faults import connection_fault
from gateway.outbound.proxies import Proxies
from gateway.outbound.retry_after import retry_after
from gateway.outbound.tls import trusting
from gateway.outbound.urls import as_written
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
    retry_after: float | UnsetType = UNSET  # the seconds that it asked the gateway to wait

    @property
    def succeeded(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class Sender:
    def __init__(
        self, settings: Webhooks, proxies: Proxies, resolve: Resolve, redactor: Redactor, clock: Clock
    ) -> None:
        self._timeout = settings.timeout
        self._allowed = settings.networks()
        self._declared = {handler.url for handler in settings.handlers}
        self._proxies = proxies
        self._resolve = resolve
        self._redactor = redactor
        self._clock = clock
        tls = trusting(settings.ca, "webhooks.ca", and_system=True) if settings.ca else None
        self._direct = {
            scheme: _session(tls, partial(_guarded_socket, scheme == "https", self._allowed))
            for scheme in ("https", "http")
        }
        self._proxied = _session(tls, None)

    async def close(self) -> None:
        for session in (*self._direct.values(), self._proxied):
            await session.close()

    async def send(self, url: str, headers: dict[str, str], body: bytes) -> Attempt:
        moment, started = self._clock.moment(), time.perf_counter()
        status = response = error = wait = None
        try:
            async with self._clock.timeout(self._timeout), await self._post(url, headers, body) as answer:
                status, wait = answer.status, retry_after(answer.headers, self._clock.now())
                response = await self._start_of(answer)
        except TimeoutError:
            error = None if status else f"no answer within {self._timeout:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as failure:
            error = connection_fault(failure)
        duration = round((time.perf_counter() - started) * 1000, 1)
        return Attempt(moment, duration, status, response, error, wait or UNSET)

    async def _post(self, text: str, headers: dict[str, str], body: bytes) -> aiohttp.ClientResponse:
        url = as_written(text)
        if (proxy := self._proxies.for_url(url)) is None:
            return await self._direct[url.scheme].post(url, data=body, headers=headers, allow_redirects=False)
        # The proxy looks the name up again, and may be told another address. Over HTTPS, whoever is there
        # must have the name's certificate. Over HTTP, the proxy is given the address that was checked.
        found = await allowed_addresses(
            url, self._allowed, self._resolve, may_be_unknown=text in self._declared
        )
        if url.scheme == "http":
            url, headers = url.with_host(found[0]), {**headers, "Host": url.host_port_subcomponent or ""}
        return await self._proxied.post(url, data=body, headers=headers, allow_redirects=False, proxy=proxy)

    async def _start_of(self, answer: aiohttp.ClientResponse) -> str:
        start = b""
        with suppress(TimeoutError, aiohttp.ClientError):
            async with self._clock.timeout(BODY_SECONDS):
                while len(start) < 2 * RESPONSE_BYTES and (
                    chunk := await answer.content.read(RESPONSE_BYTES)
                ):
                    start += chunk
        return self._redactor.text(start.decode(errors="replace"), 4 * RESPONSE_BYTES)[:RESPONSE_BYTES]


def _session(tls: ssl.SSLContext | None, guard: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,  # webhooks.concurrency bounds them, for each handler by itself
        keepalive_timeout=3 if guard else None,
        force_close=guard is None,  # a proxy may close a connection without saying that it will
        ssl=tls or True,
        socket_factory=guard,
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
