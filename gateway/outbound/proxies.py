"""Which proxy, if any, one of the gateway's own requests goes through."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

import aiohttp
from msgspec import Struct
from yarl import URL

from gateway.settings.document import ConfigError, Invalid
from gateway.settings.section import is_loopback, proxy_url

_SCHEMES = ("https", "http")


class Proxies(Struct, frozen=True):
    by_scheme: Mapping[str, URL] = {}
    bypassed: tuple[str, ...] = ()  # the entries of NO_PROXY
    for_loopback: bool = False

    @classmethod
    def of(cls, setting: str, environment: Mapping[str, str], *, overriding: bool = False) -> "Proxies":
        """Raises ConfigError for a variable that names no usable proxy."""
        if setting.lower() == "none":
            return cls()
        if setting.lower() != "env":
            url = proxy_url(setting)
            # A proxy elsewhere would take a loopback address for its own.
            return cls(dict.fromkeys(_SCHEMES, url), (), overriding or is_loopback(url.host or ""))
        by_scheme = {}
        for scheme in _SCHEMES:
            if text := _variable(environment, scheme):
                try:
                    by_scheme[scheme] = proxy_url(text if "://" in text else f"http://{text}")
                except Invalid as error:
                    raise ConfigError(f"proxy: in {scheme.upper()}_PROXY, {error}") from None
        return cls(by_scheme, tuple(_variable(environment, "no").lower().replace(",", " ").split()))

    def for_url(self, url: URL) -> URL | None:
        host = (url.host or "").rstrip(".")
        if is_loopback(host) and not self.for_loopback:
            return None
        if any(_covers(entry, host, url.port) for entry in self.bypassed):
            return None
        return self.by_scheme.get(url.scheme)

    def secrets(self) -> list[str]:
        return [text or "" for url in self.by_scheme.values() for text in (url.password, url.raw_password)]


def ignored_variables(setting: str, environment: Mapping[str, str]) -> str | None:
    """A warning, if the environment names a proxy that `setting` leaves unused."""
    names = [f"{scheme.upper()}_PROXY" for scheme in _SCHEMES if _variable(environment, scheme)]
    if setting.lower() != "none" or not names:
        return None
    return f"the environment has {' and '.join(names)}, which the gateway follows only with `proxy: env`"


def proxy_fault(error: BaseException) -> str | None:
    """What the proxy did, if the failure is its own. aiohttp's text would quote its password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        refused = "the gateway's credentials" if error.status in (401, 407) else "to connect to it"
        return f"the proxy refused {refused}, with HTTP {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "the proxy cannot be reached"
    return None


def _variable(environment: Mapping[str, str], prefix: str) -> str:
    """Lower case wins, as it does for curl and Python."""
    return environment.get(f"{prefix}_proxy", environment.get(f"{prefix.upper()}_PROXY", "")).strip()


def _covers(entry: str, host: str, port: int | None) -> bool:
    """The standard library's matching has no networks, which Kubernetes clusters list."""
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    domain = entry.removesuffix(f":{port}").lstrip("*.").strip("[]")
    return entry == "*" or host == domain or host.endswith(f".{domain}")
