"""Acts on each of a few signals at once, and on a flood of them at a steady rate."""

from collections.abc import Callable

from gateway.base.clock import Clock, Timer

BURST_SECONDS = 0.1


class Debouncer:
    """A token bucket, in which signals that come together cost one token. A signal that finds it empty is
    acted on later, once for all that come meanwhile."""

    def __init__(self, act: Callable[[], None], burst: int, interval: float, clock: Clock) -> None:
        self._act = act
        self._burst = burst
        self._interval = interval
        self._clock = clock
        self._tokens, self._filled_at = float(burst), clock.now()
        self._paid_until = 0.0
        self._timer: Timer | None = None

    def signal(self) -> None:
        if self._timer is not None:
            return
        if (now := self._clock.now()) < self._paid_until:
            self._act()
            return
        self._tokens = min(self._tokens + max(now - self._filled_at, 0) / self._interval, self._burst) - 1
        self._filled_at = now
        if self._tokens >= 0:
            self._paid_until = now + BURST_SECONDS
            self._act()
        else:
            self._timer = self._clock.call_later(-self._tokens * self._interval, self._fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _fire(self) -> None:
        self._timer = None
        self._act()
