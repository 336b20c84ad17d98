"""Progress for a call that waits for a person, since some clients extend their timeout on it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.base.clock import Clock
from gateway.protocol.call import Call
from gateway.protocol.fields import fields_of, read
from gateway.protocol.messages import Notification

INTERVAL_SECONDS = 1.0
# Progress must increase, and the tool's own comes after ours. So ours stays close to zero.
STEP = 1e-6
_METHOD = "notifications/progress"


class ProgressReporter:
    def __init__(self, call: Call, clock: Clock) -> None:
        self._token = call.meta.get("progressToken")
        if read(self._token, str) is None and read(self._token, float) is None:
            self._token = None
        self._notify = call.notify
        self._clock = clock
        self._last: float | None = None

    @contextmanager
    def reporting(self, message: str) -> Iterator[None]:
        timer = None

        def report() -> None:
            nonlocal timer
            told = fields_of(progressToken=self._token, message=message)
            self._notify(Notification(_METHOD, told | fields_of(progress=self._next())))
            timer = self._clock.call_later(INTERVAL_SECONDS, report)

        if self._token is not None:
            timer = self._clock.call_later(INTERVAL_SECONDS, report)
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()

    def pass_on(self, notification: Notification) -> None:
        """For the tool's own notifications."""
        if notification.method == _METHOD and self._last is not None:
            if (value := read(notification.params.get("progress"), float)) is not None and value > self._last:
                self._last = value
            else:
                notification = Notification(_METHOD, notification.params | fields_of(progress=self._next()))
        self._notify(notification)

    def _next(self) -> float:
        last = self._last or 0.0
        self._last = max(round(last + STEP, 6), math.nextafter(last, math.inf))
        return self._last
