"""Carries messages between processes over the store's channels: in order, at most once, and of any size."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec
import structlog
from msgspec import Struct

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.store.contract import Delete, Put, Store, StoreError

log = structlog.get_logger()
T = TypeVar("T")

EVERYONE = "everyone"
# Redis disconnects a subscriber that it has to buffer megabytes for, so more than this goes by a record.
MAX_INLINE_BYTES = 256 * 1024
MAX_WAITING_BYTES = 256 << 20  # in each direction
BLOB_SECONDS = 120
_BLOBS = "parcels"


class _Packet(Struct, array_like=True):
    sender: str
    messages: list[bytes]
    blob: str | None = None  # the record that holds the messages instead


class MessageBus(Generic[T]):
    def __init__(
        self,
        node: str,
        store: Store,
        clock: Clock,
        decode: Callable[[bytes], T],
        on_message: Callable[[str, T], None],
        on_undelivered: Callable[[str], None],
    ) -> None:
        self.failing = False
        self._node = node
        self._store = store
        self._clock = clock
        self._decode = decode
        self._on_message = on_message
        self._on_undelivered = on_undelivered
        self._outgoing: deque[tuple[str, bytes]] = deque()
        self._incoming: deque[bytes] = deque()
        self._outgoing_bytes = self._incoming_bytes = 0
        self._sending: asyncio.Task[None] | None = None
        self._receiving: asyncio.Task[None] | None = None
        self._background = Background()
        self._stops: list[Callable[[], None]] = []

    async def open(self) -> None:
        for address in (self._node, EVERYONE):
            self._stops.append(await self._store.subscribe(_channel(address), self._receive))

    async def close(self, grace: float) -> None:
        while self._stops:
            self._stops.pop()()
        await self._background.close(grace)

    async def is_heard(self, address: str) -> bool:
        return await has_listener(self._store, address)

    def send(self, address: str, message: T) -> None:
        data = msgspec.msgpack.encode(message)
        if self._outgoing_bytes > MAX_WAITING_BYTES:
            self._on_undelivered(address)
            return
        self._outgoing.append((address, data))
        self._outgoing_bytes += len(data)
        if self._sending is None or self._sending.done():
            self._sending = self._background.spawn(self._send_all())

    async def _send_all(self) -> None:
        while self._outgoing:
            address, messages, size = self._outgoing[0][0], list[bytes](), 0
            while self._outgoing and self._outgoing[0][0] == address and size < MAX_INLINE_BYTES / 2:
                messages.append(self._outgoing.popleft()[1])
                size += len(messages[-1])
            self._outgoing_bytes -= size
            try:
                heard, self.failing = await self._publish(address, messages, size), False
            except StoreError:
                heard, self.failing = False, True
            if not heard:
                self._on_undelivered(address)

    async def _publish(self, address: str, messages: list[bytes], size: int) -> bool:
        packet = _Packet(self._node, messages)
        if size > MAX_INLINE_BYTES:
            key, expires = f"{address} {secrets.token_hex(8)}", self._clock.now() + BLOB_SECONDS
            await self._store.commit([Put(_BLOBS, key, msgspec.msgpack.encode(messages), expires=expires)])
            packet = _Packet(self._node, [], key)
        return await self._store.publish(_channel(address), msgspec.msgpack.encode(packet))

    def _receive(self, data: bytes) -> None:
        if self._incoming_bytes <= MAX_WAITING_BYTES:
            self._incoming.append(data)
            self._incoming_bytes += len(data)
            if self._receiving is None or self._receiving.done():
                self._receiving = self._background.spawn(self._receive_all())

    async def _receive_all(self) -> None:
        while self._incoming:
            data = self._incoming.popleft()
            self._incoming_bytes -= len(data)
            try:
                packet = msgspec.msgpack.decode(data, type=_Packet)
                for message in await self._fetch(packet.blob) if packet.blob else packet.messages:
                    self._on_message(packet.sender, self._decode(message))
            except Exception:  # as from a release that speaks differently; the next may be fine
                log.exception("cannot handle a message from another gateway process")

    async def _fetch(self, blob: str) -> list[bytes]:
        with suppress(StoreError):
            if record := await self._store.get(_BLOBS, blob):
                if blob.startswith(self._node):
                    self._background.spawn(self._store.commit([Delete(_BLOBS, blob)]), expected=(StoreError,))
                return msgspec.msgpack.decode(record.value, type=list[bytes])
        return []


async def has_listener(store: Store, address: str) -> bool:
    return await store.publish(_channel(address), msgspec.msgpack.encode(_Packet("", [])))


def _channel(address: str) -> str:
    return f"relay:{address}"
