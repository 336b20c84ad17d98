"""Reads from a server no faster than the gateway has room and time for."""

import asyncio
import time

from gateway.base.in_flight import UNCOUNTED_BYTES, BytesInFlight, NoRoom, Reservation
from gateway.upstream.errors import OutcomeUnknown

FLOOD_MESSAGES = 100  # in one chunk
FLOOD_SHARE = 0.1  # of the event loop's time, for one stream


class ArrivingMessage:
    """Counts a stream's unfinished message. Whose it is may show only at its end."""

    __slots__ = ("_in_flight", "_principal", "_reservation")

    def __init__(self, in_flight: BytesInFlight, principal: str) -> None:
        self._in_flight = in_flight
        self._principal = principal
        self._reservation: Reservation | None = None

    def __enter__(self) -> "ArrivingMessage":
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(None)

    async def grow_to(self, size: int) -> None:
        if size > UNCOUNTED_BYTES:
            self._reservation = self._reservation or self._in_flight.reservation(self._principal)
            try:
                await self._reservation.add(self._reservation.lacks(size))
            except NoRoom as error:
                raise no_room(error) from None

    def is_too_much_for(self, call: Reservation | None) -> bool:
        """On a stream that callers share, one who is past their share must not make the others wait."""
        if self._reservation is None or call is None or call.principal == self._principal:
            return False
        return call.principals_share > 0.5

    def finish(self, call: Reservation | None) -> None:
        """From now on it counts as that call's, or not at all."""
        if self._reservation is not None:
            with self._reservation:
                if call is not None:
                    call.take_over(self._reservation)
            self._reservation = None


def no_room(error: NoRoom) -> OutcomeUnknown:
    return OutcomeUnknown(f"answered, but the gateway could not take the answer: {error}")


async def pause_after(messages: int, started: float) -> None:
    """For a chunk whose handling began at that `time.perf_counter`."""
    flooding = messages > FLOOD_MESSAGES
    await asyncio.sleep((time.perf_counter() - started) * (1 / FLOOD_SHARE - 1) if flooding else 0)
