"""The connection to Redis, with its errors translated and its waits short."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.store.contract import StoreError

PREFIX = "mcp-gateway:"
MAX_CONNECTIONS = 64
WAIT_SECONDS = 2.0


class _Prompt(Redis):
    """The library's own `socket_timeout` uses `asyncio.wait_for`, which in Python 3.11 can swallow
    a cancellation, and costs a task for each command."""

    async def execute_command(self, *command: Any, **options: Any) -> Any:
        async with asyncio.timeout(WAIT_SECONDS):
            return await super().execute_command(*command, **options)  # type: ignore[no-untyped-call]


def connect(url: str) -> Redis:
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MAX_CONNECTIONS,
            timeout=WAIT_SECONDS,
            socket_timeout=None,
            socket_connect_timeout=WAIT_SECONDS,
            socket_keepalive=True,
            protocol=2,
            retry=Retry(NoBackoff(), 0),  # a command that may have run is not the library's to repeat
        )
        pool.make_connection()  # type: ignore[no-untyped-call]  # shows an unknown option now
    except (TypeError, ValueError, RedisError):
        raise StoreError("the Redis URL has an option that is unknown or has a wrong value") from None
    return _Prompt.from_pool(pool)


@contextmanager
def as_store_error() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        raise StoreError(f"Redis: {str(error) or 'no answer in time'}") from error
