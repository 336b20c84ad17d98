"""Where a request that others direct may go: over HTTPS to a public address, or into `allow_networks`."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from yarl import URL

Networks = Sequence[IPv4Network | IPv6Network]
Resolve = Callable[[str], Awaitable[list[str]]]

MAX_URL_LENGTH = 2000
RESOLVE_SECONDS = 5
_GLOBAL_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
# What some releases of Python take for global. The last is the host of every machine in Azure.
_SPECIAL = [
    ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "3fff::/20", "168.63.129.16/32")
]


def address_rule(section: str = "webhooks") -> str:
    return f"must be https:// on a public address, or within {section}.allow_networks"


class ForbiddenDestination(OSError):
    """It names no address, since that would let a caller map the gateway's network."""

    def __init__(self) -> None:
        super().__init__(None, address_rule())


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address in _NAT64:
            return is_public(str(ip_address(int(address) & 0xFFFFFFFF)))
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _SPECIAL)


def check_address(text: str, https: bool, allowed: Networks) -> None:
    address = ip_address(text)
    plain = getattr(address, "ipv4_mapped", None) or address
    if not any(plain in network for network in allowed) and not (https and is_public(text)):
        raise ForbiddenDestination


async def allowed_addresses(
    url: URL, allowed: Networks, resolve: Resolve, *, may_be_unknown: bool = False
) -> list[str]:
    """Raises OSError unless all of them are allowed. Behind a proxy, public names often resolve only
    there: `may_be_unknown` lets such a name pass, over HTTPS."""
    https = url.scheme == "https"
    if not https and not allowed:
        raise ForbiddenDestination
    try:
        async with asyncio.timeout(RESOLVE_SECONDS):
            addresses = await resolve(url.raw_host or "")
    except OSError:
        if https and may_be_unknown:
            return []
        raise
    for address in addresses:
        check_address(address, https, allowed)
    return addresses


async def check_url(text: str, allowed: Networks, resolve: Resolve, *, may_be_unknown: bool = False) -> None:
    """Raises ValueError, completing "The url ...". A name can change, so each connection is checked too."""
    try:
        url = URL(text)
        sound = url.scheme in ("http", "https") and url.raw_host and url.port and text.isprintable()
    except ValueError:
        sound = False
    if not sound or " " in text or len(text) > MAX_URL_LENGTH:
        raise ValueError(f"must look like https://host/path, in at most {MAX_URL_LENGTH} characters")
    if url.user is not None or url.password is not None:
        raise ValueError("must have no user name or password")
    try:
        await allowed_addresses(url, allowed, resolve, may_be_unknown=may_be_unknown)
    except (OSError, UnicodeError):
        raise ValueError(f"must resolve, and {address_rule()}") from None


async def resolve_name(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, 443, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]
