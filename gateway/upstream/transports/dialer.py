"""Opens transports of the kind that an upstream's settings call for."""

import asyncio
from collections.abc import Callable
from copy import copy

from gateway.base.background import Background
from gateway.base.in_flight import BytesInFlight
from gateway.base.principal import Principal
from gateway.outbound.proxies import Proxies
from gateway.outbound.urls import as_written
from gateway.protocol.call import GATEWAY
from gateway.protocol.versions import Era
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.auth.configured import ConfiguredCredentials
from gateway.upstream.errors import Unavailable, UpstreamError
from gateway.upstream.network import tls_context
from gateway.upstream.transports.contract import Transport
from gateway.upstream.transports.http_client import HttpClient
from gateway.upstream.transports.http_pool import HttpPool
from gateway.upstream.transports.http_sse import HttpSse
from gateway.upstream.transports.inflow import ArrivingMessage
from gateway.upstream.transports.stdio import StdioTransport
from gateway.upstream.transports.streamable_http import StreamableHttp

MAX_HTTP_SESSIONS = 2000
MAX_PROCESSES = 64
EXIT_WAIT_SECONDS = 30.0  # for another child to have stopped
HTTP_HANDSHAKE_SECONDS = 10.0
PROCESS_START_SECONDS = 90.0  # npx and uvx may first have to download the server


class Dialer:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        proxies: Proxies,
        limit: int,
        in_flight: BytesInFlight,
        credentials: ConfiguredCredentials,
        background: Background,
    ) -> None:
        self._name = name
        self._settings = settings
        self._limit = limit
        self._in_flight = in_flight
        self._credentials = credentials
        self._background = background
        self._http: HttpClient | None = None
        if settings.url:
            url = as_written(settings.url).with_user(None)
            pool = HttpPool(url.origin(), tls_context(name, settings), proxies.for_url(url))
            self._http = HttpClient(url, pool, limit, in_flight, credentials)
        self.spawns = self._http is None
        self.capacity = settings.max_sessions or (MAX_PROCESSES if self.spawns else MAX_HTTP_SESSIONS)
        self._processes = asyncio.Semaphore(self.capacity)  # a child that is being stopped still counts
        self._newest: Transport | None = None
        self.use_sse = settings.protocol == "sse"
        # How long a new transport may take to complete its handshake.
        self.patience = (
            PROCESS_START_SECONDS if self.spawns else min(HTTP_HANDSHAKE_SECONDS, settings.timeout)
        )

    def with_credentials(self, credentials: ConfiguredCredentials, background: Background) -> "Dialer":
        """Its processes count against this one's capacity. It is not closed itself."""
        other = copy(self)
        other._credentials, other._background = credentials, background
        other._http = self._http and self._http.with_credentials(credentials)
        return other

    @property
    def kind(self) -> str:
        return "stdio" if self.spawns else "sse" if self.use_sse else "http"

    async def dial(self, era: Era, owner: Callable[[], Principal] = lambda: GATEWAY.principal) -> Transport:
        """`owner` is whose credential the transport shows, for a request that names no principal."""
        if self._http is None:
            return await self._start_process(owner())
        if self.use_sse and era == "legacy":
            return await self.dial_sse(owner)
        return StreamableHttp(self._http, owner, self._background)

    async def dial_sse(self, owner: Callable[[], Principal] = lambda: GATEWAY.principal) -> Transport:
        assert self._http is not None
        return await HttpSse.start(self._name, self._http, owner)

    async def _start_process(self, owner: Principal) -> Transport:
        env, arriving = (await self._credentials.get(owner)).env, ArrivingMessage(self._in_flight, owner.id)
        try:
            async with asyncio.timeout(EXIT_WAIT_SECONDS):
                await self._processes.acquire()
        except TimeoutError:
            raise Unavailable(f"is busy on all of its {self.capacity} processes (max_sessions)") from None
        try:
            transport = await StdioTransport.start(
                self._name, self._settings, env, self._limit, arriving, self._credentials.masked
            )
        except BaseException:
            self._processes.release()
            raise
        transport.closed.connect(self._processes.release)
        self._newest = transport
        return transport

    def explain(self, error: UpstreamError) -> None:
        """By the output of the child that was started last, or by the proxy on the way."""
        if self._http is not None:
            self._http.explain(error)
        elif self._newest is not None and not error.output:
            self._newest.explain(error)

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()
