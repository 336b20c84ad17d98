"""Finds out whether a child, or a server on HTTP+SSE, has stopped answering. Neither would disconnect."""

import asyncio

from gateway.base.signals import Signal
from gateway.upstream.errors import TimedOut, Unavailable, UpstreamError
from gateway.upstream.transports.contract import Transport

HANG_SECONDS = 10.0


class HangEvents:
    def __init__(self) -> None:
        self.silent: Signal[[UpstreamError, float]] = Signal()  # with the seconds until it is restarted
        self.responsive: Signal[[]] = Signal()  # after it was silent


async def silence_of(
    transport: Transport, harmless: asyncio.Task[object], call_seconds: float, events: HangEvents
) -> Unavailable | None:
    """Reports it once a harmless request has gone unanswered for a short while, and returns it if that
    times out. It may only be finishing an abandoned call, so it gets as long again as a call may take."""
    before = transport.responses  # a child with a backlog is slow, and not hung
    await asyncio.wait([harmless], timeout=min(HANG_SECONDS, call_seconds / 2))
    if harmless.done() or transport.responses != before:
        return None
    transport.explain(silence := Unavailable("has stopped answering"))
    events.silent.send(silence, call_seconds)
    await asyncio.wait([harmless])
    if transport.responses != before:
        events.responsive.send()
    elif isinstance(harmless.exception(), TimedOut):
        events.silent.send(hung := Unavailable("stopped answering, and was restarted").like(silence), 0)
        return hung
    return None
