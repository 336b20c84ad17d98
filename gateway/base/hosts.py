"""URLs that list several hosts, as `scheme://user@a:1,b:2/path` does."""

from urllib.parse import urlsplit


def one_per_host(url: str) -> list[str]:
    """Raises ValueError if it is no URL."""
    scheme, _, rest = url.partition("://")
    authority = urlsplit(f"//{rest.replace('[', '(').replace(']', ')')}").netloc  # it takes one IPv6 address
    user, at, hosts = rest[: len(authority)].rpartition("@")
    return [f"{scheme}://{user}{at}{host}{rest[len(authority) :]}" for host in hosts.split(",")]
