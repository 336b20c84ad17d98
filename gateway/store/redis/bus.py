"""Publish and subscribe on Redis, on one connection that is opened again when it breaks."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoPermissionError, RedisError

from gateway.base.background import Background
from gateway.store.contract import StoreError, Subscriber
from gateway.store.redis.client import PREFIX, WAIT_SECONDS, RedisClient, as_store_error
from gateway.store.subscribers import ConfirmedSubscribers

RECONNECT_SECONDS = 0.1
# A connection that has been quiet this long is pinged, and dropped if it stays quiet as long again.
QUIET_SECONDS = 5.0

_NO_RIGHTS = f"Redis's user may not use the gateway's channels; add `&{PREFIX}* +@pubsub` to its ACL"


class RedisBus:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        # Channels are common to all of a server's databases.
        self._prefix = f"{PREFIX}{client.connection_pool.connection_kwargs.get('db', 0)}:"
        self._subscribers = ConfirmedSubscribers("Redis", self._unsubscribe)
        self._connection: AbstractConnection | None = None
        self._reader: asyncio.Task[None] | None = None
        self._background = Background()
        client.moved.connect(self._reconnect)

    async def publish(self, channel: str, message: bytes) -> bool:
        with as_store_error():
            try:
                return bool(await self._client.publish(self._prefix + channel, message))
            except NoPermissionError:
                raise StoreError(_NO_RIGHTS) from None

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        if self._reader is None:
            self._reader = self._background.spawn(self._read_forever())
        async with self._subscribers.adding(channel, subscriber, WAIT_SECONDS) as stop:
            await self._command("SUBSCRIBE", self._prefix + channel)
        return stop

    async def close(self) -> None:
        self._reader = None
        await self._background.close()

    def _reconnect(self) -> None:
        if self._reader is not None:
            self._reader.cancel()
            self._reader = self._background.spawn(self._read_forever())

    def _unsubscribe(self, channel: str) -> None:
        self._background.spawn(self._command("UNSUBSCRIBE", self._prefix + channel, unless=channel))

    async def _command(self, *command: str, unless: str | None = None) -> None:
        """Without a connection there is nothing to do: the next one subscribes to what is wanted then."""
        if (
            self._connection is not None
            and self._connection.is_connected
            and unless not in self._subscribers.confirmed
        ):
            with suppress(RedisError, OSError):
                await self._connection.send_command(*command)

    async def _read_forever(self) -> None:
        while True:
            connection = self._client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
            try:
                async with asyncio.timeout(WAIT_SECONDS):
                    await connection.connect()
                self._connection = connection
                if channels := self._subscribers.channels():
                    await self._command("SUBSCRIBE", *(self._prefix + channel for channel in channels))
                await self._read(connection)
            except NoPermissionError:
                self._subscribers.failure = _NO_RIGHTS
            except (RedisError, OSError) as error:
                self._subscribers.failure = f"Redis: {str(error) or 'no answer in time'}"
            finally:
                if self._connection is connection:
                    self._connection = None
                await connection.disconnect(nowait=True)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _read(self, connection: AbstractConnection) -> None:
        heard = time.monotonic()
        while connection.is_connected and time.monotonic() - heard < 2 * QUIET_SECONDS:
            reply = await connection.read_response(timeout=QUIET_SECONDS)
            if reply is None:
                await self._command("PING")
                continue
            heard = time.monotonic()
            if isinstance(reply, list) and reply[0] in (b"message", b"subscribe"):
                channel = reply[1].decode().removeprefix(self._prefix)
                if reply[0] == b"message":
                    self._subscribers.deliver(channel, reply[2])
                elif channel in self._subscribers.confirmed:
                    self._subscribers.confirmed[channel].set()
