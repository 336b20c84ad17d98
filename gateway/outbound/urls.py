"""URLs that are sent as they were written.

yarl would turn `%3A` into `:`, and a server that routes by the raw path, or signs the query, would refuse it.
"""

from urllib.parse import quote, urljoin, urlsplit

from yarl import URL

_KEPT = "%!$&'()*+,/:;=?@[]|^"  # besides letters, digits and -._~


def as_written(text: str, base: URL | None = None) -> URL:
    """Only what a request line cannot carry is escaped. Raises ValueError."""
    text = urljoin(str(base), text) if base else text
    url, parts = URL(text), urlsplit(text)
    path = url.raw_path if {".", ".."} & set(parts.path.split("/")) else quote(parts.path, _KEPT)
    query = quote(parts.query, _KEPT)
    return URL(f"{url.scheme}://{url.raw_authority}{path}{'?' * bool(query)}{query}", encoded=True)


def without_secrets(url: URL) -> str:
    """With no user, password or query."""
    return f"{url.origin()}{urlsplit(str(url)).path}"
