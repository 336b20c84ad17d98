"""Lets notifications wait for content filters, in order, while their sender goes on."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.base.background import Background
from gateway.protocol.call import Notify
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import size_of
from gateway.protocol.messages import Notification

MAX_WAITING, MAX_WAITING_BYTES = 2000, 4 << 20  # later ones are dropped

Filter = Callable[[Notification], Awaitable[Notification]]


class OrderedNotifications:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._waiting: deque[tuple[Notification, Filter, Notify]] = deque()
        self._bytes = 0
        self.worker: asyncio.Task[None] | None = None  # while any are waiting

    def add(self, filter: Filter, deliver: Notify, notification: Notification) -> None:
        if len(self._waiting) < MAX_WAITING and self._bytes < MAX_WAITING_BYTES:
            self._waiting.append((notification, filter, deliver))
            self._bytes += size_of(notification.params)
            self.worker = self.worker or self._background.spawn(self._work())

    async def _work(self) -> None:
        try:
            while self._waiting:
                notification, filter, deliver = self._waiting.popleft()
                self._bytes -= size_of(notification.params)
                with suppress(Refusal):
                    deliver(await filter(notification))
                await asyncio.sleep(0)
        finally:
            self.worker = None
