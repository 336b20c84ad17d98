"""What the sections of the configuration are made of."""

import ipaddress
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from msgspec import Meta, Struct
from yarl import URL

from gateway.settings.document import Invalid

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def about(description: str, *, ge: int | None = None, le: int | None = None) -> Meta:
    return Meta(description=description, ge=ge, le=le)


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


def web_url(text: str, *key: str | int) -> URL:
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port and " " not in text:
            return url
    except ValueError:
        pass
    raise Invalid(*key, because="expected a URL such as https://host:port/path")


def check_headers(headers: Mapping[str, str], url: URL, own: Container[str]) -> None:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or not value.isprintable():
            raise Invalid("headers", name, because="is not a legal HTTP header; look for a line break")
        if name.lower() in own:
            raise Invalid("headers", name, because="is set by the gateway; remove it")
        if name.lower() == "authorization" and (url.user or url.password):
            raise Invalid("headers", name, because="the URL has a user name too; remove one of them")


def proxy_url(text: str, *key: str) -> URL:
    with suppress(Invalid):
        url = web_url(text)
        if url.path_qs == "/" and f"{url.user}{url.password}".isascii() and ":" not in (url.user or ""):
            return url
    raise Invalid(*key, because="expected a proxy's URL, such as http://user:password@host:3128")


def check_proxy(setting: str | None) -> None:
    if setting is not None and setting.lower() not in ("none", "env"):
        if "://" not in setting:
            raise Invalid("proxy", because="expected none, env, or a URL such as http://host:3128")
        proxy_url(setting, "proxy")


def networks_in(allow_networks: Iterable[str]) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(text.strip()) for text in allow_networks]
    except ValueError as error:
        raise Invalid("allow_networks", because=f"{error}; write a CIDR such as 10.0.0.0/8") from None


def url_secrets(text: str | None) -> Iterator[str]:
    """Its password or lone user name, and the values in its query, both as written and decoded."""
    parts = urlsplit(text or "")
    for value in (
        parts.password or parts.username or "",
        *(pair.partition("=")[2] for pair in parts.query.split("&")),
    ):
        yield from (value, unquote(value))


def protected_url(text: str | None, key: str) -> None:
    if text is not None and not is_protected(web_url(text, key)):
        raise Invalid(key, because="must be https://, unless it is on this machine")


def is_protected(url: URL) -> bool:
    """Whether secrets and signing keys are safe on their way to it and back."""
    return url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host or ""))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
