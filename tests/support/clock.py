import asyncio
import time

from gateway.base.clock import Clock


class MovableClock(Clock):
    """Runs like the real one, and also jumps."""

    def __init__(self):
        super().__init__()
        self._offset = 0.0
        self._timers = set()

    def now(self):
        return time.time() + self._offset

    def call_later(self, delay, callback):
        return _Timer(self, self.now() + delay, callback)

    def advance(self, seconds):
        self._offset += seconds
        for timer in list(self._timers):
            timer.arm()


class _Timer:
    def __init__(self, clock, due, callback):
        self._clock, self._due, self._callback, self._handle = clock, due, callback, None
        self.arm()

    def arm(self):
        self.cancel()
        self._clock._timers.add(self)
        self._handle = asyncio.get_running_loop().call_later(
            max(self._due - self._clock.now(), 0), self._fire
        )

    def cancel(self):
        self._clock._timers.discard(self)
        if self._handle is not None:
            self._handle.cancel()

    def _fire(self):
        self.cancel()
        self._callback()
