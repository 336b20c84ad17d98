"""Asks Redis's Sentinels where the primary is."""

from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio import Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.base.hosts import one_per_host
from gateway.store.contract import StoreError

SENTINEL_PORT = 26379
SENTINEL_SECONDS = 0.5  # for each one to answer

Address = tuple[str, int]


class Sentinels:
    """Of `redis+sentinel://[user:password@]host:port,host:port/name[/db]`."""

    def __init__(self, url: str) -> None:
        sentinels = [urlsplit(each) for each in one_per_host(url)]
        scheme, authority, path, query, _ = sentinels[0]
        user, at, _ = authority.rpartition("@")
        name, _, database = path.removeprefix("/").partition("/")
        options = dict(parse_qsl(query))
        own = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        self._name = unquote(name)
        # As if the primary were at a fixed address, which `primary` then replaces.
        self.url = f"{scheme.partition('+')[0]}://{user}{at}primary/{database}?{urlencode(options)}"
        tls: dict[str, Any] = {key: value for key, value in parse_url(self.url).items() if key[:4] == "ssl_"}
        self._sentinel: Any = Sentinel(
            [(each.hostname or "", each.port or SENTINEL_PORT) for each in sentinels],
            sentinel_kwargs={
                "socket_timeout": SENTINEL_SECONDS,
                "socket_connect_timeout": SENTINEL_SECONDS,
                "retry": Retry(NoBackoff(), 0),
                "protocol": 2,
                "ssl": scheme.startswith("rediss"),
                **own,
                **tls,
            },
        )

    async def primary(self) -> Address:
        try:
            host, port = await self._sentinel.discover_master(self._name)
        except (RedisError, OSError):  # whose text has the connections' settings
            advice = "check their addresses, the name, and sentinel_password"
            raise StoreError(
                f"no Sentinel knows of a working primary named '{self._name}'; {advice}"
            ) from None
        return host, port

    async def close(self) -> None:
        each: Redis
        for each in self._sentinel.sentinels:
            await each.aclose()
