"""Moves large bodies between processes, one piece at a time and only when asked for.

So another message never waits behind more than a few pieces, and a body stays with its sender until the
receiver has room for it.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakValueDictionary

from gateway.base.clock import Clock
from gateway.base.in_flight import BytesInFlight, MessageKind, Reservation
from gateway.cluster.messages import Blob, Body, Fetch, Message, Piece

PIECE_BYTES = 256 << 10  # Redis disconnects a subscriber that it has to buffer megabytes for
PIECES_AT_ONCE = 2  # from each node
PIECE_SECONDS, PIECE_ATTEMPTS = 2.0, 5
OFFER_SECONDS = 70.0  # more than a receiver waits for room


class BlobLost(Exception):
    pass


class Blobs:
    def __init__(self, send: Callable[[str, Message], None], in_flight: BytesInFlight, clock: Clock) -> None:
        self._send = send
        self._in_flight = in_flight
        self._clock = clock
        self._offered: dict[str, bytes] = {}
        self._on_fetched: dict[str, Callable[[], object]] = {}
        self._awaited: dict[tuple[str, str, int], asyncio.Future[bytes]] = {}
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @contextmanager
    def offering(self, data: bytes) -> Iterator[Body]:
        if len(data) <= PIECE_BYTES:
            yield data
            return
        blob = Blob(secrets.token_hex(12), len(data))
        self._offered[blob.id] = data
        try:
            yield blob
        finally:
            del self._offered[blob.id]
            self._on_fetched.pop(blob.id, None)

    def offer(self, data: bytes, *, to_one: bool) -> Body | None:
        """For a sender that cannot wait. None if there is no room to keep it."""
        if len(data) <= PIECE_BYTES:
            return data
        with ExitStack() as stack:
            if (reservation := stack.enter_context(self._in_flight.reservation(""))).is_over:
                return None
            reservation.add_at_once(len(data))
            blob = stack.enter_context(self.offering(data))
            kept = stack.pop_all()
        kept.callback(self._clock.call_later(OFFER_SECONDS, kept.close).cancel)
        if to_one and isinstance(blob, Blob):
            self._on_fetched[blob.id] = kept.close
        return blob

    async def fetch(
        self, node: str, body: Body, reservation: Reservation, kind: MessageKind = "relayed"
    ) -> bytes:
        """Raises BlobLost or NoRoom."""
        if not isinstance(body, Blob):
            return body
        await reservation.add(body.size, kind)
        return b"".join([await self._piece(node, body.id, at) for at in range(0, body.size, PIECE_BYTES)])

    def receive(self, sender: str, message: Fetch | Piece) -> None:
        if isinstance(message, Fetch):
            data, end = self._offered.get(message.blob, b""), message.offset + PIECE_BYTES
            self._send(sender, Piece(message.blob, message.offset, data[message.offset : end]))
            if end >= len(data) and message.blob in self._on_fetched:
                self._on_fetched[message.blob]()
        elif (awaited := self._awaited.get((sender, message.blob, message.offset))) and not awaited.done():
            awaited.set_result(message.data)

    def abandon(self, node: str | None) -> None:
        """End what is being fetched from one node, or from all."""
        for (sender, _, _), awaited in self._awaited.items():
            if node in (None, sender) and not awaited.done():
                awaited.set_result(b"")

    async def _piece(self, node: str, blob: str, offset: int) -> bytes:
        piece = self._awaited[node, blob, offset] = asyncio.get_running_loop().create_future()
        try:
            for _ in range(PIECE_ATTEMPTS):
                async with self._turns.setdefault(node, asyncio.Semaphore(PIECES_AT_ONCE)):
                    self._send(node, Fetch(blob, offset))
                    await asyncio.wait([piece], timeout=PIECE_SECONDS)
                if piece.done():
                    break
        finally:
            del self._awaited[node, blob, offset]
        data: bytes = piece.result() if piece.done() else b""
        if not data:
            raise BlobLost
        return data
