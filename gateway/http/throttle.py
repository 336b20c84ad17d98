"""Each principal's share of this process: requests per second, requests open at once, and bytes."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from gateway.base.bounded_dict import BoundedDict
from gateway.base.clock import Clock
from gateway.base.in_flight import BytesInFlight, Reservation
from gateway.http.errors import HttpError
from gateway.settings.model import Limits

MAX_TRACKED = 100_000
MAX_LISTING, LISTING_WAIT_SECONDS = 4, 20.0


class _Bucket(Struct):
    tokens: float
    filled_at: float


class Throttle:
    def __init__(self, limits: Limits, in_flight: BytesInFlight, clock: Clock) -> None:
        self.reservation = in_flight.reservation
        self._rate = limits.requests_per_second
        self._max_open = limits.open_requests
        self._clock = clock
        self._buckets: BoundedDict[str, _Bucket] = BoundedDict(MAX_TRACKED)
        self._open: Counter[str] = Counter()
        self._listing: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def enter(self, principal: str) -> None:
        """Admit a request, or raise 429. An admitted one must `leave`."""
        now = self._clock.now()
        bucket = self._buckets.get(principal)
        if bucket is None:
            bucket = self._buckets[principal] = _Bucket(self._rate, now)
        bucket.tokens = min(bucket.tokens + max(now - bucket.filled_at, 0) * self._rate, self._rate)
        bucket.filled_at = now
        if bucket.tokens < 1:
            message = f"More than {self._rate} requests a second (limits.requests_per_second)"
            raise _too_many(message, (1 - bucket.tokens) / self._rate)
        if self._open[principal] >= self._max_open:
            raise _too_many(f"More than {self._max_open} requests open at once (limits.open_requests)", 1)
        bucket.tokens -= 1
        self._open[principal] += 1

    def spend(self, principal: str, requests: int) -> None:
        """Charge for the rest of an admitted batch. Later requests wait until that is paid off."""
        if bucket := self._buckets.get(principal):
            bucket.tokens -= requests

    @asynccontextmanager
    async def listing(self, principal: str) -> AsyncIterator[None]:
        """A page is loaded before its size is known, so only so many may be under way."""
        turns = self._listing.setdefault(principal, asyncio.Semaphore(MAX_LISTING))
        try:
            async with self._clock.timeout(LISTING_WAIT_SECONDS):
                await turns.acquire()
        except TimeoutError:
            raise _too_many(f"More than {MAX_LISTING} lists or exports at once", 1) from None
        try:
            yield
        finally:
            turns.release()

    def hold(self, reservation: Reservation, task: asyncio.Task[Any]) -> None:
        """Count a call that goes on after its HTTP request has left."""
        principal = reservation.principal
        reservation.keep_for(task)
        self._open[principal] += 1
        task.add_done_callback(lambda _: self.leave(principal))

    def leave(self, principal: str) -> None:
        self._open[principal] -= 1
        if not self._open[principal]:
            del self._open[principal]


def _too_many(message: str, wait: float) -> HttpError:
    return HttpError(429, "rate_limited", message, {"Retry-After": str(math.ceil(wait))})
