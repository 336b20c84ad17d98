"""Activity as JSON lines on standard output. A reader that stalls costs lines, and never calls."""

import asyncio
import fcntl
import os
import threading
from collections import deque
from contextlib import suppress

import structlog

from gateway.activity.events import Event
from gateway.protocol.messages import one_line

log = structlog.get_logger()

MAX_WAITING_BYTES = 32 << 20
GATHER_SECONDS = 0.05
CLOSE_SECONDS = 2.0
_STDOUT = 1


class EventLines:
    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._added = self._taken = 0  # bytes; each has one writer, so neither needs a lock
        self._dropped = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_forever, name="event-lines", daemon=True)
        self._thread.start()

    def observe(self, event: Event, _listed: bool) -> None:
        if self._added - self._taken > MAX_WAITING_BYTES:
            if not self._dropped:
                log.warning("standard output is not being read; leaving events out of it")
            self._dropped += 1
            return
        if self._dropped:
            log.warning("standard output lacks some events, which the store has", count=self._dropped)
            self._dropped = 0
        self._lines.append(line := one_line(event) + b"\n")
        self._added += len(line)

    async def close(self) -> None:
        self._closing.set()
        await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)

    def _write_forever(self) -> None:
        last = False
        while not last:
            last = self._closing.wait(GATHER_SECONDS)
            if data := b"".join([self._lines.popleft() for _ in range(len(self._lines))]):
                with suppress(OSError):
                    _write_whole(data)
                self._taken += len(data)


def _write_whole(data: bytes) -> None:
    """Workers share the descriptor, and a long write to a pipe can be split by another's."""
    with suppress(OSError):
        fcntl.lockf(_STDOUT, fcntl.LOCK_EX)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(_STDOUT, rest) :]
    finally:
        fcntl.lockf(_STDOUT, fcntl.LOCK_UN)
