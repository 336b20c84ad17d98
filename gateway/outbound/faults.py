"""Why a request of ours got no answer, in words for people."""

import socket

import aiohttp

from gateway.outbound.addresses import ForbiddenDestination, address_rule
from gateway.outbound.proxies import proxy_fault


def connection_fault(failure: Exception, section: str = "webhooks") -> str:
    """Never the library's text, which may quote the URL. `section` has the `allow_networks` that applies."""
    if isinstance(failure, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if fault := proxy_fault(failure):
        return fault
    if isinstance(failure, aiohttp.ClientConnectorDNSError | socket.gaierror):
        return "its name does not resolve"
    if isinstance(failure, aiohttp.ClientConnectorError | ForbiddenDestination):
        return f"its address {address_rule(section)}" if address_rule() in str(failure) else "cannot connect"
    return "the connection broke, or the answer was not HTTP"
