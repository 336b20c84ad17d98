"""Log output: readable on a terminal, JSON anywhere else, with secrets masked in both."""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener
from typing import Any

import structlog
from aiohttp.http_exceptions import HttpProcessingError
from structlog.typing import EventDict, Processor

from gateway.base.redaction import Redactor
from gateway.protocol.fields import encode

MAX_WAITING_LINES = 10_000
MAX_TRACEBACK = 16_000
LAST_LINES_SECONDS = 2.0
_STDERR = 2


class _DroppingHandler(QueueHandler):
    """Hands lines to a thread, so that a stalled reader of stderr costs lines and never calls."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


class _Writer(QueueListener):
    def enqueue_sentinel(self) -> None:
        """It waits for room, so that a full queue is still written."""
        self.queue.put(None)  # type: ignore[attr-defined]


class _UnlockedHandler(logging.Handler):
    """Python's exit waits for the locks of handlers and of `sys.stderr`, which a stalled write would hold."""

    def handle(self, record: logging.LogRecord) -> bool:
        line = f"{record.getMessage()}\n".encode(errors="backslashreplace")
        with suppress(OSError):
            while line:
                line = line[os.write(_STDERR, line) :]
        return True


def _unquote_bad_request(record: logging.LogRecord) -> bool:
    """aiohttp quotes the bytes that it cannot parse, and they may be a credential that no pattern finds."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "a request was not valid HTTP: %s", (type(error).__name__,)
        record.exc_info = None
    return True


@contextmanager
def logging_to_stderr(redactor: Redactor, *, debug: bool) -> Iterator[None]:
    def mask(_logger: Any, _method: str, event: EventDict) -> EventDict:
        traceback = event.pop("exception", None)
        masked: EventDict = {key: redactor.value(value) for key, value in event.items() if key != "message"}
        # A protocol message is passed as it is, so that it costs nothing unless debug is on.
        if "message" in event:
            message = event["message"]
            masked["message"] = redactor.document(message if isinstance(message, bytes) else encode(message))
        if traceback:
            masked["exception"] = redactor.text(traceback, MAX_TRACEBACK)
        return masked

    # Both renderers escape control characters, so an upstream's text cannot steer the terminal.
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    lines: queue.Queue[logging.LogRecord] = queue.Queue(MAX_WAITING_LINES)
    handler = _DroppingHandler(lines)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                structlog.stdlib.add_log_level,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                mask,
                structlog.processors.TimeStamper(fmt="iso"),
                renderer,
            ]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("gateway").setLevel(logging.DEBUG)
    logging.getLogger("aiohttp.server").addFilter(_unquote_bad_request)
    structlog.configure(
        processors=[structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("gateway"),
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG if debug else logging.INFO),
        cache_logger_on_first_use=True,
    )
    writer = _Writer(lines, _UnlockedHandler())
    writer.start()
    try:
        yield
    finally:
        (stopping := threading.Thread(target=writer.stop, daemon=True)).start()
        stopping.join(LAST_LINES_SECONDS)
