"""Notes and requests between gateway processes (nodes), and knowing which of them are alive.

Messages can be lost, so nothing here waits on one alone: nodes send beats, and compare open requests.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from cachetools import TTLCache
from msgspec import Struct

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.cluster.bus import EVERYONE, MessageBus
from gateway.store.contract import Store, StoreError

T = TypeVar("T")
Emit = Callable[[Any], None]

BEAT_SECONDS = 0.5
# A node is gone once we have heard this many of our own beats since its last. Counting them,
# rather than seconds, keeps our own stall or the store's outage from condemning anyone.
SILENT_BEATS = 10
LONELY_BEATS = 10  # with no peer in sight, only every so many is sent
COMPARE_BEATS = 4
# A node whose subscription is missing gets this long to renew it, as after a restart of Redis.
ABSENT_SECONDS = 0.6
JOIN_SECONDS = 0.15
CONFIRM_SECONDS = 3.0
CLAIM_SECONDS = 600
MAX_SERVING = 50_000


class NotDelivered(Exception):
    """The other node has not started the request, and never will."""


class Interrupted(Exception):
    """The other node may have started the request, but its answer will not come."""


class _Message(Struct, array_like=True, tag=True):
    pass


class _Beat(_Message):
    leaving: bool


class _Note(_Message):
    topic: str
    body: bytes


class _Begin(_Message):
    id: str
    topic: str
    body: bytes


class _Item(_Message):
    id: str
    body: bytes


class _End(_Message):
    id: str
    body: bytes | None  # None: there will be no answer


class _Cancel(_Message):
    id: str


class _Compare(_Message):
    awaiting: list[str]
    serving: list[str]


Message = _Beat | _Note | _Begin | _Item | _End | _Cancel | _Compare


class _Awaited(Struct):
    node: str
    on_item: Callable[[bytes], None] | None
    answer: asyncio.Future[bytes | None]


class Relay:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.node = secrets.token_hex(8)
        self.peers: set[str] = set()  # that take requests
        self._store = store
        self._clock = clock
        decode = msgspec.msgpack.Decoder(Message).decode
        self._bus: MessageBus[Message] = MessageBus(
            self.node, store, clock, decode, self._receive, self._undelivered
        )
        self._silence: Counter[str] = Counter()  # our beats since each node's last message
        self._gone: TTLCache[str, bool] = TTLCache(10_000, 86400)
        self._doubts: dict[str, asyncio.Task[bool]] = {}
        self._listeners: dict[str, Callable[[bytes], None]] = {}
        self._services: dict[str, Callable[[bytes, Emit], Awaitable[Any]]] = {}
        self._awaited: dict[str, _Awaited] = {}
        self._serving: dict[str, tuple[str, asyncio.Task[bytes | None]]] = {}
        self._work, self._tasks = Background(), Background()
        self._leaving = False

    async def join(self) -> None:
        others = await self._bus.is_heard(EVERYONE)
        await self._bus.open()
        self._tasks.spawn(self._beat_forever())
        if others:
            await asyncio.sleep(JOIN_SECONDS)  # for them to answer our first beat

    def leave(self) -> None:
        """Take no more requests. Those that are being served go on."""
        self._leaving = True
        self._bus.send(EVERYONE, _Beat(leaving=True))

    async def finish_serving(self) -> None:
        await self._work.finish()

    async def close(self) -> None:
        await self._work.close()
        await self._tasks.close()
        await self._bus.close(grace=1)

    def on(self, topic: str, kind: type[T], listener: Callable[[T], None]) -> None:
        decode = msgspec.json.Decoder(kind).decode
        self._listeners[topic] = lambda body: listener(decode(body))

    def tell(self, topic: str, value: Any, node: str | None = None) -> None:
        """A note to one node or to all others. It may be lost."""
        if node is not None or self.peers:
            self._bus.send(node or EVERYONE, _Note(topic, msgspec.json.encode(value)))

    def serve(self, topic: str, kind: type[T], service: Callable[[T, Emit], Awaitable[Any]]) -> None:
        decode = msgspec.json.Decoder(kind).decode
        self._services[topic] = lambda body, emit: service(decode(body), emit)

    async def request(
        self, node: str, topic: str, value: Any, on_item: Callable[[bytes], None] | None = None
    ) -> bytes:
        """The service's answer, encoded. Cancelling this cancels the service."""
        if self._bus.failing:
            await self._bus.is_heard(node)  # raises StoreError, unless the store is back
        request_id, answer = secrets.token_hex(12), asyncio.get_running_loop().create_future()
        self._awaited[request_id] = _Awaited(node, on_item, answer)
        self._silence.setdefault(node, 0)
        try:
            self._bus.send(node, _Begin(request_id, topic, msgspec.json.encode(value)))
            body: bytes | None = await answer
        finally:
            del self._awaited[request_id]
            if answer.cancelled():
                self._bus.send(node, _Cancel(request_id))
        if body is not None:
            return body
        with suppress(StoreError):
            if await self._claim(request_id):
                raise NotDelivered
        raise Interrupted

    async def tell_and_confirm(self, topic: str, value: Any) -> None:
        """Have every peer serve this before going on, as far as they are prompt and alive."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CONFIRM_SECONDS):
                await asyncio.gather(
                    *(self.request(peer, topic, value) for peer in self.peers), return_exceptions=True
                )

    async def is_alive(self, node: str) -> bool:
        if node in self._gone:
            return False
        if node not in self._doubts:
            self._doubt(node)
        return await asyncio.shield(self._doubts[node])

    def _doubt(self, node: str) -> None:
        async def check() -> bool:
            try:
                for _ in range(3):
                    if await self._bus.is_heard(node):
                        return True
                    await asyncio.sleep(ABSENT_SECONDS / 3)
                self._lose(node)
                return False
            finally:
                del self._doubts[node]

        self._doubts[node] = self._tasks.spawn(check(), expected=(StoreError,))

    async def _claim(self, request_id: str) -> bool:
        """The node that serves a request and the one that gives up on it race for this. One wins."""
        return (
            await self._store.increment(f"relay:{request_id}", expires=self._clock.now() + CLAIM_SECONDS) == 1
        )

    def _receive(self, sender: str, message: Message) -> None:
        if sender == self.node:
            if isinstance(message, _Beat):
                self._silence.update(self._silence.keys())
                for node in [node for node, beats in self._silence.items() if beats > SILENT_BEATS]:
                    self._lose(node)
            return
        self._silence[sender] = 0
        match message:
            case _Beat(leaving=True):
                self.peers.discard(sender)
                self._gone[sender] = True
            case _Beat() if sender not in self.peers:
                self.peers.add(sender)
                self._gone.pop(sender, None)
                self._bus.send(sender, _Beat(self._leaving))
            case _Note() if message.topic in self._listeners:
                self._listeners[message.topic](message.body)
            case _Begin() if (
                self._leaving or message.topic not in self._services or len(self._serving) >= MAX_SERVING
            ):
                self._bus.send(sender, _End(message.id, None))
            case _Begin():
                self._start_serving(sender, message)
            case _Item() if (awaited := self._awaited.get(message.id)) and awaited.on_item:
                awaited.on_item(message.body)
            case _End() if (awaited := self._awaited.get(message.id)) and not awaited.answer.done():
                awaited.answer.set_result(message.body)
            case _Cancel() if message.id in self._serving:
                self._serving[message.id][1].cancel()
            case _Compare():
                for request_id in set(message.awaiting) - self._serving.keys():
                    self._bus.send(sender, _End(request_id, None))
                for request_id in set(message.serving) - self._awaited.keys():
                    self._bus.send(sender, _Cancel(request_id))

    def _start_serving(self, sender: str, begin: _Begin) -> None:
        def emit(item: Any) -> None:
            self._bus.send(sender, _Item(begin.id, msgspec.json.encode(item)))

        async def serve() -> bytes | None:
            if not await self._claim(begin.id):
                return None
            return msgspec.json.encode(await self._services[begin.topic](begin.body, emit))

        def finished(task: asyncio.Task[bytes | None]) -> None:
            del self._serving[begin.id]
            self._bus.send(
                sender, _End(begin.id, None if task.cancelled() or task.exception() else task.result())
            )

        task = self._work.spawn(serve(), expected=(StoreError,))
        task.add_done_callback(finished)
        self._serving[begin.id] = sender, task

    def _undelivered(self, address: str) -> None:
        if address != EVERYONE and address not in self._doubts:
            self._doubt(address)

    def _lose(self, node: str) -> None:
        self.peers.discard(node)
        self._silence.pop(node, None)
        self._gone[node] = True
        self._abandon(node)

    def _abandon(self, node: str | None) -> None:
        """End the requests to and from one node, or all."""
        for awaited in self._awaited.values():
            if node in (None, awaited.node) and not awaited.answer.done():
                awaited.answer.set_result(None)
        for sender, task in self._serving.values():
            if node in (None, sender):
                task.cancel()

    async def _beat_forever(self) -> None:
        beat = failures = 0
        while True:
            if self._silence or self._bus.failing or beat % LONELY_BEATS == 0:
                self._bus.send(EVERYONE, _Beat(self._leaving))
            # Also when there is nothing to compare, since a message that nobody takes shows a death.
            messages = {node: _Compare([], []) for node in self._silence}
            if beat % COMPARE_BEATS == 0:
                for request_id, awaited in self._awaited.items():
                    messages.setdefault(awaited.node, _Compare([], [])).awaiting.append(request_id)
                for request_id, (sender, _) in self._serving.items():
                    messages.setdefault(sender, _Compare([], [])).serving.append(request_id)
            for node, message in messages.items():
                self._bus.send(node, message)
            failures = failures + 1 if self._bus.failing else 0
            if failures > SILENT_BEATS:
                self._abandon(None)
            beat += 1
            await asyncio.sleep(BEAT_SECONDS)
