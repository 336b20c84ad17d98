"""Notes and requests between gateway processes (nodes), and knowing which of them are alive.

Messages can be lost, so nothing here waits on one alone: nodes send beats, and compare open requests.
"""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from cachetools import TTLCache
from msgspec import Struct, field

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.in_flight import BytesInFlight, NoRoom, Reservation
from gateway.cluster.blobs import BlobLost, Blobs
from gateway.cluster.bus import EVERYONE, MessageBus
from gateway.cluster.messages import (
    Beat,
    Begin,
    Blob,
    Body,
    Cancel,
    Compare,
    End,
    Fetch,
    Item,
    Message,
    Note,
    Piece,
)
from gateway.store.contract import Store, StoreError

T = TypeVar("T")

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
MAX_WAITING_ITEMS = 200


class NotDelivered(Exception):
    """The other node has not started the request, and never will."""


class Interrupted(Exception):
    """The other node may have started the request, but its answer will not come."""


class Serving(Struct, frozen=True):
    """What a service has besides its request."""

    emit: Callable[[Any], None]  # sends an item ahead of the answer
    reservation: Reservation


class _Awaited(Struct):
    node: str
    on_item: Callable[[bytes], None] | None
    answer: asyncio.Future[Body | None]
    items: deque[Body] = field(
        default_factory=deque
    )  # a large one that is being fetched, and those behind it
    fetching: asyncio.Task[None] | None = None


def _register(handlers: dict[str, T], topic: str, handler: T) -> Callable[[], None]:
    def stop() -> None:
        if handlers.get(topic) is handler:  # or a successor has the topic by now
            del handlers[topic]

    handlers[topic] = handler
    return stop


class Relay:
    def __init__(self, store: Store, in_flight: BytesInFlight, clock: Clock) -> None:
        self.node = secrets.token_hex(8)
        self.peers: set[str] = set()  # that take requests
        self._store = store
        self._in_flight = in_flight
        self._clock = clock
        decode = msgspec.msgpack.Decoder(Message).decode
        self._bus: MessageBus[Message] = MessageBus(
            self.node, store, decode, self._receive, self._undelivered
        )
        self._blobs = Blobs(self._bus.send, in_flight, clock)
        self._silence: Counter[str] = Counter()  # our beats since each node's last message
        self._gone: TTLCache[str, bool] = TTLCache(10_000, 86400)
        self._liveness_checks: dict[str, asyncio.Task[bool]] = {}
        self._listeners: dict[str, Callable[[bytes], None]] = {}
        self._services: dict[str, Callable[[bytes, Serving], Awaitable[Any]]] = {}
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
        self._bus.send(EVERYONE, Beat(leaving=True))

    async def finish_serving(self) -> None:
        await self._work.finish()

    async def close(self) -> None:
        await self._work.close()
        await self._tasks.close()
        await self._bus.close(grace=1)

    def on(self, topic: str, kind: type[T], listener: Callable[[T], None]) -> Callable[[], None]:
        """Returns the function that stops it, as `serve` does."""
        decode = msgspec.json.Decoder(kind).decode
        return _register(self._listeners, topic, lambda body: listener(decode(body)))

    def tell(self, topic: str, value: Any, node: str | None = None) -> None:
        """A note to one node or to all others. It may be lost, and a large one may be overtaken."""
        if node is None and not self.peers:
            return
        if body := self._blobs.offer(msgspec.json.encode(value), to_one=node is not None):
            self._bus.send(node or EVERYONE, Note(topic, body))

    def serve(
        self, topic: str, kind: type[T], service: Callable[[T, Serving], Awaitable[Any]]
    ) -> Callable[[], None]:
        decode = msgspec.json.Decoder(kind).decode
        return _register(self._services, topic, lambda body, serving: service(decode(body), serving))

    async def request(
        self,
        node: str,
        topic: str,
        value: Any,
        on_item: Callable[[bytes], None] | None = None,
        reservation: Reservation | None = None,
    ) -> bytes:
        """The service's answer, encoded. Cancelling this cancels the service. Raises NoRoom too."""
        if reservation is None:
            with self._in_flight.reservation("") as own:
                return await self.request(node, topic, value, on_item, own)
        if self._bus.failing:
            await self._bus.is_heard(node)  # raises StoreError, unless the store is back
        request_id, answer = secrets.token_hex(12), asyncio.get_running_loop().create_future()
        awaited = self._awaited[request_id] = _Awaited(node, on_item, answer)
        self._silence.setdefault(node, 0)
        try:
            with self._blobs.offering(msgspec.json.encode(value)) as sent:
                self._bus.send(node, Begin(request_id, topic, sent, reservation.principal))
                body: Body | None = await answer
            if awaited.fetching is not None:
                await awaited.fetching
            if body is not None:
                return await self._blobs.fetch(node, body, reservation)
        except BlobLost:
            raise Interrupted from None
        finally:
            del self._awaited[request_id]
            if awaited.fetching is not None:
                awaited.fetching.cancel()
            if answer.cancelled() or (answer.done() and isinstance(answer.result(), Blob)):
                self._bus.send(node, Cancel(request_id))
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
        if node not in self._liveness_checks:
            self._check_liveness(node)
        return await asyncio.shield(self._liveness_checks[node])

    def _check_liveness(self, node: str) -> None:
        async def check() -> bool:
            try:
                for _ in range(3):
                    if await self._bus.is_heard(node):
                        return True
                    await asyncio.sleep(ABSENT_SECONDS / 3)
                self._lose(node)
                return False
            finally:
                del self._liveness_checks[node]

        self._liveness_checks[node] = self._tasks.spawn(check(), expected=(StoreError,))

    async def _claim(self, request_id: str) -> bool:
        """The node that serves a request and the one that gives up on it race for this. One wins."""
        return (
            await self._store.increment(f"relay:{request_id}", expires=self._clock.now() + CLAIM_SECONDS) == 1
        )

    def _receive(self, sender: str, message: Message) -> None:
        if sender == self.node:
            if isinstance(message, Beat):
                self._silence.update(self._silence.keys())
                for node in [node for node, beats in self._silence.items() if beats > SILENT_BEATS]:
                    self._lose(node)
            return
        self._silence[sender] = 0
        match message:
            case Beat(leaving=True):
                self.peers.discard(sender)
                self._gone[sender] = True
            case Beat() if sender not in self.peers:
                self.peers.add(sender)
                self._gone.pop(sender, None)
                self._bus.send(sender, Beat(self._leaving))
            case Note() if message.topic in self._listeners:
                if isinstance(message.body, Blob):
                    self._tasks.spawn(self._fetch_for(self._listeners[message.topic], sender, message.body))
                else:
                    self._listeners[message.topic](message.body)
            case Fetch() | Piece():
                self._blobs.receive(sender, message)
            case Begin() if (
                self._leaving or message.topic not in self._services or len(self._serving) >= MAX_SERVING
            ):
                self._bus.send(sender, End(message.id, None))
            case Begin():
                self._start_serving(sender, message)
            case Item() if (awaited := self._awaited.get(message.id)) and awaited.on_item:
                self._pass_on(awaited, awaited.on_item, message.body)
            case End() if (awaited := self._awaited.get(message.id)) and not awaited.answer.done():
                awaited.answer.set_result(message.body)
            case Cancel() if message.id in self._serving:
                self._serving[message.id][1].cancel()
            case Compare():
                for request_id in set(message.awaiting) - self._serving.keys():
                    self._bus.send(sender, End(request_id, None))
                for request_id in set(message.serving) - self._awaited.keys():
                    self._bus.send(sender, Cancel(request_id))

    def _pass_on(self, awaited: _Awaited, on_item: Callable[[bytes], None], item: Body) -> None:
        async def in_order() -> None:
            while awaited.items:
                await self._fetch_for(on_item, awaited.node, awaited.items[0])
                awaited.items.popleft()

        if not awaited.items and not isinstance(item, Blob):
            on_item(item)
        elif len(awaited.items) < MAX_WAITING_ITEMS:
            awaited.items.append(item)
            if len(awaited.items) == 1:
                awaited.fetching = self._tasks.spawn(in_order())

    async def _fetch_for(self, receiver: Callable[[bytes], None], node: str, body: Body) -> None:
        with suppress(BlobLost, NoRoom), self._in_flight.reservation("") as reservation:
            receiver(await self._blobs.fetch(node, body, reservation))

    def _start_serving(self, sender: str, begin: Begin) -> None:
        service = self._services[begin.topic]

        def emit(item: Any) -> None:
            if body := self._blobs.offer(msgspec.json.encode(item), to_one=True):
                self._bus.send(sender, Item(begin.id, body))

        async def answer(reservation: Reservation) -> bytes | None:
            request = await self._blobs.fetch(sender, begin.body, reservation, "request")
            if not await self._claim(begin.id):
                return None
            return msgspec.json.encode(await service(request, Serving(emit, reservation)))

        async def serve() -> bytes | None:
            with self._in_flight.reservation(begin.principal) as reservation:
                if (encoded := await answer(reservation)) is None:
                    return None
                with self._blobs.offering(encoded) as body:
                    if isinstance(body, Blob):
                        self._bus.send(sender, End(begin.id, body))
                        await asyncio.Future()  # the sender cancels this once it has fetched the answer
                return encoded

        def finished(task: asyncio.Task[bytes | None]) -> None:
            del self._serving[begin.id]
            self._bus.send(
                sender, End(begin.id, None if task.cancelled() or task.exception() else task.result())
            )

        task = self._work.spawn(serve(), expected=(StoreError, BlobLost, NoRoom))
        task.add_done_callback(finished)
        self._serving[begin.id] = sender, task

    def _undelivered(self, address: str) -> None:
        if address != EVERYONE and address not in self._liveness_checks:
            self._check_liveness(address)

    def _lose(self, node: str) -> None:
        self.peers.discard(node)
        self._silence.pop(node, None)
        self._gone[node] = True
        self._abandon(node)

    def _abandon(self, node: str | None) -> None:
        """End the requests to and from one node, or all."""
        self._blobs.abandon(node)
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
                self._bus.send(EVERYONE, Beat(self._leaving), urgent=True)
            # Also when there is nothing to compare, since a message that nobody takes shows a death.
            messages = {node: Compare([], []) for node in self._silence}
            if beat % COMPARE_BEATS == 0:
                for request_id, awaited in self._awaited.items():
                    messages.setdefault(awaited.node, Compare([], [])).awaiting.append(request_id)
                for request_id, (sender, _) in self._serving.items():
                    messages.setdefault(sender, Compare([], [])).serving.append(request_id)
            for node, message in messages.items():
                self._bus.send(node, message)
            failures = failures + 1 if self._bus.failing else 0
            if failures > SILENT_BEATS:
                self._abandon(None)
            beat += 1
            await asyncio.sleep(BEAT_SECONDS)
