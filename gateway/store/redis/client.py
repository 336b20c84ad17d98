"""The connections to whichever Redis is the primary, with their errors translated and their waits short."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import structlog
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import MasterDownError, OutOfMemoryError, ReadOnlyError, RedisError, ResponseError

from gateway.base.background import Background
from gateway.base.signals import Signal
from gateway.store.contract import StoreError
from gateway.store.redis.sentinel import Address, Sentinels

log = structlog.get_logger()

PREFIX = "mcp-gateway:"
MAX_CONNECTIONS = 64
WAIT_SECONDS = 2.0
BYTES_PER_SECOND = 8 << 20  # a large command is given time to be sent at this rate
ASK_SENTINELS_SECONDS = 0.5

_DEMOTED = (ReadOnlyError, MasterDownError)


class RedisClient(Redis):
    def __init__(self, url: str) -> None:
        self.moved: Signal[[]] = Signal()  # so a connection from before may lead to a replica
        try:
            self.sentinels = Sentinels(url) if "+sentinel" in url.partition(":")[0] else None
            self._options: dict[str, Any] = dict(parse_url(self.sentinels.url if self.sentinels else url))
            super().__init__(connection_pool=self._new_pool())
            self.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # shows an unknown option
        except (TypeError, ValueError, RedisError):
            raise StoreError("the Redis URL has an option that is unknown or has a wrong value") from None
        self._background = Background()

    async def locate(self) -> None:
        if self.sentinels is not None:
            self._move_to(await self.sentinels.primary())
            self._background.spawn(self._follow(self.sentinels))

    async def execute_command(self, *command: Any, **options: Any) -> Any:
        """The library's own `socket_timeout` uses `asyncio.wait_for`, which in Python 3.11 can swallow
        a cancellation, and costs a task for each command."""
        pool, size = self.connection_pool, len(command[-1]) if isinstance(command[-1], bytes) else 0
        async with asyncio.timeout(WAIT_SECONDS + size / BYTES_PER_SECOND):
            try:
                return await super().execute_command(*command, **options)  # type: ignore[no-untyped-call]
            except _DEMOTED:  # so it wrote nothing
                if pool is self.connection_pool:
                    self._reconnect()
            return await super().execute_command(*command, **options)  # type: ignore[no-untyped-call]

    async def parse_response(self, connection: Any, command_name: Any, **options: Any) -> Any:
        try:
            return await super().parse_response(connection, command_name, **options)
        except ResponseError as error:
            if str(error).startswith("Protocol error"):  # as for too large a command. Redis then hangs up.
                await connection.disconnect(nowait=True)
            raise

    async def disconnect(self) -> None:
        await self._background.close()
        await self.aclose(close_connection_pool=True)
        if self.sentinels is not None:
            await self.sentinels.close()

    async def _follow(self, sentinels: Sentinels) -> None:
        """A primary that the Sentinels have given up may go on taking writes, and never say so."""
        while True:
            await asyncio.sleep(ASK_SENTINELS_SECONDS)
            with suppress(StoreError):
                if (address := await sentinels.primary()) != (self._options["host"], self._options["port"]):
                    log.warning("Redis has a new primary", host=address[0], port=address[1])
                    self._move_to(address)

    def _move_to(self, address: Address) -> None:
        self._options["host"], self._options["port"] = address
        self._reconnect()

    def _reconnect(self) -> None:
        old, self.connection_pool = self.connection_pool, self._new_pool()
        self._background.spawn(old.disconnect(), expected=(RedisError, OSError))
        self.moved.send()

    def _new_pool(self) -> BlockingConnectionPool:
        defaults: dict[str, Any] = {
            "max_connections": MAX_CONNECTIONS,
            "timeout": WAIT_SECONDS,
            "socket_timeout": None,
            "socket_connect_timeout": WAIT_SECONDS,
            "socket_keepalive": True,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),  # a command that may have run is not the library's to repeat
            "redis_connect_func": _require_primary,
        }
        return BlockingConnectionPool(**defaults | self._options)


async def _require_primary(connection: AbstractConnection) -> None:
    """A replica would serve stale reads, and count none of the primary's subscribers."""
    await connection.on_connect()
    await connection.send_command("DEL", f"{PREFIX}nothing")
    await connection.read_response()


@contextmanager
def as_store_error() -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError as error:
        raise StoreError("Redis is full; raise its maxmemory, or shorten activity.retention") from error
    except (RedisError, OSError) as error:
        raise StoreError(f"Redis: {str(error) or 'no answer in time'}") from error
