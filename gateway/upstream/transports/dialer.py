"""Opens transports of the kind that an upstream's settings call for."""

from gateway.background import Background
from gateway.protocol.versions import Era
from gateway.settings.model import Upstream
from gateway.upstream.transports.contract import Transport
from gateway.upstream.transports.http_client import HttpClient
from gateway.upstream.transports.http_sse import HttpSse
from gateway.upstream.transports.stdio import StdioTransport
from gateway.upstream.transports.streamable_http import StreamableHttp

HTTP_HANDSHAKE_SECONDS = 10.0
PROCESS_START_SECONDS = 90.0  # npx and uvx may first have to download the server


class Dialer:
    def __init__(self, name: str, settings: Upstream, limit: int, background: Background) -> None:
        self._name = name
        self._settings = settings
        self._limit = limit
        self._background = background
        self._http = HttpClient(settings.url, settings.headers, limit) if settings.url else None
        self.spawns = self._http is None
        self.use_sse = settings.protocol == "sse"
        # How long a new transport may take to complete its handshake.
        self.patience = (
            PROCESS_START_SECONDS if self.spawns else min(HTTP_HANDSHAKE_SECONDS, settings.timeout)
        )

    @property
    def kind(self) -> str:
        return "stdio" if self.spawns else "sse" if self.use_sse else "http"

    async def dial(self, era: Era) -> Transport:
        if self._http is None:
            return await StdioTransport.start(self._name, self._settings, self._limit)
        if self.use_sse and era == "legacy":
            return await HttpSse.start(self._name, self._http)
        return StreamableHttp(self._http, self._background)

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()
