"""Opens the engine that a store URL names."""

from pathlib import Path

from gateway.base.clock import Clock
from gateway.store.contract import Store, StoreError
from gateway.store.sqlite.store import SqliteStore


def sqlite_path(url: str) -> Path | None:
    return Path(url.removeprefix("sqlite:///")) if url.startswith("sqlite:///") else None


async def open_store(url: str, clock: Clock) -> Store:
    if path := sqlite_path(url):
        return await SqliteStore.open(path, clock)
    if url.startswith("redis"):
        from gateway.store.redis.store import RedisStore  # its library takes a while to import

        return await RedisStore.open(url, clock)
    try:
        from gateway.store.postgres.store import PostgresStore
    except ImportError:
        raise StoreError('PostgreSQL needs an extra: pip install ".[postgres]"') from None
    return await PostgresStore.open(url, clock)
