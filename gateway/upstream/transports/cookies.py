"""The cookies of one upstream session, by which a load balancer keeps it on one replica."""

from collections.abc import Sequence

import aiohttp
from yarl import URL

from gateway.upstream.transports.contract import Headers

MAX_BYTES = 16 * 1024


class Cookies:
    def __init__(self) -> None:
        self._jar: aiohttp.CookieJar | None = None  # most servers set none

    def take(self, lines: Sequence[str], url: URL) -> None:
        """`lines` are those of Set-Cookie."""
        if self._jar is None:
            # "unsafe" only means that it also takes cookies from an IP address.
            self._jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)
        self._jar.update_cookies_from_headers(lines, url)
        if sum(len(cookie.OutputString()) for cookie in self._jar) > MAX_BYTES:
            self._jar.clear()
            self._jar.update_cookies_from_headers(lines if sum(map(len, lines)) <= MAX_BYTES else (), url)

    def pairs(self, url: URL) -> tuple[str, ...]:
        found = self._jar.filter_cookies(url).values() if self._jar else ()
        return tuple(filter(str.isprintable, (f"{cookie.key}={cookie.coded_value}" for cookie in found)))

    def added_to(self, headers: Headers, url: URL) -> Headers:
        """After any that the operator wrote."""
        if self._jar is None or not (pairs := self.pairs(url)):
            return headers
        return {**headers, "Cookie": "; ".join(filter(None, (headers.get("Cookie"), *pairs)))}
