"""An upstream's own certificate authority, client certificate and proxy."""

import os
import ssl

from gateway.outbound.proxies import Proxies
from gateway.outbound.tls import trusting
from gateway.settings.document import ConfigError
from gateway.settings.upstream import UpstreamSettings


def tls_context(name: str, settings: UpstreamSettings, *, and_system: bool = False) -> ssl.SSLContext | None:
    tls, key = settings.tls, f"upstreams.{name}.tls"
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


def own_proxies(settings: UpstreamSettings) -> Proxies | None:
    return None if settings.proxy is None else Proxies.of(settings.proxy, os.environ, overriding=True)
