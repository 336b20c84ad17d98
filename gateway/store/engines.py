"""Opens the engine that a store URL names."""

from pathlib import Path

from gateway.base.clock import Clock
from gateway.store.contract import Store
from gateway.store.sqlite import SqliteStore


def sqlite_path(url: str) -> Path | None:
    return Path(url.removeprefix("sqlite:///")) if url.startswith("sqlite:///") else None


async def open_store(url: str, clock: Clock) -> Store:
    if path := sqlite_path(url):
        return await SqliteStore.open(path, clock)
    from gateway.store.redis import RedisStore  # its library takes a while to import

    return await RedisStore.open(url, clock)
