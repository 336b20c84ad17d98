"""The subscribers in this process, by channel."""

from collections.abc import Callable, Sequence

import structlog

from gateway.store.contract import Schedule, Subscriber, Write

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


class QueueWatchers(Subscribers):
    def __init__(self) -> None:
        super().__init__(lambda _queue: None)

    def committed(self, writes: Sequence[Write]) -> None:
        for write in writes:
            if type(write) is Schedule:
                self.deliver(write.queue, write.key.encode())
