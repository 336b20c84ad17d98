"""Carries small messages between processes over the store's channels: in order, and at most once."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

import msgspec
import structlog
from msgspec import Struct

from gateway.base.background import Background
from gateway.store.contract import Store, StoreError

log = structlog.get_logger()
T = TypeVar("T")

EVERYONE = "everyone"
MAX_PACKET_BYTES = 128 << 10  # no more messages are added to one of this size
MAX_WAITING_BYTES = 64 << 20


class _Packet(Struct, array_like=True):
    sender: str
    messages: list[bytes]


class MessageBus(Generic[T]):
    def __init__(
        self,
        node: str,
        store: Store,
        decode: Callable[[bytes], T],
        on_message: Callable[[str, T], None],
        on_undelivered: Callable[[str], None],
    ) -> None:
        self.failing = False
        self._node = node
        self._store = store
        self._decode = decode
        self._on_message = on_message
        self._on_undelivered = on_undelivered
        self._outgoing: deque[tuple[str, bytes]] = deque()
        self._outgoing_bytes = 0
        self._sending: asyncio.Task[None] | None = None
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

    def send(self, address: str, message: T, *, urgent: bool = False) -> None:
        """An urgent one overtakes those that are waiting."""
        data = msgspec.msgpack.encode(message)
        if urgent and (address, data) not in islice(self._outgoing, 1):
            self._outgoing.appendleft((address, data))
        elif not urgent and self._outgoing_bytes <= MAX_WAITING_BYTES:
            self._outgoing.append((address, data))
        else:
            self._on_undelivered(address)
            return
        self._outgoing_bytes += len(data)
        if self._sending is None or self._sending.done():
            self._sending = self._background.spawn(self._send_all())

    async def _send_all(self) -> None:
        while self._outgoing:
            address, messages, size = self._outgoing[0][0], list[bytes](), 0
            while self._outgoing and self._outgoing[0][0] == address and size < MAX_PACKET_BYTES:
                messages.append(self._outgoing.popleft()[1])
                size += len(messages[-1])
            self._outgoing_bytes -= size
            packet = msgspec.msgpack.encode(_Packet(self._node, messages))
            try:
                heard, self.failing = await self._store.publish(_channel(address), packet), False
            except StoreError:
                heard, self.failing = False, True
            if not heard:
                self._on_undelivered(address)

    def _receive(self, data: bytes) -> None:
        packet = msgspec.msgpack.decode(data, type=_Packet)
        for message in packet.messages:
            try:
                self._on_message(packet.sender, self._decode(message))
            except Exception:  # as from a release that speaks differently; the next may be fine
                log.exception("cannot handle a message from another gateway process")


async def has_listener(store: Store, address: str) -> bool:
    return await store.publish(_channel(address), msgspec.msgpack.encode(_Packet("", [])))


def _channel(address: str) -> str:
    return f"relay:{address}"
