"""Why a request of ours got no answer, in words for people."""

import socket

import aiohttp

from gateway.outbound.addresses import ForbiddenDestination
from gateway.outbound.proxies import proxy_fault


def connection_fault(failure: Exception) -> str:
    """Never the library's text, which may quote the URL."""
    if isinstance(failure, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if fault := proxy_fault(failure):
        return fault
    if isinstance(failure, aiohttp.ClientConnectorDNSError | socket.gaierror):
        return "its name does not resolve"
    if isinstance(failure, aiohttp.ClientConnectorError | ForbiddenDestination):
        forbidden = str(ForbiddenDestination().strerror)
        return f"its address {forbidden}" if forbidden in str(failure) else "cannot connect"
    return "the connection broke, or the answer was not HTTP"
