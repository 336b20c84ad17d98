"""The forms that `store` takes."""

import re
from collections.abc import Iterator

from yarl import URL

from gateway.base.hosts import one_per_host
from gateway.settings.document import Invalid

# The path that each scheme takes.
_PATHS = {
    **dict.fromkeys(("postgresql", "postgres"), r"/?[^/]*"),
    **dict.fromkeys(("redis", "rediss"), r"/?[0-9]*"),
    **dict.fromkeys(("redis+sentinel", "rediss+sentinel"), r"/[^/]+(/[0-9]*)?"),
}
_FORMS = (
    "sqlite:///path, postgresql://user:password@host[:port]/database, "
    "redis://[:password@]host[:port][/db], or redis+sentinel://host,host/name"
)


def check_store(text: str) -> None:
    if not text:
        raise Invalid("store", because=f"it is empty; expected {_FORMS}")
    if not re.fullmatch(r"sqlite:///.+", text, re.IGNORECASE) and not _servers(text):
        raise Invalid("store", because=f"expected {_FORMS}. Percent-encode any @ / ? or # in a password")


def store_secrets(text: str) -> Iterator[str]:
    for url in _servers(text):
        yield from (url.password or "", url.raw_password or "")
        yield from (value for name, value in url.query.items() if name.endswith("password"))


def _servers(text: str) -> list[URL]:
    """One for each host that it lists. None at all if it is not a server's URL."""
    try:
        urls = [URL(each) for each in one_per_host(text)]
    except ValueError:
        return []
    scheme, path = urls[0].scheme, urls[0].path
    if scheme not in _PATHS or not re.fullmatch(_PATHS[scheme], path):
        return []
    if scheme.startswith("postgres"):
        # Its library would take what follows a first @ for the host, and name that in its errors.
        is_whole = text.partition("?")[0].count("@") <= 1 and not urls[0].fragment
        return urls if is_whole and all(url.host or "host" in url.query for url in urls) else []
    return urls if all(url.host for url in urls) and (len(urls) == 1 or "sentinel" in scheme) else []
