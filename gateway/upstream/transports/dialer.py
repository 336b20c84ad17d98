"""Opens transports of the kind that an upstream's settings call for."""

from collections.abc import Callable

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.protocol.call import GATEWAY
from gateway.protocol.versions import Era
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.auth.contract import CredentialSource
from gateway.upstream.tls import tls_context
from gateway.upstream.transports.contract import Transport
from gateway.upstream.transports.http_client import HttpClient
from gateway.upstream.transports.http_sse import HttpSse
from gateway.upstream.transports.stdio import StdioTransport
from gateway.upstream.transports.streamable_http import StreamableHttp

HTTP_HANDSHAKE_SECONDS = 10.0
PROCESS_START_SECONDS = 90.0  # npx and uvx may first have to download the server


class Dialer:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        limit: int,
        credentials: CredentialSource,
        background: Background,
    ) -> None:
        self._name = name
        self._settings = settings
        self._limit = limit
        self._credentials = credentials
        self._background = background
        self._http: HttpClient | None = None
        if settings.url:
            self._http = HttpClient(settings.url, limit, tls_context(name, settings), credentials)
        self.spawns = self._http is None
        self.use_sse = settings.protocol == "sse"
        # How long a new transport may take to complete its handshake.
        self.patience = (
            PROCESS_START_SECONDS if self.spawns else min(HTTP_HANDSHAKE_SECONDS, settings.timeout)
        )

    @property
    def kind(self) -> str:
        return "stdio" if self.spawns else "sse" if self.use_sse else "http"

    async def dial(self, era: Era, owner: Callable[[], Principal] = lambda: GATEWAY.principal) -> Transport:
        """`owner` is whose credential the transport shows, for a request that names no principal."""
        if self._http is None:
            credential = await self._credentials.get(owner())
            return await StdioTransport.start(self._name, self._settings, credential.env, self._limit)
        if self.use_sse and era == "legacy":
            return await HttpSse.start(self._name, self._http, owner)
        return StreamableHttp(self._http, owner, self._background)

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()
