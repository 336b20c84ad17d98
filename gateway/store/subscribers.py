"""The subscribers in this process, by channel."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import structlog

from gateway.store.contract import Schedule, StoreError, Subscriber, Write

log = structlog.get_logger()


class Subscribers:
    def __init__(self, on_deserted: Callable[[str], None]) -> None:
        self._on_deserted = on_deserted
        self._channels: dict[str, list[Subscriber]] = {}

    def channels(self) -> list[str]:
        return list(self._channels)

    def add(self, channel: str, subscriber: Subscriber) -> Callable[[], None]:
        def remove() -> None:
            self._channels[channel].remove(subscriber)
            if not self._channels[channel]:
                del self._channels[channel]
                self._on_deserted(channel)

        self._channels.setdefault(channel, []).append(subscriber)
        return remove

    def deliver(self, channel: str, message: bytes) -> None:
        for subscriber in tuple(self._channels.get(channel, ())):
            try:
                subscriber(message)
            except Exception:  # one subscriber's bug must not end delivery for the whole process
                log.exception("subscriber failed", channel=channel)


class ConfirmedSubscribers(Subscribers):
    """For a server that has to be told of each channel, over a connection that may be down."""

    def __init__(self, engine: str, on_deserted: Callable[[str], None]) -> None:
        def forget(channel: str) -> None:
            del self.confirmed[channel]
            on_deserted(channel)

        super().__init__(forget)
        self.confirmed: dict[str, asyncio.Event] = {}  # each is set once the server has agreed
        self.failure = f"{engine}: no answer in time"  # of the last connection

    @asynccontextmanager
    async def adding(
        self, channel: str, subscriber: Subscriber, seconds: float
    ) -> AsyncIterator[Callable[[], None]]:
        """The block asks the server, and ends once that has agreed."""
        stop = self.add(channel, subscriber)
        confirmed = self.confirmed.setdefault(channel, asyncio.Event())
        try:
            async with asyncio.timeout(seconds):
                yield stop
                await confirmed.wait()
        except BaseException as error:
            stop()
            if isinstance(error, TimeoutError):
                raise StoreError(f"cannot subscribe: {self.failure}") from None
            raise


class QueueWatchers(Subscribers):
    def __init__(self) -> None:
        super().__init__(lambda _queue: None)

    def committed(self, writes: Sequence[Write]) -> None:
        for write in writes:
            if type(write) is Schedule:
                self.deliver(write.queue, write.key.encode())
