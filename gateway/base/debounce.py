"""Acts on each of a few signals at once, and on a flood of them at a steady rate."""

from collections.abc import Callable

from gateway.base.clock import Clock, Timer


class Debouncer:
    """A token bucket. A signal that finds it empty is acted on later, once for all that come meanwhile."""

    def __init__(self, act: Callable[[], None], burst: int, interval: float, clock: Clock) -> None:
        self._act = act
        self._burst = burst
        self._interval = interval
        self._clock = clock
        self._tokens, self._filled_at = float(burst), clock.now()
        self._timer: Timer | None = None

    def signal(self) -> None:
        if self._timer is not None:
            return
        now = self._clock.now()
        self._tokens = min(self._tokens + max(now - self._filled_at, 0) / self._interval, self._burst) - 1
        self._filled_at = now
        if self._tokens >= 0:
            self._act()
        else:
            self._timer = self._clock.call_later(-self._tokens * self._interval, self._fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _fire(self) -> None:
        self._timer = None
        self._act()
