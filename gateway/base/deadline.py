"""What `asyncio.timeout` does, with no timer of its own. It can be late as `Clock.call_about` is."""

import asyncio

from gateway.base.clock import Clock, Timer


class Deadline:
    """Use it in a `with` block, which raises TimeoutError once it has passed."""

    __slots__ = ("_cancelling", "_clock", "_expired", "_task", "_timer")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._task: asyncio.Task[object] | None = None
        self._timer: Timer | None = None
        self._expired = False

    def __enter__(self) -> None:
        task = self._task = asyncio.current_task()
        assert task is not None
        self._cancelling = task.cancelling()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if self._timer is not None:
            self._timer.cancel()
        only_ours = self._expired and task is not None and task.uncancel() <= self._cancelling
        if only_ours and kind is asyncio.CancelledError:
            raise TimeoutError

    def set(self, delay: float | None) -> None:
        """From now, and None is never. Outside the block it does nothing."""
        if self._timer is not None:
            self._timer.cancel()
        if self._task is not None and delay is not None:
            self._timer = self._clock.call_about(delay, self._expire)

    def expire(self) -> None:
        """At the next turn of the event loop, whatever is set meanwhile."""
        self._clock.call_later(0, self._expire)

    def _expire(self) -> None:
        if self._task is not None and not self._expired:
            self._expired = True
            self._task.cancel()
