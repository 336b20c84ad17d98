"""What the sections of the configuration are made of."""

import ipaddress

from msgspec import Meta, Struct
from yarl import URL

from gateway.settings.document import Invalid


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
