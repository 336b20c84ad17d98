"""Opens transports of the kind that an upstream's settings call for."""

import ssl
from collections.abc import Callable
from functools import partial

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.outbound.oauth import trusting
from gateway.protocol.call import GATEWAY
from gateway.protocol.versions import Era
from gateway.settings.document import ConfigError
from gateway.settings.upstream import Upstream, UpstreamTls
from gateway.upstream.auth.access_tokens import AccessTokens, IdentitySigner, bare_url
from gateway.upstream.transports.contract import Headers, Transport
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
        settings: Upstream,
        limit: int,
        signer: IdentitySigner,
        clock: Clock,
        background: Background,
    ) -> None:
        self._name = name
        self._settings = settings
        self._limit = limit
        self._signer = signer
        self._background = background
        self._http: HttpClient | None = None
        if settings.url:
            tls_context, tokens = partial(_tls_context, settings.tls, f"upstreams.{name}.tls"), None
            if settings.oauth:  # whose provider is often a public one
                tokens = AccessTokens(settings.oauth, settings.url, tls_context(True), clock, background)
            self._http = HttpClient(settings.url, settings.headers, limit, tls_context(False), tokens)
            self._audience = bare_url(settings.url)
        self.spawns = self._http is None
        self.use_sse = settings.protocol == "sse"
        # How long a new transport may take to complete its handshake.
        self.patience = (
            PROCESS_START_SECONDS if self.spawns else min(HTTP_HANDSHAKE_SECONDS, settings.timeout)
        )

    @property
    def kind(self) -> str:
        return "stdio" if self.spawns else "sse" if self.use_sse else "http"

    async def dial(self, era: Era, whom: Callable[[], Principal] = lambda: GATEWAY.principal) -> Transport:
        """`whom` is who the transport's requests are for, where they do not say so themselves."""
        if (http := self._http) is None:
            return await StdioTransport.start(self._name, self._settings, self._limit)
        if self._settings.forward_identity:
            http = http.adding(lambda: self.identity(whom()))
        if self.use_sse and era == "legacy":
            return await HttpSse.start(self._name, http)
        return StreamableHttp(http, self._background)

    def identity(self, principal: Principal) -> Headers:
        return self._signer.headers(principal, self._audience)

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()


def check_tls(name: str, settings: Upstream) -> None:
    _tls_context(settings.tls, f"upstreams.{name}.tls", False)


def _tls_context(tls: UpstreamTls | None, key: str, and_system: bool) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = trusting(tls.ca, f"{key}.ca", and_system=and_system)
    try:
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        reason = "it is not a matching PEM pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"{key}: cannot use {tls.cert} with its key: {reason}") from None
    return context
