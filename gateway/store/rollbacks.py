"""Notices that the store has gone back in time, as after a failover to a server that lagged."""

from contextlib import suppress

import structlog

from gateway.base.clock import Clock
from gateway.base.signals import Signal
from gateway.store.contract import Store, StoreError

log = structlog.get_logger()

POLL_SECONDS = 0.3


class Rollbacks:
    def __init__(self, store: Store, epoch: str, clock: Clock) -> None:
        self.noticed: Signal[[]] = Signal()  # by this process or another
        self._store = store
        self._epoch = epoch
        self._clock = clock

    async def watch_forever(self) -> None:
        while True:
            await self._clock.sleep(POLL_SECONDS)
            with suppress(StoreError):
                if self._epoch != (epoch := await self._store.epoch()):
                    self._epoch = epoch
                    log.error(
                        "THE STORE HAS LOST WRITES: it came back older than it was",
                        effect="no call that was held before now will run, and earned trust is reset",
                        advice="check the latest changes to keys, handlers and memories",
                    )
                    self.noticed.send()
