"""Requests to an address that someone other than the operator may have chosen."""

import socket
import ssl
from collections.abc import Mapping
from functools import partial

import aiohttp

from gateway import __version__
from gateway.outbound.addresses import Networks, Resolve, allowed_addresses, check_address
from gateway.outbound.proxies import Proxies
from gateway.outbound.urls import as_written

_HEADERS = {"User-Agent": f"mcp-gateway/{__version__}", "Accept-Encoding": "identity"}


class GuardedClient:
    """It follows no redirect. Its caller bounds the time, the size, and how many run at once."""

    def __init__(
        self, allowed: Networks, tls: ssl.SSLContext | None, proxies: Proxies, resolve: Resolve
    ) -> None:
        self._allowed = allowed
        self._proxies = proxies
        self._resolve = resolve
        self._direct = {
            scheme: _session(tls, partial(_guarded_socket, scheme == "https", allowed))
            for scheme in ("https", "http")
        }
        self._proxied = _session(tls, None)

    async def aclose(self) -> None:
        for session in (*self._direct.values(), self._proxied):
            await session.close()

    async def request(
        self,
        method: str,
        text: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        *,
        may_be_unknown: bool = False,
    ) -> aiohttp.ClientResponse:
        url = as_written(text)
        if (proxy := self._proxies.for_url(url)) is not None:
            # The proxy looks the name up again, and may be told another address. Over HTTPS, whoever is there
            # must have the name's certificate. Over HTTP, the proxy is given the address that was checked.
            found = await allowed_addresses(url, self._allowed, self._resolve, may_be_unknown=may_be_unknown)
            if url.scheme == "http":
                url, headers = url.with_host(found[0]), {**headers, "Host": url.host_port_subcomponent or ""}
        session = self._direct[url.scheme] if proxy is None else self._proxied
        return await session.request(
            method, url, data=body, headers=headers, allow_redirects=False, proxy=proxy
        )


def _session(tls: ssl.SSLContext | None, guard: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,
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
