"""Publish and subscribe between the processes that share a SQLite file.

Messages pass through a table, which subscribers poll. A subscriber also holds a shared lock on a
file named after its channel. The system drops that lock when the process dies, so a publisher
knows at once whether anyone is there.
"""

import asyncio
import fcntl
import hashlib
import os
import secrets
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from gateway.base.background import Background
from gateway.store.contract import StoreError, Subscriber
from gateway.store.sqlite.thread import SqliteThread
from gateway.store.subscribers import Subscribers

POLL_SECONDS = (0.001, 0.05)  # while messages flow, and when it has been quiet
MESSAGE_LIFE_SECONDS = 30


class SqliteBus:
    def __init__(self, path: Path, writer: SqliteThread, reader: SqliteThread) -> None:
        self._folder = Path(f"{path.resolve()}-channels")
        self._writer = writer
        self._reader = reader
        self._sender = secrets.token_hex(8)
        self._locks: dict[str, int] = {}
        self._subscribers = Subscribers(lambda channel: os.close(self._locks.pop(channel)))
        self._poller: asyncio.Task[None] | None = None
        self._background = Background()

    async def publish(self, channel: str, message: bytes) -> bool:
        def insert(db: sqlite3.Connection) -> bool:
            if not _is_locked(self._lock_file(channel)):
                return False
            self._writer.sync(False)
            query = "INSERT INTO messages (sender, channel, time, body) VALUES (?, ?, ?, ?)"
            db.execute(query, (self._sender, channel, time.time(), message))
            return True

        heard = await self._writer.run(insert)
        self._subscribers.deliver(channel, message)
        return heard

    async def subscribe(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        ((newest,),) = await self._reader.rows("SELECT coalesce(max(id), 0) FROM messages")
        lock = await self._reader.run(lambda _: self._lock(channel))
        if self._locks.setdefault(channel, lock) != lock:
            os.close(lock)
        if self._poller is None:
            self._poller = self._background.spawn(self._poll(newest))
        return self._subscribers.add(channel, subscriber)

    async def sweep(self) -> None:
        old = time.time() - MESSAGE_LIFE_SECONDS
        await self._writer.delete_where("messages", "time < ?", (old,), at_once=32)

        def remove_stale(_: sqlite3.Connection) -> None:
            for file in self._folder.glob("*"):
                with suppress(FileNotFoundError):
                    if file.stat().st_mtime < old and not _is_locked(file):
                        file.unlink()

        await self._writer.run(remove_stale)

    async def close(self) -> None:
        await self._background.close()
        while self._locks:
            os.close(self._locks.popitem()[1])

    def _lock_file(self, channel: str) -> Path:
        return self._folder / hashlib.sha256(channel.encode()).hexdigest()[:32]

    def _lock(self, channel: str) -> int:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._lock_file(channel).touch()
        descriptor = os.open(self._lock_file(channel), os.O_RDONLY | os.O_CREAT)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    async def _poll(self, seen: int) -> None:
        fastest, slowest = POLL_SECONDS
        pause = fastest
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, slowest)
            with suppress(StoreError):
                # Only what this process subscribes to is read, and not what it sent itself.
                channels = self._subscribers.channels()
                wanted = f"sender != ? AND channel IN ({','.join('?' * len(channels))})"
                shown = f"id, channel, CASE WHEN {wanted} THEN body END"
                query = f"SELECT {shown} FROM messages WHERE id > ? LIMIT 256"
                for number, channel, body in await self._reader.rows(query, (self._sender, *channels, seen)):
                    seen = number
                    if body is not None:
                        pause = fastest
                        self._subscribers.deliver(channel, body)


def _is_locked(file: Path) -> bool:
    try:
        with ExitStack() as stack:
            # One process asks at a time, or it could take another's question for a subscriber.
            stack.callback(os.close, folder := os.open(file.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
            fcntl.flock(stack.enter_context(file.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
