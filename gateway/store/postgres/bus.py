"""Publish and subscribe by NOTIFY, on one connection that is opened again when it breaks. See schema.sql."""

import asyncio
import base64
from collections.abc import Callable
from contextlib import suppress

from gateway.base.background import Background
from gateway.store.contract import StoreError, Subscriber
from gateway.store.postgres.commits import lock_number
from gateway.store.postgres.connecting import Connection, Direct, as_store_error
from gateway.store.postgres.pool import WAIT_SECONDS, Pool
from gateway.store.subscribers import ConfirmedSubscribers, Subscribers

RECONNECT_SECONDS = 0.1
PING_SECONDS = 2.0
# The server then drops a process that has frozen, whose unread messages it would have to keep.
_END_WHEN_SILENT = "SET idle_session_timeout = '60s'"
_SUBSCRIBED = "x'4D435003'::integer, $1"


class PostgresBus:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._changed = asyncio.Event()
        self._subscribers = ConfirmedSubscribers("PostgreSQL", lambda _channel: self._changed.set())
        self._listener: asyncio.Task[None] | None = None
        self._background = Background()

    async def publish(self, channel: str, message: bytes) -> bool:
        async def publish(connection: Connection) -> bool:
            query = "SELECT publish($1, $2, $3)"
            return bool(await connection.fetchval(query, channel.encode(), lock_number(channel), message))

        return await self._pool.run(publish, size=len(message))

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        if self._listener is None:
            self._listener = self._background.spawn(self._listen_forever())
        async with self._subscribers.adding(channel, subscriber, WAIT_SECONDS) as stop:
            self._changed.set()
        return stop

    def reconnect(self) -> None:
        if self._listener is not None and self._listener is not asyncio.current_task():
            self._listener.cancel()
            self._listener = self._background.spawn(self._listen_forever())

    async def close(self) -> None:
        self._listener = None
        await self._background.close()

    async def _listen_forever(self) -> None:
        while True:
            try:
                with as_store_error():
                    async with asyncio.timeout(WAIT_SECONDS):
                        connection = await self._pool.connect()
                    try:
                        await self._listen(connection)
                    finally:
                        connection.terminate()
            except StoreError as error:
                self._subscribers.failure = str(error)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _listen(self, connection: Direct) -> None:
        connection.add_termination_listener(lambda _: self._changed.set())
        listening: dict[str, _Listener] = {}
        while True:
            self._changed.clear()
            async with asyncio.timeout(WAIT_SECONDS):
                await connection.execute(_END_WHEN_SILENT)  # which serves as a ping too
                for channel in listening.keys() - self._subscribers.confirmed.keys():
                    await listening.pop(channel).stop(connection)
                for channel, confirmed in list(self._subscribers.confirmed.items()):
                    if channel not in listening:
                        listening[channel] = _Listener(channel, self._subscribers)
                        await listening[channel].start(connection)
                    confirmed.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(PING_SECONDS):
                    await self._changed.wait()


class _Listener:
    """To one channel, on one connection."""

    def __init__(self, channel: str, subscribers: Subscribers) -> None:
        self._channel = channel
        self._subscribers = subscribers
        self._name = ""
        self._parts: list[bytes] = []

    async def start(self, connection: Direct) -> None:
        self._name = await connection.fetchval("SELECT channel_name($1)", self._channel.encode())
        await connection.add_listener(self._name, self._receive)
        await connection.execute(f"SELECT pg_advisory_lock_shared({_SUBSCRIBED})", lock_number(self._channel))

    async def stop(self, connection: Direct) -> None:
        await connection.execute(
            f"SELECT pg_advisory_unlock_shared({_SUBSCRIBED})", lock_number(self._channel)
        )
        await connection.remove_listener(self._name, self._receive)

    def _receive(self, _connection: object, _pid: int, _name: str, payload: object) -> None:
        following, _, part = str(payload).partition(" ")
        self._parts.append(base64.b64decode(part))
        if following == "0":
            message, self._parts = b"".join(self._parts), []
            self._subscribers.deliver(self._channel, message)
