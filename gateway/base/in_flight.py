"""Shares `limits.bytes_in_flight` between the callers of this process.

A message is let in if twice its size, and what its principal already holds, fit into what is free. So a
principal gets at most half of what the others have left, and there is always room for a smaller message.
One message of each kind at a time may go beyond that, so that every message gets its turn.
"""

import asyncio
from collections import Counter
from typing import Any, Literal

from msgspec import Struct

from gateway.base.clock import Clock

# A result that another process offers is a kind of its own, or two processes could each wait for the other.
MessageKind = Literal["request", "result", "relayed"]

UNCOUNTED_BYTES = 16 << 10  # of a request and its result. An open connection takes about as much.
# A request can be sent again, whereas the tool of a result has run.
WAIT_SECONDS: dict[MessageKind, float] = {"request": 5.0, "result": 60.0, "relayed": 60.0}
MAX_WAITING = 512  # for each principal


class NoRoom(Exception):
    def __init__(self) -> None:
        super().__init__("too many large messages are on their way (limits.bytes_in_flight)")


class _Waiter(Struct, eq=False):
    reservation: "Reservation"
    kind: MessageKind
    size: int
    admitted: asyncio.Future[None]


class BytesInFlight:
    def __init__(self, limit: int, request_bytes: int, result_bytes: int, clock: Clock) -> None:
        self._limit = limit
        self._largest: dict[MessageKind, int] = {
            "request": request_bytes,
            "result": result_bytes,
            "relayed": result_bytes,
        }
        self._clock = clock
        self._total = 0
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, list[_Waiter]] = {}
        self._beyond: dict[
            MessageKind, tuple[Reservation, int]
        ] = {}  # with its bytes, which are not in the total

    @property
    def total(self) -> int:
        return self._total + sum(size for _, size in self._beyond.values())

    def reservation(self, principal: str) -> "Reservation":
        return Reservation(self, principal)

    async def admit(self, reservation: "Reservation", kind: MessageKind, size: int) -> None:
        if self._try(reservation, kind, size):
            return
        principal = reservation.principal
        waiting = self._waiting.setdefault(principal, [])
        if len(waiting) >= MAX_WAITING:
            raise NoRoom
        waiting.append(waiter := _Waiter(reservation, kind, size, asyncio.get_running_loop().create_future()))
        try:
            async with self._clock.timeout(WAIT_SECONDS[kind]):
                await waiter.admitted
        except TimeoutError:
            raise NoRoom from None
        finally:
            waiting.remove(waiter)
            if not waiting:
                del self._waiting[principal]

    def count(self, reservation: "Reservation", size: int) -> None:
        """Without asking whether it fits. A negative size gives bytes back."""
        reservation.counted += size
        self._total += size
        self._held[reservation.principal] += size
        if not self._held[reservation.principal]:
            del self._held[reservation.principal]

    def give_back(self, reservation: "Reservation", kind: MessageKind, size: int) -> None:
        holder, beyond = self._beyond.get(kind, (None, 0))
        if holder is reservation:
            self._beyond[kind], size = (reservation, beyond - size), size - beyond
            if size >= 0:
                del self._beyond[kind]
        self.count(reservation, -min(max(size, 0), reservation.counted))
        self._admit_waiters()

    def move(self, old: "Reservation", new: "Reservation") -> None:
        self.count(new, old.counted)
        self.count(old, -old.counted)
        for kind, (holder, size) in self._beyond.items():
            if holder is old:
                self._beyond[kind] = new, size

    def release(self, reservation: "Reservation") -> None:
        self._beyond = {kind: held for kind, held in self._beyond.items() if held[0] is not reservation}
        self.count(reservation, -reservation.counted)
        reservation.sizes = dict.fromkeys(WAIT_SECONDS, 0)
        self._admit_waiters()

    def share_of(self, principal: str) -> float:
        """Of the limit. By admission alone it never passes a half."""
        return self._held[principal] / self._limit

    def is_beyond(self, reservation: "Reservation") -> bool:
        return any(holder is reservation for holder, _ in self._beyond.values())

    def is_over(self, principal: str) -> bool:
        return self._total > self._limit or self.share_of(principal) > 0.5

    def is_wanted(self, principal: str) -> bool:
        """Whether a principal holds more than its share, or keeps out one who holds no more."""
        held = self._held[principal]
        is_beyond = any(holder.principal == principal for holder, _ in self._beyond.values())
        return self.is_over(principal) or any(is_beyond or self._held[each] <= held for each in self._waiting)

    def _admit_waiters(self) -> None:
        for principal in sorted(self._waiting, key=self._held.__getitem__):
            for waiter in self._waiting[principal]:
                if not waiter.admitted.done() and self._try(waiter.reservation, waiter.kind, waiter.size):
                    waiter.admitted.set_result(None)

    def _try(self, reservation: "Reservation", kind: MessageKind, size: int) -> bool:
        if not reservation.users:  # it was released while a call of its request was still waiting
            return True
        holder, beyond = self._beyond.get(kind, (None, 0))
        if holder is reservation and beyond + size <= self._largest[kind]:
            self._beyond[kind] = reservation, beyond + size
        elif self._held[reservation.principal] + 2 * size <= self._limit - self._total:
            self.count(reservation, size)
        elif holder is None and (kind == "relayed" or not self.is_over(reservation.principal)):
            self._beyond[kind] = reservation, size
        else:
            return False
        reservation.sizes[kind] += size
        return True


class Reservation:
    """The bytes of one request and its results. Use it in a `with` block."""

    __slots__ = ("_shared", "_uncounted", "counted", "principal", "sizes", "users")

    def __init__(self, shared: BytesInFlight, principal: str) -> None:
        self._shared = shared
        self._uncounted = 0
        self.principal = principal
        self.counted = 0
        self.sizes: dict[MessageKind, int] = dict.fromkeys(WAIT_SECONDS, 0)
        self.users = 1

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        if not self.users and any(self.sizes.values()):
            self._shared.release(self)

    @property
    def is_over(self) -> bool:
        return self._shared.is_over(self.principal)

    @property
    def principals_share(self) -> float:
        return self._shared.share_of(self.principal)

    @property
    def is_beyond(self) -> bool:
        return self._shared.is_beyond(self)

    @property
    def is_wanted(self) -> bool:
        return any(self.sizes.values()) and self._shared.is_wanted(self.principal)

    def keep_for(self, task: asyncio.Future[Any]) -> None:
        """For a call that goes on after its request has left."""
        self.users += 1
        task.add_done_callback(self.__exit__)

    async def add(self, size: int, kind: MessageKind = "result") -> None:
        """Wait for room for so many more bytes. Raises NoRoom."""
        if self._uncounted + size <= UNCOUNTED_BYTES:
            self._uncounted += size
        else:
            await self._shared.admit(self, kind, size)

    def lacks(self, size: int) -> int:
        """How much more a result of this size would need."""
        return max(size - self.sizes["result"] - self.sizes["relayed"] - self._uncounted, 0)

    def add_at_once(self, size: int) -> None:
        """For bytes that are here already, and cannot wait."""
        if self.users:
            self.sizes["result"] += size
            self._shared.count(self, size)

    def remove(self, size: int) -> None:
        """Of a result that has been passed on."""
        for kind in ("result", "relayed"):
            if own := min(size, self.sizes[kind]):
                self.sizes[kind], size = self.sizes[kind] - own, size - own
                self._shared.give_back(self, kind, own)

    def take_over(self, other: "Reservation") -> None:
        """For a result that was read before it was known whose it is."""
        if self.users and other.sizes["result"]:
            self.sizes["result"] += other.sizes["result"]
            other.sizes["result"] = 0
            self._shared.move(other, self)
